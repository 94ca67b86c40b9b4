"""Writing files so that readers see all of one or none of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from gcdbench.errors import InputError


def absolute(path: str | Path) -> Path:
    """Trials run in another folder and under another HOME, so paths are resolved where they are typed."""
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 (Path's form raises on an unknown user)


def cache_folder() -> Path:
    return absolute(os.environ.get("GCDBENCH_CACHE") or platformdirs.user_cache_dir("gcdbench"))


def existing_ancestor(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def require_writable(folder: Path, purpose: str, fix: str) -> None:
    """Refuse a folder that could not be made or written, without making it."""
    found = existing_ancestor(folder)
    if not found.is_dir():
        raise InputError(f"Cannot use {folder} for {purpose}: {found} is not a folder. {fix}")
    if not os.access(found, os.W_OK | os.X_OK):
        raise InputError(f"Cannot use {folder} for {purpose}: {found} is not writable. {fix}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a temporary path, which becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """What killed writers of `path` left behind. Call it only while no other can be writing."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def csv_cell(value: object) -> object:
    """Keep text as text: a spreadsheet would run a cell that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value

"""Writing files so that readers see all of one or none of it."""

import csv
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from gcdbench.core.errors import InputError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


def output_file(out: str | Path, example: str) -> Path:
    """The checked value of an `--out` that names a file."""
    path = absolute(out)
    if path.is_dir():
        raise InputError(f"--out: {path} is a folder. Give a file, such as {path / example}.")
    require_writable(path.parent, example, "Choose another --out.")
    return path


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
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise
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
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def csv_text(cell: str) -> str:
    """The reverse of `csv_cell`."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(csv_cell, row) for row in rows)

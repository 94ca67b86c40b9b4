"""Writes files safely: atomically, never over an input, and with users' text kept as text."""

import csv
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import platformdirs

from gcdbench.core.errors import InputError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_SUFFIXES = ("", ".txt", ".dat")
"""These name no format, so any text may be written under them."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""With the marks that reverse the direction of text, and the bytes of a file name that are not UTF-8."""


def absolute(path: str | Path) -> Path:
    """Resolves a path where it is typed, because trials run in another folder and under another HOME."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"A path must be a str or a Path, not {type(path).__name__}. Where a function takes several "
            "folders, give each as its own argument, as in leaderboard(*folders)."
        )
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 (Path's form raises on an unknown user)


def cache_folder() -> Path:
    return absolute(os.environ.get("GCDBENCH_CACHE") or platformdirs.user_cache_dir("gcdbench"))


def existing_ancestor(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def require_writable(folder: Path, purpose: str, fix: str) -> None:
    """Refuses a folder that cannot be created or written to. It does not create the folder."""
    found = existing_ancestor(folder)
    if not found.is_dir():
        raise InputError(f"Cannot use {folder} for {purpose}: {found} is not a folder. {fix}")
    if not os.access(found, os.W_OK | os.X_OK):
        raise InputError(f"Cannot use {folder} for {purpose}: {found} is not writable. {fix}")


def output_file(
    out: str | Path, example: str, *, suffixes: Sequence[str] = (), inputs: Iterable[str | Path] = ()
) -> Path:
    """Checks the value of an `--out` that names a file, and returns its absolute path.

    Args:
        out: The path that the user gave.
        example: A file name to suggest. Its extension names the format that is written.
        suffixes: The extensions of any other formats that the command can write.
        inputs: The command's inputs. See `require_no_overwrite`.
    """
    path, formats = absolute(out), [Path(example).suffix, *suffixes]
    if path.is_dir():
        raise InputError(f"--out: {path} is a folder. Give a file, such as {path / example}.")
    require_no_overwrite(path, inputs)
    if path.suffix.lower() not in (*formats, *_PLAIN_SUFFIXES):
        raise InputError(
            f"--out: this command cannot write a {path.suffix} file. Give a name that ends in "
            f"{' or '.join(formats)}, such as {path.with_suffix(formats[0]).name}."
        )
    require_writable(path.parent, example, "Choose another --out.")
    return path


def require_no_overwrite(output: Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an existing output file that is one of `inputs`, under any name, or lies in one of them."""
    if not output.exists():
        return
    for given in map(absolute, inputs):
        if given.exists() and (output.samefile(given) or output.resolve().is_relative_to(given)):
            what = f"belongs to the input {given}" if given.is_dir() else "is the input"
            raise InputError(f"--out: {output} {what}, and would be overwritten. Choose another --out.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block ends without an error."""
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
    """Deletes the temporary files that killed writers of `path` left. Call it only under the path's lock."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def csv_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def csv_text(cell: str) -> str:
    """Removes the apostrophe that `csv_cell` added."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Writes a CSV file from which any reader gets the same cells back, whatever characters they hold."""
    with (
        atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # The writer quotes a carriage return only if its own lines end with one, so that is removed here.
        writer = csv.writer(SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n")))
        writer.writerow(map(csv_cell, header))
        writer.writerows(map(csv_cell, row) for row in rows)


def printable(text: str, *, keep: str = "") -> str:
    r"""Spells out control characters, so that they cannot act on a terminal or break a table.

    Args:
        text: Any text, such as a class name or a message that quotes one.
        keep: The characters to leave as they are, such as the line breaks of a message.

    Examples:
        >>> print(printable("robin\r"))
        robin\r
    """
    return _CONTROL_CHARACTERS.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )

"""Finds the files that a table names, even if it was written on another machine or leaves parts out."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.table_files import NO_SPACES, NotATableError
from gcdbench.data.folders import absence, images_below, names_an_image, picture_at
from gcdbench.data.images import Picture


def locate(
    typed: Sequence[str], table: Path, image_folder: Path | None, form: str
) -> tuple[list[Picture], Path]:
    """Returns the picture of each path in a table, and the folder that holds them all.

    One rule applies to the whole table: the first that finds any file. A row whose file is missing is then
    reported as such, and never matched with a namesake in another folder.
    """
    if image_folder and not image_folder.is_dir():
        raise InputError(f"dataset.image_folder: {absence(image_folder)}")
    folder = image_folder or table.parent
    paths = [Path(os.path.expanduser(text.replace("\\", "/"))) for text in typed]  # noqa: PTH111
    for start, files in _attempts(paths, folder, from_current=not image_folder):
        if found := [file for file in files if os.path.isfile(file)]:  # noqa: PTH113 (this never raises)
            common = os.path.commonpath({file.parent for file in found})
            return [picture_at(file, start) for file in files], Path(common)
    if names_an_image(typed[0].rpartition(" ")[0]):
        raise NotATableError(f"{table} has more than a path in the cell {typed[0]!r}. {NO_SPACES}")
    raise NotATableError(
        f"None of the images that {table} lists is in {folder}, such as {typed[0]!r} (read as {form}). Set "
        "dataset.image_folder to their folder, or dataset.path_column to the column of their paths."
    )


def same_file_key() -> Callable[[Picture], tuple[str, str]]:
    """Returns a function that gives equal keys for two spellings of one path, such as a/../b and b."""
    real = cache(os.path.realpath)

    def key(picture: Picture) -> tuple[str, str]:
        path = Path(str(picture.source))
        return str(real(path.parent)), path.name

    return key


def _attempts(
    paths: Sequence[Path], folder: Path, *, from_current: bool
) -> Iterator[tuple[Path, list[Path]]]:
    """Yields ever looser readings of the paths, each as a starting folder and the files."""
    spell = cache(_spellings)
    for start in (folder, Path.cwd()) if from_current else (folder,):
        yield start, [_as_on_disk(start / path, spell) for path in paths]
    # The paths may be from another machine: leave out more and more of the leading folders that all share.
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    for cut in range(1, shared + 1):
        yield folder, [_as_on_disk(folder.joinpath(*path.parts[cut:]), spell) for path in paths]
    yield folder, _search(paths, folder)


def _search(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Matches paths that lack their extension or leading folders, or that have folders to spare."""
    by_name = defaultdict(list)
    for file in images_below(folder):
        *parents, name = map(_folded, file.relative_to(folder).parts)
        for spelling in {name, _folded(file.stem)}:
            by_name[spelling].append((parents[::-1], file))

    def matches(path: Path) -> list[Path]:
        wanted = [_folded(name) for name in reversed(path.parent.parts)]
        depths = {
            file: min(len(parents), len(wanted))
            for parents, file in by_name.get(_folded(path.name), ())
            if all(a == b for a, b in zip(parents, wanted, strict=False))
        }
        deepest = max(depths.values(), default=0)
        return [file for file, depth in depths.items() if depth == deepest]

    found, claimed = {}, dict[Path, Path]()
    for path in dict.fromkeys(paths):
        first, *others = matches(path) or [folder / path]
        if others:
            raise InputError(
                f"dataset.image_folder: the table's {str(path)!r} could be any of these files. Set this to "
                f"the folder that is meant, or give whole paths:\n{first_few([first, *others], 3)}"
            )
        if (earlier := claimed.setdefault(first, path)).parent != path.parent:
            raise InputError(
                f"dataset.image_folder: the table's {str(earlier)!r} and {str(path)!r} could both be "
                f"{first}. Set this to the folder that holds their folders."
            )
        found[path] = first
    return [found[path] for path in paths]


def _as_on_disk(path: Path, spell: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Windows and macOS ignore the case of a name, and macOS also how its accents are composed."""
    if os.path.lexists(path) or path == path.parent:
        return path
    parent = _as_on_disk(path.parent, spell)
    names = spell(parent).get(_folded(path.name), [])
    return parent / (names[0] if len(names) == 1 else path.name)


def _spellings(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208 (these never raise)
        names[_folded(name)].append(name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

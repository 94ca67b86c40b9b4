"""Finds the files that a table names, though it may have been written on another system."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from gcdbench.data.folders import picture_at
from gcdbench.data.images import Picture


def locate(typed: Sequence[str], folder: Path) -> list[Picture]:
    """Relative paths start at the table's folder or, if that has none of them, at the current one."""
    paths = [Path(os.path.expanduser(text.replace("\\", "/"))) for text in typed]  # noqa: PTH111
    spell = cache(_spellings)
    readings = [(folder, paths), (Path.cwd(), paths)]
    if all(PureWindowsPath(text).drive for text in typed):
        # From another machine: try without ever more of the folders that all the paths share.
        levels = zip(*(path.parent.parts for path in paths), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        readings += [(folder, [Path(*path.parts[cut:]) for path in paths]) for cut in range(1, shared + 1)]
    for start, relative in readings:
        files = [_as_on_disk(start / path, spell) for path in relative]
        if any(map(os.path.isfile, files)):
            return [picture_at(file, start) for file in files]
    return [picture_at(folder / path, folder) for path in paths]


def _as_on_disk(path: Path, spell: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Windows and macOS ignore the case of a name, and macOS the way its accents are composed."""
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

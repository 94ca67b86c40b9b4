"""Finds datasets and images in folders, passing over system files and gcdbench's own output."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gcdbench.core.errors import InputError, first_few, nearest
from gcdbench.core.files import existing_ancestor
from gcdbench.data.images import Picture, looks_like_an_image
from gcdbench.store.records import OutputFolder

# Some of these cannot be decoded. They are listed so that they are reported, and not passed over.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|tiff?|webp|bmp|gif|p[bgpn]m|jp2|avif|tga|hei[cf]|jxl|dng|cr[23]|nef|arw|dcm)",
    re.I,
)
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin", "lost+found"}
_DEEPEST_LAYOUT = 5
_HASH = "[0-9a-f]" * 16

ASSIGNMENT_COLUMNS = ("path", "category", "novel", "confidence")
SPLIT_COLUMNS = ("image", "path", "label", "truth")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder in the order of its names, without hidden files and those of operating systems."""
    with os.scandir(folder) as found:
        kept = [each for each in found if each.name[0] != "." and each.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """Lists the folders in a folder, without the figures that gcdbench drew in an output folder."""
    found = [Path(entry) for entry in entries(folder) if entry.is_dir()] if folder.is_dir() else []
    out = OutputFolder(folder)
    return [each for each in found if each != out.figures or not _holds_results(out)]


def _holds_results(out: OutputFolder) -> bool:
    records = (path.relative_to(out.root).as_posix() for path in (out.plan(_HASH), out.record(_HASH)))
    return out.discovery.exists() or any(any(out.root.glob(pattern)) for pattern in records)


def is_own_table(path: Path) -> bool:
    """Whether a file is a table that gcdbench wrote, such as predictions, which are not labels."""
    out = OutputFolder(path.parent)
    if path.name in (out.leaderboard.name, "left-out.csv") and _holds_results(out):
        return True
    return has_columns(path, ASSIGNMENT_COLUMNS) or has_columns(path, SPLIT_COLUMNS)


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Whether a file starts with exactly this CSV header."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(100).strip() == ",".join(columns)


def image_files(folder: Path) -> list[Path]:
    """Lists the images directly in a folder."""
    files = (Path(entry) for entry in entries(folder) if not entry.is_dir())
    return [
        path
        for path in files
        if _IMAGE_SUFFIX.fullmatch(path.suffix) or (path.is_file() and looks_like_an_image(path))
    ]


def names_an_image(text: str) -> bool:
    """Whether some text holds the name of an image file."""
    return bool(re.search(rf"\w{_IMAGE_SUFFIX.pattern}\b", text, re.I))


def images_below(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the images at any depth. Links are followed, unless they lead in a circle."""
    if (place := folder.resolve()) not in _above:
        yield from image_files(folder)
        for inner in subfolders(folder):
            yield from images_below(inner, _above | {place})


def picture_at(path: Path, root: Path) -> Picture:
    """Returns the picture of a file, named by its path from `root`."""
    return Picture(as_text((path.relative_to(root) if path.is_relative_to(root) else path).as_posix()), path)


def as_text(name: str) -> str:
    """Escapes the bytes of a file name that are not valid text."""
    return os.fsencode(name).decode(errors="backslashreplace")


def undoubled(folder: Path) -> Path:
    """Returns `a/a` for `a` if that exists, as it does when an archive is unpacked under its own name."""
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def absence(root: Path) -> str:
    """Says that a path does not exist, and which one may have been meant."""
    parent = existing_ancestor(root)
    names = [entry.name for entry in entries(parent)] if parent.is_dir() and parent != root else []
    guess = names and nearest(root.relative_to(parent).parts[0], names)
    return f"{root} does not exist." + (f" Did you mean {parent / guess}?" if guess else "")


def find_folder(root: Path, holds: Callable[[Path], bool], own_names: Sequence[str]) -> Path | None:
    """Finds the folder that `holds` a dataset: `root`, or one above or below it.

    Below the first level, the search enters only folders with one of the layout's `own_names`, so that it
    cannot stray into a neighbouring copy. Their order decides between two forms of one dataset.
    """
    for folder in (root, *root.parents):
        if holds(folder):
            return folder
        if folder.name not in own_names:
            break
    level = [folder for folder in subfolders(root) if os.access(folder, os.R_OK | os.X_OK)]
    for _ in range(_DEEPEST_LAYOUT):
        found = list(filter(holds, level))
        if len(found) == 1:
            return found[0]
        if len({folder.parent for folder in found}) == 1 and all(each.name in own_names for each in found):
            return min(found, key=lambda folder: own_names.index(folder.name))
        if found:
            raise InputError(f"dataset.root: {root} holds several copies. Name one:\n{first_few(found)}")
        level = [folder / name for folder in level for name in own_names if (folder / name).is_dir()]
    return None

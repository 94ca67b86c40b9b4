"""Benchmarks re-packed with one folder a class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.base import Listing
from gcdbench.data.folders import image_files, picture_at, subfolders


def by_folder(folders: Mapping[Path, int]) -> Listing:
    """Folder after folder, each with its class, and within one by file name."""
    files = [(path, index) for folder, index in folders.items() for path in image_files(folder)]
    return Listing([picture_at(path, path.parents[1]) for path, _ in files], [index for _, index in files])


def named_folders(parent: Path, class_names: Sequence[str]) -> dict[Path, int]:
    """The folders that bear a class's name. Punctuation is ignored, since a folder cannot hold a slash."""
    indices = {_letters(name): index for index, name in enumerate(class_names)}
    return {
        each: indices[_letters(each.name)] for each in subfolders(parent) if _letters(each.name) in indices
    }


def by_file_name(parent: Path, class_names: Sequence[str]) -> Listing:
    """Across the folders, which restores the original order where the files kept their numbers."""
    folders = named_folders(parent, class_names)
    if strangers := [each.name for each in subfolders(parent) if each not in folders and image_files(each)]:
        raise InputError(
            f"dataset.root: these folders in {parent} are no class of the dataset. Rename or move them:\n"
            f"{first_few(strangers)}"
        )
    listing = by_folder(folders)
    names = [picture.name.partition("/")[2] for picture in listing.pictures]
    return listing.only(sorted(range(len(names)), key=lambda row: (len(names[row]), names[row])))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())

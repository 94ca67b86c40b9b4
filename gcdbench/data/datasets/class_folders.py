"""Lists the images of a benchmark that was repacked with one folder for each class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.own import letters_of
from gcdbench.data.folders import image_files, images_below, picture_at, subfolders


def by_folder(folders: Mapping[Path, int]) -> Listing:
    """Lists the folders in turn, each with its class index, and the files in each by name."""
    files = [(path, index) for folder, index in folders.items() for path in image_files(folder)]
    return Listing([picture_at(path, path.parents[1]) for path, _ in files], [index for _, index in files])


def named_folders(parent: Path, class_names: Sequence[str]) -> dict[Path, int]:
    """Finds the folders named after a class, whatever their punctuation.

    A slash in a name, as in Cars' "Ram C/V", is either replaced or gives a folder inside a folder.
    """
    indices = {letters_of(name): index for index, name in enumerate(class_names)}
    names = {each: letters_of(each.name) for each in subfolders(parent)}
    starts = {letters_of(name.partition("/")[0]) for name in class_names if "/" in name}
    for outer in [each for each, name in names.items() if name in starts]:
        names |= {each: names[outer] + letters_of(each.name) for each in subfolders(outer)}
    return {each: indices[name] for each, name in names.items() if name in indices}


def by_file_name(parent: Path, class_names: Sequence[str]) -> Listing:
    """Sorts all images by file name, which restores the original order if the files kept their numbers."""
    folders = named_folders(parent, class_names)
    holders = (
        file.parent for each in subfolders(parent) if each not in folders for file in images_below(each)
    )
    if unknown := [each.relative_to(parent) for each in dict.fromkeys(holders) if each not in folders]:
        raise InputError(
            f"dataset.root: these folders in {parent} are not classes of the dataset. Rename or move them:\n"
            f"{first_few(unknown)}"
        )
    listing = by_folder(folders)
    names = [picture.name.partition("/")[2] for picture in listing.pictures]
    return listing.only(sorted(range(len(names)), key=lambda row: (len(names[row]), names[row])))

"""Reads the classes of a user's images from the folders that hold them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gcdbench.core.errors import InputError
from gcdbench.data.datasets.base import UNLABELLED, Listing
from gcdbench.data.datasets.own import (
    FILLER,
    OwnParams,
    by_name,
    class_name,
    letters_of,
    require_distinct_names,
)
from gcdbench.data.folders import as_text, image_files, images_below, picture_at, subfolders

LAYOUT = (
    "Put labelled images in one folder for each class, and the others in a folder `unlabelled` beside them."
)
_PART = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?|labell?ed)|(?P<validation>val(?:id(?:ation)?)?|dev)|"
    rf"(?P<test>test(?:ing)?|eval|pred(?:ict)?)){FILLER}(?![a-z])"
)
_MASKS = re.compile(
    r"(?:train|val|test|binary|gt|seg|segmentation|semantic|instance)*"
    r"(?:masks|annotations?|segmentations?(?:class|object)?|trimaps?|groundtruths?|gtfine|gtcoarse)\d*"
)
_MASKS_BESIDE_IMAGES = re.compile(r".*masks?|labels?|gts?|segs?|ann(?:os?|ots?|s)?")
"""These are also the names of real classes, such as `mask` and `no_mask`."""
_IMAGES = re.compile(r"(?:jpeg)?(?:images?|imgs?)")


class _Group(NamedTuple):
    folder: Path
    label: str
    files: Sequence[Path]


def read_class_folders(root: Path, params: OwnParams, *, literal: bool) -> Listing:
    """Lists the images below `root`. With `literal`, no folder is taken for a wrapper or a dataset's part."""
    if not literal and (masks := next(mask_folders(root), None)):
        raise InputError(
            f"dataset.root: {masks} seems to hold masks or annotations, not photos of a class. Move it away, "
            "or list the photos in a table of paths and labels. If it holds photos, set dataset.layout to "
            "classes."
        )
    groups = _groups(root, params, literal=literal)
    members = [(group, file) for group in groups for file in group.files]

    def place(position: int) -> str:
        return str(members[position][0].folder)

    listing = by_name(
        [picture_at(file, root) for _, file in members], [group.label for group, _ in members], params, place
    )
    if not literal:
        require_distinct_names(listing, place, " To keep both, set dataset.layout to classes.")
        if len(listing.class_names) == 1 and UNLABELLED not in listing.classes:
            raise InputError(f"dataset.root: all images are in the one folder {place(0)}. {LAYOUT}")
    tops = dict.fromkeys(str(each.folder.parent) for each in groups if class_name(each.label, params))
    parts = [f"The images in {each.folder} are taken as unlabelled." for each in groups if not each.label]
    return replace(
        listing, notes=[f"Read the class folders in {' and '.join(tops)}.", *parts, *listing.notes]
    )


def mask_folders(top: Path) -> Iterator[Path]:
    """Yields the folders of images below `top` whose names say that they hold masks or annotations."""
    names = {folder: letters_of(folder.name) for folder in subfolders(top)}
    has_images = any(map(_IMAGES.fullmatch, names.values()))
    for folder, name in names.items():
        if _MASKS.fullmatch(name) or (has_images and _MASKS_BESIDE_IMAGES.fullmatch(name)):
            yield from [folder] if any(images_below(folder)) else []
        elif not folder.is_symlink():
            yield from mask_folders(folder)


def _groups(top: Path, params: OwnParams, *, literal: bool) -> list[_Group]:
    if loose := image_files(top):
        raise InputError(
            f"dataset.root: {top} has images in no class folder, such as {loose[0].name}. {LAYOUT}"
        )
    groups = [_Group(each, as_text(each.name), list(images_below(each))) for each in subfolders(top)]
    unlabelled = [group for group in groups if not class_name(group.label, params)]
    labelled = [group for group in groups if group.files and class_name(group.label, params)]
    if unlabelled and not any(group.files for group in unlabelled):
        raise InputError(
            f"dataset.root: {unlabelled[0].folder} holds no image. Add some, or remove the folder to have a "
            "split drawn."
        )
    if not labelled:
        raise InputError(f"dataset.root: {top} holds no labelled image. {LAYOUT}")
    if not literal and len(labelled) == 1 and _is_nested(labelled[0]):  # such as an unpacked archive
        return _groups(labelled[0].folder, params, literal=False) + unlabelled
    if not literal and (parts := _parts(labelled)):
        return _from_parts(labelled, parts, unlabelled, params)
    return [group for group in groups if group.files]


def _is_nested(group: _Group) -> bool:
    return all(file.parent != group.folder for file in group.files)


def _parts(groups: Sequence[_Group]) -> dict[Path, str]:
    """Returns the role (train, validation or test) of each folder, if they are the parts of a dataset.

    One such word in a name is not enough, since `train` and `test_tube` are classes in real datasets.
    """
    roles, rests = {}, {}
    for group in groups:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", group.label).casefold()
        if match := _PART.search(words):
            roles[group.folder], rests[group.folder] = str(match.lastgroup), letters_of(_PART.sub("", words))
    kinds = {(roles[folder], rest) for folder, rest in rests.items()}
    are_parts = (
        len(roles) == len(groups) > 1
        or any(("train", rest) in kinds for role, rest in kinds if role != "train")
        or any(rests.get(group.folder) == "" and _is_nested(group) for group in groups)
    )
    return roles if are_parts else {}


def _from_parts(
    groups: Sequence[_Group], roles: Mapping[Path, str], unlabelled: list[_Group], params: OwnParams
) -> list[_Group]:
    """Reads training and validation parts with class folders, and a flat test part as unlabelled."""
    flat = [
        group
        for group in groups
        if roles.get(group.folder) != "train" and len({file.parent for file in group.files}) == 1
    ]
    classed = [group for group in groups if group not in flat]
    wrong = [group for group in groups if group.folder not in roles] + [
        group for group in classed if roles.get(group.folder) == "test" or not _is_nested(group)
    ]
    if classed and not wrong and (flat or unlabelled):
        classes = [each for group in classed for each in _groups(group.folder, params, literal=False)]
        if {group.files[0].parent.name for group in flat}.isdisjoint(each.folder.name for each in classes):
            return classes + [group._replace(label="") for group in flat] + unlabelled
    raise InputError(
        f"dataset.root: {groups[0].folder.parent} seems to hold parts of a dataset, not classes: "
        f"{', '.join(folder.name for folder in list(roles)[:5])}. Give one part as the folder, or use one of "
        "these layouts:\n"
        "  <class>/*.jpg, with unlabelled/*.jpg beside them\n"
        "  train/<class>/*.jpg, with the unlabelled images in a flat test/*.jpg\n"
        "If these folders really are classes, set dataset.layout to classes."
    )

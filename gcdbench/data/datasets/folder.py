"""Images in one folder a class."""

from pathlib import Path

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.core.settings import Location
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.own import OwnImages, OwnParams, by_name, class_name
from gcdbench.data.folders import absence, as_text, image_files, images_below, picture_at, subfolders

_LAYOUT = "Put labelled images in one folder a class, and the others in a folder `unlabelled` beside those."
_PARTS = {"train", "training", "val", "valid", "validation", "test", "labelled", "labeled"}


@register("dataset", "folder")
class Folder(OwnImages):
    """One folder a class, and `unlabelled` for the rest. Without that one, the split is drawn."""

    class Params(OwnParams):
        root: Location = Field(description="the folder that holds the class folders")

    params: Params

    def listing(self) -> Listing:
        root = self.params.root
        if not root.is_dir():
            cause = (
                f"{root} is a file, which the dataset `table` may read." if root.exists() else absence(root)
            )
            raise InputError(f"dataset.root: {cause} {_LAYOUT}")
        files = _by_folder(root)
        return by_name(
            [picture_at(path, root) for paths in files.values() for path in paths],
            [as_text(folder.name) for folder, paths in files.items() for _ in paths],
        )


def _by_folder(top: Path) -> dict[Path, list[Path]]:
    if loose := image_files(top):
        raise InputError(
            f"dataset.root: {top} has images in no class folder, such as {loose[0].name}. {_LAYOUT}"
        )
    files = {folder: list(images_below(folder)) for folder in subfolders(top)}
    classes = [folder for folder, paths in files.items() if paths and class_name(folder.name)]
    unlabelled = {folder: paths for folder, paths in files.items() if not class_name(folder.name)}
    if unlabelled and not any(unlabelled.values()):
        raise InputError(
            f"dataset.root: {min(unlabelled)} holds no image. Add some, or remove it to have a split drawn."
        )
    if not classes:
        raise InputError(f"dataset.root: {top} holds no labelled image. {_LAYOUT}")
    nested = [folder for folder in classes if all(path.parent != folder for path in files[folder])]
    if nested == classes and len(classes) == 1:  # a wrapper, such as labelled/ or an unpacked archive
        return _by_folder(classes[0]) | unlabelled
    if parts := [folder for folder in nested if folder.name.lower() in _PARTS]:
        raise InputError(
            f"dataset.root: {parts[0]} looks like a part of a dataset, not a class. Give that folder itself."
        )
    return files

"""CUB-200-2011 in its official layout."""

import json
import math
from importlib.resources import files
from pathlib import Path

from pydantic import Field

from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture
from gcdbench.errors import InputError, nearest
from gcdbench.files import existing_ancestor
from gcdbench.registry import register
from gcdbench.settings import Location

_FOLDER = "CUB_200_2011"
_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt")
_LAYOUT = f"Set dataset.root to the folder that holds {_FOLDER}/, with images/ and {', '.join(_LISTS)} in it."


@register("dataset", "cub")
class Cub(Dataset):
    """CUB-200-2011's birds, with the 100 known classes of the Semantic Shift Benchmark."""

    citation = "Wah et al., The Caltech-UCSD Birds-200-2011 Dataset, 2011; split by Vaze et al., ICLR 2022"

    class Params(DatasetParams):
        root: Location = Field(description=f"the folder {_FOLDER}, or the one that holds it")
        max_classes: int | None = Field(None, ge=2, description="read only the first so many classes")

    params: Params

    def listing(self) -> Listing:
        return self._listing(training=True)

    def held_out_listing(self) -> Listing:
        return self._listing(training=False)

    def _listing(self, *, training: bool) -> Listing:
        folder = _find_folder(self.params.root)
        names = _read_list(folder / _LISTS[0])
        classes, is_training = (_read_numbers(folder / name, names) for name in _LISTS[1:])
        # The order of images.txt, which is not that of the file names, decides which images are labelled.
        last_class = self.params.max_classes or math.inf
        kept = [
            image for image in names if bool(is_training[image]) == training and classes[image] <= last_class
        ]
        split = json.loads(files("gcdbench.data").joinpath("splits/cub.json").read_text())
        return Listing(
            pictures=[Picture(names[image], folder / "images" / names[image]) for image in kept],
            classes=[classes[image] - 1 for image in kept],
            standard_known_classes=split["known"],
        )


def _find_folder(root: Path) -> Path:
    if not root.exists():
        parent = existing_ancestor(root)
        folders = [path.name for path in parent.glob("*") if path.is_dir()]
        guess = nearest(root.relative_to(parent).parts[0], folders)
        hint = f"Did you mean {parent / guess}? " if guess else ""
        raise InputError(f"dataset.root: {root} does not exist. {hint}{_LAYOUT}")
    folder = root / _FOLDER if (root / _FOLDER).is_dir() else root
    if missing := [name for name in (*_LISTS, "images") if not (folder / name).exists()]:
        raise InputError(f"dataset.root: {folder} has no {', '.join(missing)}. {_LAYOUT}")
    return folder


def _read_list(path: Path) -> dict[str, str]:
    """Lines of an image id and a value."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from CUB's archive.") from None
    entries: dict[str, str] = {}
    for number, line in enumerate(lines, start=1):
        match line.strip().split(maxsplit=1):
            case []:
                continue
            case [image, value] if image.isdecimal() and image not in entries:
                entries[image] = value
            case _:
                raise InputError(
                    f"{path}, line {number}: expected a new image id and a value, got {line!r}. "
                    "Restore the file from CUB's archive."
                )
    return entries


def _read_numbers(path: Path, images: dict[str, str]) -> dict[str, int]:
    entries = _read_list(path)
    for image in images:
        if not entries.get(image, "").isdecimal():
            raise InputError(f"{path} has no number for image {image}. Restore the file from CUB's archive.")
    return {image: int(entries[image]) for image in images}

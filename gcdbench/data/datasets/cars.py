"""Stanford Cars, in the layouts of the copies that are in use since its official links died."""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.registry import register
from gcdbench.data.datasets import class_folders
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import SSB_SPLIT, Archive, Benchmark
from gcdbench.data.folders import image_files, undoubled
from gcdbench.data.images import Picture

_TRAINING, _TEST = "cars_train_annos.mat", "cars_test_annos_withlabels.mat"
_BOXES_CHECKED = 50

Corners = Mapping[str, tuple[int, int]]
"""The lower right corner (x, y) of each image's bounding box, by file name."""

_DEVKIT = Archive(
    "https://github.com/pytorch/vision/files/11644847/car_devkit.tgz", ("c3b158d763b6e2245038c8ad08e45376",)
)


@register("dataset", "cars")
class Cars(Benchmark):
    """Stanford Cars' 196 models, with the 98 known classes of the Semantic Shift Benchmark."""

    title = "Stanford Cars"
    citation = f"Krause et al., 3D Object Representations for Fine-Grained Categorization, 2013; {SSB_SPLIT}"
    key = "cars"
    own_folders = ("stanford_cars", "car_data", "cars_train", "cars_test", "devkit", "train", "test")
    tree = (
        f"  cars_train/00001.jpg\n  cars_test/00001.jpg\n  devkit/{_TRAINING}\n"
        f"  {_TEST} (only for held_out)\nor:\n  car_data/{{train,test}}/<class name>/00001.jpg"
    )
    origin = (
        "The official links are dead. Kaggle has jutrera/stanford-car-dataset-by-classes-folder, and "
        "jessicali9530/stanford-cars-dataset, to which `gcdbench data cars` adds the devkit. Research use "
        "only."
    )

    def holds(self, folder: Path) -> bool:
        if folder.name != "cars_train" and (folder / "cars_train").is_dir():
            return True
        return bool(class_folders.named_folders(folder / "train", self.reference.class_names))

    def downloads(self) -> list[tuple[Archive, Path]]:
        flat = self.find() and (self.folder / "cars_train").is_dir()
        return [(_DEVKIT, self.folder)] if flat and not self._annotations(_TRAINING) else []

    def read(self, *, training: bool) -> Listing:
        part = "train" if training else "test"
        if not (self.folder / "cars_train").is_dir():
            return self._from_class_folders(part)
        images, path = (
            undoubled(self.folder / f"cars_{part}"),
            self._annotations(_TRAINING if training else _TEST),
        )
        if not training and not (path and images.is_dir()):
            raise self.no_held_out(f"{self.folder} has no test labels or images. Add {_TEST} and cars_test/.")
        if not path:
            other = (self.folder / "cars_annos.mat").exists()
            raise InputError(
                f"dataset.root: {self.folder} has no devkit/{_TRAINING}. "
                + ("Its cars_annos.mat numbers the images in another way, and does not match them. " * other)
                + f"Run `gcdbench data cars --root DIR`, or unpack {_DEVKIT.url} there."
            )
        classes, corners = _read_annotations(path, len(self.reference.class_names))
        _require_match(path, classes, images)
        names = sorted(classes)
        pictures = [Picture(name, images / name) for name in names]
        return _with_boxes_checked(Listing(pictures, [classes[name] for name in names]), corners)

    def _annotations(self, name: str) -> Path | None:
        places = (
            self.folder / inner / name for inner in ("devkit", "", "devkit/devkit", "car_devkit/devkit")
        )
        return next((path for path in places if path.is_file()), None)

    def _from_class_folders(self, part: str) -> Listing:
        if not (self.folder / part).is_dir():
            raise self.no_held_out(f"{self.folder} has no test/. Add it.")
        listing = class_folders.by_file_name(self.folder / part, self.reference.class_names)
        places = (folder / f"anno_{part}.csv" for folder in (self.folder, *self.folder.parents[:2]))
        if table := next((path for path in places if path.is_file()), None):
            classes, corners = _read_table(table)
            _require_same_classes(table, classes, listing)
            return _with_boxes_checked(listing, corners)
        return listing


def _read_annotations(path: Path, classes: int) -> tuple[dict[str, int], Corners]:
    from scipy.io import loadmat

    try:
        rows = loadmat(path, squeeze_me=True)["annotations"].ravel()
        found = {str(row["fname"]): int(row["class"]) - 1 for row in rows}
        boxed = rows if {"bbox_x2", "bbox_y2"} <= set(rows.dtype.names) else ()
        corners = {str(row["fname"]): (int(row["bbox_x2"]), int(row["bbox_y2"])) for row in boxed}
    except Exception:  # SciPy raises many kinds for a damaged file
        found = {}
    if not found or not all(0 <= index < classes for index in found.values()):
        raise InputError(
            f"{path} does not match the images: it is damaged, or lacks their `fname` and `class`. "
            "Replace it with the original of that name."
        )
    return found, corners


def _with_boxes_checked(listing: Listing, corners: Corners) -> Listing:
    """Marks a copy whose images were cropped or shrunk, which its names and classes do not reveal."""
    too_small = []
    for picture in listing.pictures[:: max(1, len(listing.pictures) // _BOXES_CHECKED)]:
        if isinstance(picture.source, Path) and (corner := corners.get(picture.source.name)):
            # Unreadable images are reported later, all together.
            with suppress(OSError, Image.DecompressionBombError), Image.open(picture.source) as image:
                too_small.append(image.width < corner[0] or image.height < corner[1])
    # A majority, so that a few slips in the annotations do not condemn a true copy.
    if 2 * sum(too_small) <= len(too_small):
        return listing
    reason = "its images are too small to hold the devkit's boxes, so they were cropped or resized"
    return replace(listing, departure=reason)


def _require_match(path: Path, classes: Mapping[str, int], images: Path) -> None:
    present = {file.name for file in image_files(images)}
    absent = sorted(classes.keys() - present)
    unlisted = sorted(name for name in present - classes.keys() if re.fullmatch(r"\d+\.jpg", name))
    if absent or unlisted:
        examples = [*(f"{name}: missing" for name in absent), *(f"{name}: not listed" for name in unlisted)]
        raise InputError(
            f"{path} does not match the images in {images}: {len(absent)} that it lists are missing, and "
            f"{len(unlisted)} are not listed. Use the devkit's annotations with the whole of that folder, "
            f"and check that train and test are not swapped.\n{first_few(examples)}"
        )


def _read_table(table: Path) -> tuple[dict[str, int], Corners]:
    """Each row holds a file name, a box (x1, y1, x2, y2) and a class counted from 1."""
    rows = csv.reader(table.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    whole = [row for row in rows if len(row) == 6 and row[5].strip().isdecimal()]
    boxed = [row for row in whole if row[3].strip().isdecimal() and row[4].strip().isdecimal()]
    return {row[0]: int(row[5]) - 1 for row in whole}, {row[0]: (int(row[3]), int(row[4])) for row in boxed}


def _require_same_classes(table: Path, listed: Mapping[str, int], listing: Listing) -> None:
    pairs = zip(listing.pictures, listing.classes, strict=True)
    if wrong := [each.name for each, index in pairs if listed.get(Path(each.name).name, index) != index]:
        raise InputError(
            f"{table} does not match the folders: it gives {len(wrong)} images another class. "
            f"Get a complete copy, or delete that file to trust the folders.\n{first_few(wrong)}"
        )

"""Images and their classes as arrays in one file."""

import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture
from gcdbench.errors import InputError, suggest
from gcdbench.registry import register
from gcdbench.settings import Location, NotInKey

Benchmark = Literal["cub", "cars", "aircraft", "herbarium19", "cifar10", "cifar100", "imagenet100"]
_HOW = "Write it with numpy.savez(path, images=images, labels=labels)."


@register("dataset", "table")
class Table(Dataset):
    """An .npz file with `images` and `labels`. The first half of the classes is known by default."""

    citation = "the source of your images"

    class Params(DatasetParams):
        root: Location = Field(description="the .npz file")
        recipe: Annotated[Benchmark | None, NotInKey()] = Field(
            None, description="the benchmark whose published settings the methods take"
        )

    params: Params

    def listing(self) -> Listing:
        path = self.params.root
        arrays = _read(path)
        images, classes = _checked_images(arrays["images"], path), _checked_classes(arrays["labels"], path)
        names = arrays.get("filenames", np.arange(len(images))).astype(str).ravel()
        for name, count in (("labels", len(classes)), ("filenames", len(names))):
            if count != len(images):
                raise InputError(
                    f"{path} has {len(images)} images and {count} {name}. Give one for each image."
                )
        present = sorted(set(classes))
        return Listing(
            pictures=[Picture(str(name), pixels) for name, pixels in zip(names, images, strict=True)],
            classes=classes,
            standard_known_classes=present[: max(1, len(present) // 2)],
        )


def _read(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        state = "is a folder" if path.exists() else "does not exist"
        nearby = [str(file) for file in (path if path.is_dir() else path.parent).glob("*.npz")]
        hint = suggest(path, nearby) if nearby else "Set it to an .npz file with `images` and `labels`."
        raise InputError(f"dataset.root: {path} {state}. {hint}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"dataset.root: {path} is no whole .npz file. {_HOW}")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in ("images", "labels", "filenames"):
            if name not in file.files:
                if name == "filenames":
                    continue
                raise InputError(f"{path} has no array `{name}`, only: {', '.join(file.files)}. {_HOW}")
            try:
                arrays[name] = np.asarray(file[name])
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
                raise InputError(
                    f"{path}: `{name}` is damaged or holds Python objects, which are never unpickled. "
                    "Save it again as an array of numbers or strings."
                ) from None
    return arrays


def _checked_images(images: NDArray[Any], path: Path) -> NDArray[np.uint8]:
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] == 3)) or 0 in images.shape:
        raise InputError(
            f"{path}: `images` has the shape {images.shape}. Make it (images, height, width, 3) for RGB, "
            "with the channels last, or (images, height, width) for grey."
        )
    if images.dtype != np.uint8:
        raise InputError(f"{path}: `images` holds {images.dtype}. Scale it to 0-255 and save it as uint8.")
    return images


def _checked_classes(labels: NDArray[Any], path: Path) -> list[int]:
    """Numbers stand for themselves, and names are numbered in sorted order."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"{path}: `labels` has the shape {labels.shape}. Give one class for each image.")
    named = labels.dtype.kind in "US"
    if named and np.strings.str_len(np.strings.strip(labels)).all():
        return np.unique(labels, return_inverse=True)[1].tolist()
    if labels.dtype.kind in "iuf" and np.isfinite(labels).all() and ((labels >= 0) & (labels % 1 == 0)).all():
        return [int(label) for label in labels]
    raise InputError(
        f"{path}: every image needs its true class in `labels`, as a whole number from 0 or a name. "
        "The split is drawn by dataset.known_classes and dataset.labelled_fraction."
    )

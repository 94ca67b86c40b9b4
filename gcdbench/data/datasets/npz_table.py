"""Reads images and their labels from the arrays of an .npz file."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gcdbench.core.errors import InputError
from gcdbench.data.datasets.base import UNLABELLED, Listing
from gcdbench.data.datasets.own import OwnParams, by_name, class_name, require_plain_classes
from gcdbench.data.images import Picture

_HOW = "Write it with numpy.savez(path, images=images, labels=labels)."


def read_npz(path: Path, params: OwnParams, *, labelled: bool = True) -> Listing:
    """Lists the images of an .npz file. Without `labelled`, labels are neither needed nor read."""
    for setting in (
        "path_column",
        "label_column",
        "truth_column",
        "group_column",
        "image_folder",
        "encoding",
    ):
        if getattr(params, setting):
            raise InputError(
                f"dataset.{setting}: {path} holds arrays, and is not a table. Remove the setting."
            )
    arrays = _read(path, ["images", "labels"] if labelled else ["images"])
    images = _checked_images(arrays["images"], path)
    labels = _checked_labels(arrays["labels"], path) if labelled else np.full(len(images), UNLABELLED)
    names = texts(arrays.get("filenames", np.arange(len(images))))
    for name, count in (("labels", len(labels)), ("filenames", len(names))):
        if count != len(images):
            raise InputError(f"{path} has {len(images)} images and {count} {name}. Give one for each image.")
    pictures = [Picture(name, pixels) for name, pixels in zip(names, images, strict=True)]
    if labels.dtype.kind in "US":
        listing = by_name(pictures, texts(labels), params, lambda row: f"{path}, labels[{row}]")
    else:
        listing = _by_number(pictures, labels, texts(arrays.get("class_names", np.array([]))), params, path)
    return replace(listing, notes=[f"Read the arrays {', '.join(arrays)} of {path}.", *listing.notes])


def _by_number(
    pictures: Sequence[Picture],
    labels: NDArray[Any],
    class_names: Sequence[str],
    params: OwnParams,
    path: Path,
) -> Listing:
    if class_names and labels.max() >= len(class_names):
        raise InputError(
            f"{path} has {len(class_names)} class_names, and the label {labels.max()}. Labels count from 0."
        )
    numbers = [int(label) for label in labels]
    words = {n: (class_names[n] if class_names else "") or str(n) for n in set(numbers) - {UNLABELLED}}
    names = [words.get(number, "") for number in numbers]
    require_plain_classes(names, params, lambda row: f"{path}, class_names[{numbers[row]}]")
    classes = {number: number for number, text in words.items() if class_name(text, params)}
    return Listing(
        pictures,
        [classes.get(number, UNLABELLED) for number in numbers],
        class_names=dict(enumerate(class_names)),
    )


def texts(array: NDArray[Any]) -> list[str]:
    return [
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each)
        for each in array.flat
    ]


def _read(path: Path, required: Sequence[str]) -> dict[str, NDArray[Any]]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"dataset.root: {path} is not a complete .npz file. {_HOW}")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in ("images", "labels", "filenames", "class_names"):
            if name not in file.files:
                if name not in required:
                    continue
                raise InputError(f"{path} has no array `{name}`, only: {', '.join(file.files)}. {_HOW}")
            try:
                arrays[name] = np.asarray(file[name])
            except MemoryError:
                raise InputError(
                    f"{path}: `{name}` does not fit in memory. Store the images as files, with a table."
                ) from None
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


def _checked_labels(labels: NDArray[Any], path: Path) -> NDArray[Any]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"{path}: `labels` has the shape {labels.shape}. Give one class for each image.")
    if labels.dtype.kind in "US":
        return labels
    numbers = labels.dtype.kind in "iuf" and np.isfinite(labels).all()
    if numbers and ((labels >= UNLABELLED) & (labels % 1 == 0)).all():
        return labels
    raise InputError(f"{path}: `labels` should hold names, or whole numbers from 0 with -1 for no label.")

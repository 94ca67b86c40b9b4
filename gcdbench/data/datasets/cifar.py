"""CIFAR-10 and CIFAR-100: the two official forms, and copies with one folder for each class."""

import hashlib
import io
import pickle
from abc import ABC
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.data.datasets import class_folders
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import GCD_SPLIT, Archive, Benchmark
from gcdbench.data.images import Picture

_SITE = "https://www.cs.toronto.edu/~kriz"
_SHAPE, _IMAGE_BYTES = (3, 32, 32), 3072

Batch = tuple[NDArray[np.uint8], list[int]]


class Cifar(Benchmark, ABC):
    citation = f"Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009; {GCD_SPLIT}"
    origin = f"It is at {_SITE}/cifar.html."
    batches: ClassVar[Mapping[str, str]]
    """The MD5 of each pickle, as torchvision records it. The last holds the test images."""
    label_key: ClassVar[str]
    label_bytes: ClassVar[int]
    """The number of bytes before each image in the binary form. The last of them is the class."""

    def holds(self, folder: Path) -> bool:
        first = next(iter(self.batches))
        official = (folder / first).is_file() or (folder / f"{first}.bin").is_file()
        return official or bool(class_folders.named_folders(folder / "train", self.reference.class_names))

    def read(self, *, training: bool) -> Listing:
        *names, test = self.batches
        part, repacked = "train" if training else "test", (self.folder / "train").is_dir()
        suffix = ".bin" if (self.folder / f"{names[0]}.bin").is_file() else ""
        if not training and not (self.folder / (part if repacked else test + suffix)).exists():
            raise self.no_held_out(f"{self.folder} has no test images. Restore them from the archive.")
        if repacked:
            return class_folders.by_file_name(self.folder / part, self.reference.class_names)
        files = [name + suffix for name in (names if training else [test])]
        self.require(*files)
        batches = [(self._binary if suffix else self._pickled)(self.folder / name) for name in files]
        images = (
            np.concatenate([rows for rows, _ in batches]).reshape(-1, *_SHAPE).transpose(0, 2, 3, 1).copy()
        )
        return Listing(
            pictures=[Picture(f"{part}-{row:05d}", pixels) for row, pixels in enumerate(images)],
            classes=[label for _, labels in batches for label in labels],
        )

    def _binary(self, path: Path) -> Batch:
        content, width = np.fromfile(path, np.uint8), self.label_bytes + _IMAGE_BYTES
        labels = content[self.label_bytes - 1 :: width]
        if not len(content) or len(content) % width or labels.max() >= len(self.reference.class_names):
            raise InputError(f"{path} is not a complete batch of {self.key}. Restore it from the archive.")
        return content.reshape(-1, width)[:, self.label_bytes :], labels.tolist()

    def _pickled(self, path: Path) -> Batch:
        content, expected = path.read_bytes(), self.batches[path.name]
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != expected:
            raise InputError(
                f"{path} is not the official file (MD5 {expected}), and a pickle can run code, so it was "
                f"not opened. Download it again with `gcdbench data {self.key} --root NEW_DIR`, or use the "
                "binary form."
            )
        batch = _ArraysOnly(io.BytesIO(content), encoding="latin-1").load()
        return batch["data"], list(batch[self.label_key])


class _ArraysOnly(pickle.Unpickler):
    """Refuses to load anything but arrays, as a second guard after the checksum."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)
        raise InputError(
            f"A CIFAR batch asks for {module}.{name}, and may hold only arrays. Download it again."
        )


@register("dataset", "cifar10")
class Cifar10(Cifar):
    """CIFAR-10, with the first 5 classes known."""

    title = "CIFAR-10"
    key = "cifar10"
    own_folders = ("cifar-10-batches-bin", "cifar-10-batches-py", "train", "test")
    tree = (
        "  cifar-10-batches-py/data_batch_1 to data_batch_5, test_batch\n"
        "or the same as .bin files in cifar-10-batches-bin/"
    )
    archives = (Archive(f"{_SITE}/cifar-10-python.tar.gz", ("c58f30108f718f92721af3b95e74349a",)),)
    batches: ClassVar[Mapping[str, str]] = {
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
    }
    label_key, label_bytes = "labels", 1


@register("dataset", "cifar100")
class Cifar100(Cifar):
    """CIFAR-100, with the first 80 classes known."""

    title = "CIFAR-100"
    key = "cifar100"
    own_folders = ("cifar-100-binary", "cifar-100-python", "train", "test")
    tree = "  cifar-100-python/train, test\nor the same as .bin files in cifar-100-binary/"
    archives = (Archive(f"{_SITE}/cifar-100-python.tar.gz", ("eb9058c3a382ffc7106e4002c42a8d85",)),)
    batches: ClassVar[Mapping[str, str]] = {
        "train": "16019d7e3df5f24257cddd939b257f8d",
        "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    }
    label_key, label_bytes = "fine_labels", 2

"""The base class of the seven benchmarks: their reference splits, folder layouts and downloads."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import ClassVar

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.settings import Location
from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing, NoHeldOutError
from gcdbench.data.folders import absence, find_folder

SSB_SPLIT = "split by Vaze et al., ICLR 2022"
GCD_SPLIT = "split by Vaze et al., CVPR 2022"


@dataclass(frozen=True)
class Archive:
    """A public download, with every MD5 that has been published for it."""

    url: str
    md5: tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    """Describes the training set of the loader of Vaze et al. A hash is None if it is unknown or needless."""

    source: str
    indices: str
    known: list[int]
    class_names: list[str]
    images: list[int]
    """The lowest and the highest number of images that a true copy can have."""
    classes_sha256: str | None
    files_sha256: str | None

    def departure(self, listing: Listing) -> str:
        """Says how a copy differs from the reference, or returns an empty string if it does not."""
        (fewest, most), count = self.images, len(listing.pictures)
        if not fewest <= count <= most:
            expected = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
            return f"it has {count:,} training images, not {expected}"
        if (classes := len(set(listing.classes))) != len(self.class_names):
            return f"it has {classes} classes, not {len(self.class_names)}"
        if self.classes_sha256 not in (None, _sha256(listing.classes)):
            return "its images are in another order, or have other classes"
        names = (PurePosixPath(picture.name).name for picture in listing.pictures)
        if self.files_sha256 not in (None, _sha256(names)):
            return "its images are in another order, or have other names"
        return ""


class BenchmarkParams(DatasetParams):
    root: Location = Field(description="The dataset's folder, or one a level above or below it.")
    max_classes: int | None = Field(
        None,
        ge=2,
        description="Keep only this many classes, counted from the first. By default all are kept.",
    )


class Benchmark(Dataset, ABC):
    """A public dataset with the split of the GCD papers."""

    Params: ClassVar[type[DatasetParams]] = BenchmarkParams
    key: ClassVar[str]
    """The name of its file in `splits/`."""
    own_folders: ClassVar[Sequence[str]]
    """The names of the folders in its layouts. The search for the dataset may pass through these."""
    tree: ClassVar[str]
    """The expected layout, as error messages show it."""
    origin: ClassVar[str]
    """A sentence on where to get the dataset, and on what terms."""
    archives: ClassVar[Sequence[Archive]] = ()

    params: BenchmarkParams

    @abstractmethod
    def holds(self, folder: Path) -> bool:
        """Whether a folder is the top of one of the dataset's layouts, even if files are missing."""

    @abstractmethod
    def read(self, *, training: bool) -> Listing:
        """Lists the training or the test images, in the order of the reference loader."""

    def listing(self) -> Listing:
        listing = self._first_classes(self.read(training=True))
        return replace(
            listing,
            standard_known_classes=self._standard_known_classes(),
            class_names=listing.class_names or dict(enumerate(self.reference.class_names)),
            departure=listing.departure or self.reference.departure(listing),
        )

    def held_out_listing(self) -> Listing:
        return self._first_classes(self.read(training=False))

    def _standard_known_classes(self) -> Sequence[int]:
        """Under `max_classes`, each class that is kept stays known or novel.

        CIFAR's and ImageNet's known classes come first, so none that is kept may be novel. The first ones
        are then known, in the same proportion as in the whole dataset.
        """
        known, total = self.reference.known, len(self.reference.class_names)
        limit = min(self.params.max_classes or total, total)
        kept = [index for index in known if index < limit]
        return kept if 0 < len(kept) < limit else range(max(1, limit * len(known) // total))

    def _first_classes(self, listing: Listing) -> Listing:
        if (limit := self.params.max_classes) is None:
            return listing
        return listing.only([row for row, index in enumerate(listing.classes) if index < limit])

    def find(self) -> Path | None:
        root = self.params.root
        return find_folder(root, self.holds, self.own_folders) if root.is_dir() else None

    def downloads(self) -> list[tuple[Archive, Path]]:
        """Returns the public archives that the copy lacks, each with the folder to unpack it in."""
        return [] if self.find() else [(archive, self.params.root) for archive in self.archives]

    @cached_property
    def folder(self) -> Path:
        root = self.params.root
        if found := self.find():
            return found
        if not root.exists():
            raise self.wrong_layout(absence(root))
        raise self.wrong_layout(
            f"{root} holds no copy of {self.key}." if root.is_dir() else f"{root} is a file. Unpack it."
        )

    @cached_property
    def reference(self) -> Reference:
        text = files("gcdbench.data").joinpath(f"splits/{self.key}.json").read_text(encoding="utf-8")
        return Reference(**json.loads(text))

    def wrong_layout(self, cause: str) -> InputError:
        command = f"\n`gcdbench data {self.key} --root DIR` downloads it." if self.archives else ""
        return InputError(
            f"dataset.root: {cause} The folder should hold:\n{self.tree}\n{self.origin}{command}"
        )

    def require(self, *names: str) -> None:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise self.wrong_layout(f"{self.folder} has no {', '.join(missing)}.")

    def no_held_out(self, cause: str) -> InputError:
        return NoHeldOutError(f"held_out: {cause} Training and the standard scores do not need it.")


def read_pairs(path: Path) -> dict[str, str]:
    """Reads a list in which each line has an image's number and a value. The order is kept."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from the dataset's archive.") from None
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
                    "Restore the file from the dataset's archive."
                )
    return entries


def _sha256(items: Iterable[object]) -> str:
    return hashlib.sha256(",".join(map(str, items)).encode()).hexdigest()

"""What the field's seven benchmarks share: a reference split, a layout to find, and a way to get them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.settings import AddedLater, Location
from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.folders import absence, find_folder

SSB_SPLIT = "split by Vaze et al., ICLR 2022"
GCD_SPLIT = "split by Vaze et al., CVPR 2022"
MAX_CLASSES = "Keep only this many classes, counted from the first. By default all are kept."


@dataclass(frozen=True)
class Archive:
    url: str
    md5: tuple[str, ...]
    """Every published value."""


@dataclass(frozen=True)
class Reference:
    """What the loader of Vaze et al. lists. A hash is None where it is not known, or would add nothing."""

    source: str
    indices: str
    known: list[int]
    class_names: list[str]
    images: list[int]
    """The fewest and the most."""
    classes_sha256: str | None
    files_sha256: str | None

    def departure(self, listing: Listing) -> str:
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
    root: Location = Field(description="the dataset's folder, or one a level above or below it")
    max_classes: Annotated[int | None, AddedLater(None)] = Field(None, ge=2, description=MAX_CLASSES)


class Benchmark(Dataset, ABC):
    Params: ClassVar[type[DatasetParams]] = BenchmarkParams
    key: ClassVar[str]
    """The name of its bundled split."""
    own_folders: ClassVar[Sequence[str]]
    """The names in its layouts, through which a root may be searched."""
    tree: ClassVar[str]
    origin: ClassVar[str]
    """Where to get it, and on what terms."""
    archives: ClassVar[Sequence[Archive]] = ()

    params: BenchmarkParams

    @abstractmethod
    def holds(self, folder: Path) -> bool:
        """Whether this is the top of one of its layouts, whole or not."""

    @abstractmethod
    def read(self, *, training: bool) -> Listing: ...

    def listing(self) -> Listing:
        listing = self._first_classes(self.read(training=True))
        return replace(
            listing,
            standard_known_classes=self.reference.known,
            class_names=listing.class_names or dict(enumerate(self.reference.class_names)),
            departure=listing.departure or self.reference.departure(listing),
        )

    def held_out_listing(self) -> Listing:
        return self._first_classes(self.read(training=False))

    def _first_classes(self, listing: Listing) -> Listing:
        if (limit := self.params.max_classes) is None:
            return listing
        return listing.only([row for row, index in enumerate(listing.classes) if index < limit])

    def find(self) -> Path | None:
        root = self.params.root
        return find_folder(root, self.holds, self.own_folders) if root.is_dir() else None

    def downloads(self) -> list[tuple[Archive, Path]]:
        """What the copy lacks that is public, and where to unpack it."""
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
        return InputError(f"held_out: {cause} Training and the standard scores do not need it.")


def read_pairs(path: Path) -> dict[str, str]:
    """Lines of an image's number and a value, in their order."""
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

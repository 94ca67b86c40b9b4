"""Herbarium 2019."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gcdbench.core.registry import register
from gcdbench.data.datasets import class_folders
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import GCD_SPLIT, Archive, Benchmark
from gcdbench.data.folders import subfolders, undoubled

_TRAINING, _VALIDATION = ("small-train", "train"), ("small-validation", "validation")
_BUCKET = "https://storage.googleapis.com/nybg/herbarium-2019-fgvc6"


@register("dataset", "herbarium19")
class Herbarium(Benchmark):
    """Herbarium 2019's 683 long-tailed species, with 341 known."""

    title = "Herbarium19"
    citation = f"Tan et al., The Herbarium Challenge 2019 Dataset, 2019; {GCD_SPLIT}"
    key = "herbarium19"
    own_folders = (*_TRAINING, *_VALIDATION)
    tree = "  small-train/<category>/*.jpg\n  small-validation/<category>/*.jpg\nor train/ and validation/"
    origin = (
        "It is on Kaggle as the competition herbarium-2019-fgvc6, for non-commercial research and education."
    )
    archives = (
        Archive(f"{_BUCKET}/small-train.tar.gz", ("8bf1985008dea8f79da1d9668b065543",)),
        Archive(f"{_BUCKET}/small-validation.tar.gz", ("d7e8670238a54f13b8b729823a988004",)),
    )

    def holds(self, folder: Path) -> bool:
        return folder.name not in _TRAINING and bool(_categories(folder, _TRAINING))

    def read(self, *, training: bool) -> Listing:
        folders = _categories(self.folder, _TRAINING if training else _VALIDATION)
        if not folders:
            raise self.no_held_out(f"{self.folder} has no {' or '.join(_VALIDATION)}. Add one.")
        names = self._class_names
        listing = class_folders.by_folder(
            {folders[name]: index for index, name in enumerate(names) if name in folders}
        )
        if names == self.reference.class_names:
            return listing
        departure = "its folders are not named 0 to 682, so their order may not be the reference's"
        return replace(listing, class_names=dict(enumerate(names)), departure=departure)

    @cached_property
    def _class_names(self) -> list[str]:
        """The names sorted as strings. With the bundled list, a stray or missing folder shifts no index."""
        found, standard = _categories(self.folder, _TRAINING).keys(), self.reference.class_names
        return standard if found <= set(standard) or found >= set(standard) else sorted(found)


def _categories(top: Path, names: tuple[str, ...]) -> dict[str, Path]:
    for name in names:
        if found := {each.name: each for each in subfolders(undoubled(top / name)) if each.name.isdecimal()}:
            return found
    return {}

"""The ImageNet-100 of the GCD papers, selected from ILSVRC-2012 by WordNet id."""

import csv
import re
from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.data.datasets import class_folders
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import GCD_SPLIT, Benchmark
from gcdbench.data.folders import entries, image_files, picture_at

_KAGGLE_LABELS, _DEVKIT = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12"


@register("dataset", "imagenet100")
class ImageNet100(Benchmark):
    """The 100 classes that the GCD papers draw from ImageNet, with 50 known."""

    title = "ImageNet-100"
    citation = f"Russakovsky et al., ImageNet Large Scale Visual Recognition Challenge, 2015; {GCD_SPLIT}"
    key = "imagenet100"
    own_folders = ("ILSVRC", "Data", "CLS-LOC", "train", "val")
    tree = "  train/<WordNet id>/*.JPEG\n  val/<WordNet id>/*.JPEG (only for held_out)"
    origin = (
        "Get ILSVRC-2012 from https://image-net.org/download.php, which needs an account, or Kaggle's "
        "imagenet-object-localization-challenge. It is for non-commercial research and education."
    )

    def holds(self, folder: Path) -> bool:
        return _has_classes(folder / "train")

    def read(self, *, training: bool) -> Listing:
        parent = self.folder / ("train" if training else "val")
        if not training and not _has_classes(parent):
            return self._flat_validation(parent)
        ids = self.reference.class_names
        listing = class_folders.by_folder(class_folders.named_folders(parent, ids))
        if missing := [ids[index] for index in sorted(set(range(len(ids))) - set(listing.classes))]:
            cause = (
                "Unpack each class's .tar into a folder of its name."
                if (parent / f"{missing[0]}.tar").exists()
                else "Other selections also go by the name ImageNet-100. Take these classes from "
                "ILSVRC-2012, or read this copy as the dataset `folder`."
            )
            raise InputError(
                f"{'dataset.root' if training else 'held_out'}: {parent} lacks {len(missing)} of the 100 "
                f"classes of the GCD papers. {cause} Missing: {', '.join(missing)}."
            )
        return listing

    def _flat_validation(self, parent: Path) -> Listing:
        files, ids = image_files(parent) if parent.is_dir() else [], self._validation_ids()
        if not (files and ids):
            raise self.no_held_out(
                f"{parent} has no class folders. Add them, or put {_KAGGLE_LABELS} or {_DEVKIT}/ beside a "
                "flat val/."
            )
        indices = {name: index for index, name in enumerate(self.reference.class_names)}
        kept = [path for path in files if ids.get(path.stem) in indices]
        return Listing(
            [picture_at(path, parent) for path in kept], [indices[ids[path.stem]] for path in kept]
        )

    def _validation_ids(self) -> dict[str, str]:
        """Returns each validation image's WordNet id, by its file name without the extension."""
        from scipy.io import loadmat

        for top in (self.folder, *self.folder.parents[:3]):
            table, devkit = top / _KAGGLE_LABELS, top / _DEVKIT / "data"
            try:
                if table.is_file():
                    rows = csv.reader(table.read_text(encoding="utf-8-sig").splitlines())
                    return {row[0]: row[1].split()[0] for row in rows if row}
                if devkit.is_dir():
                    synsets = loadmat(devkit / "meta.mat", squeeze_me=True)["synsets"]
                    ids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
                    truth = (devkit / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
                    return {f"ILSVRC2012_val_{n:08d}": ids[int(label)] for n, label in enumerate(truth, 1)}
            except Exception as error:  # SciPy raises many kinds for a damaged file
                damaged = table if table.is_file() else devkit
                raise self.no_held_out(f"Cannot read {damaged} ({error}). Restore it.") from None
        return {}


def _has_classes(folder: Path) -> bool:
    return folder.is_dir() and any(re.fullmatch(r"n\d{8}(\.tar)?", entry.name) for entry in entries(folder))

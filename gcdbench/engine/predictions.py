"""Reads another program's cluster assignments or features, and matches them with a split by image name."""

import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.table_files import SUFFIXES, Column, read_table
from gcdbench.data.split import Split
from gcdbench.engine.stages.run_files import image_names

_NAME_COLUMNS = ("image", "images", "path", "name", "names", "file", "filename", "filenames")
_CLUSTER_COLUMNS = ("cluster", "category", "prediction")
_IMAGE = Column("--image-column", None, _NAME_COLUMNS)
_EXPORT = "`gcdbench data CONFIG --export split.csv` lists the names to use."


@dataclass(frozen=True)
class Predictions:
    """Has either clusters or features, in the order of the split's images."""

    clusters: NDArray[np.int64] | None
    """Shape (N,). A labelled image that the file lacks has -1."""
    features: NDArray[np.float32] | None
    """Shape (N, D)."""
    unknown: list[str]
    """The names in the file that the split does not have."""


def read_predictions(file: Path, split: Split, image_list: Path | None = None) -> Predictions:
    """Reads a CSV of clusters, or an `.npz` or `.npy` of features. `image_list` names an array's rows."""
    if file.suffix.lower() in (".npy", ".npz"):
        names, features = _read_features(file, image_list)
        rows, unknown = _match(file, names, split, labelled_too=True)
        return Predictions(None, features[rows], unknown)
    if file.suffix.lower() not in SUFFIXES or image_list:
        raise InputError(
            f"{file}: expected a .csv file of clusters, an .npz file of features, or an .npy file of "
            "features with --images. Only an array takes --images."
        )
    table = read_table(file, {"image": _IMAGE, "cluster": Column("--cluster-column", None, _CLUSTER_COLUMNS)})
    names, cells = (table.column(places[0]) for places in table.places.values())
    rows, unknown = _match(file, names, split, labelled_too=False)
    if table.header == ["image", "label", "cluster"]:
        _require_same_labels(
            file, np.array(table.column(1))[rows[rows >= 0]], split.visible.labels[rows >= 0]
        )
    scored = rows[split.visible.labels < 0]
    if empty := [names[row] for row in scored if not cells[row].strip()]:
        raise InputError(f"{file}: {len(empty):,} images have no cluster. Give each one.\n{first_few(empty)}")
    return Predictions(np.where(rows >= 0, _numbered(cells)[rows], -1), None, unknown)


def _numbered(cells: Sequence[str]) -> NDArray[np.int64]:
    """Keeps the numbers of clusters that have numbers, and numbers the others in alphabetical order."""
    text = pd.Series(cells).str.strip()
    numbers = pd.to_numeric(text.replace("", "0"), errors="coerce").to_numpy(float)
    if not np.isfinite(numbers).all():
        return pd.factorize(text, sort=True)[0].astype(np.int64)
    if (numbers != numbers.round()).any():
        raise InputError(
            f"A cluster must be a whole number or a name, but one is {numbers[numbers % 1 != 0][0]:g}. "
            "Give each image's cluster, not a probability."
        )
    return numbers.astype(np.int64)


def _read_features(file: Path, image_list: Path | None) -> tuple[list[str], NDArray[np.float32]]:
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays: dict[str, Any] = {"features": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{file} is damaged, or holds pickled objects, which are never loaded. Save it with "
            "np.savez(file, features=features, images=np.array(names, dtype=str))."
        ) from None
    features = arrays.get("features", np.empty(0))
    if features.ndim != 2 or features.dtype.kind not in "iuf" or not features.size:
        found = ", ".join(f"{name} of shape {each.shape}" for name, each in arrays.items())
        raise InputError(f"{file} needs numbers named 'features' of shape (images, width). It has {found}.")
    if not np.isfinite(features).all():
        raise InputError(f"{file}: some features are NaN or infinite. Check the program that wrote them.")

    if image_list:
        table = read_table(image_list, {"image": _IMAGE})
        names = table.column(table.places["image"][0])
    elif key := next((name for name in _NAME_COLUMNS if name in arrays), None):
        names = [each.decode() if isinstance(each, bytes) else str(each) for each in arrays[key].ravel()]
    else:
        raise InputError(
            f"{file} does not say which image each row belongs to. Save the names as 'images' in an .npz "
            f"file, or give them as --images FILE.csv. {_EXPORT}"
        )
    if len(names) != len(features):
        raise InputError(f"{file} has {len(features):,} rows, but there are {len(names):,} image names.")
    return names, features.astype(np.float32)


def _match(
    file: Path, names: Sequence[str], split: Split, *, labelled_too: bool
) -> tuple[NDArray[np.int64], list[str]]:
    """Returns the file's row for each image of the split, or -1, and the names that the split lacks."""
    own = image_names(split)
    for source, listed in ((file, names), ("The dataset", own)):
        if repeated := [name for name, count in Counter(listed).items() if count > 1]:
            raise InputError(f"{source} lists these images twice. List each once.\n{first_few(repeated)}")
    row_of, unknown = {name: row for row, name in enumerate(names)}, sorted(set(names) - set(own))
    needed = (
        name for name, label in zip(own, split.visible.labels, strict=True) if labelled_too or label < 0
    )
    if missing := sorted(name for name in needed if name not in row_of):
        extra = f"\nIt has {len(unknown):,} names that the split does not:\n{first_few(unknown)}"
        raise InputError(
            f"{file} lacks {len(missing):,} of the split's {'' if labelled_too else 'unlabelled '}images:\n"
            f"{first_few(missing)}{extra if unknown else ''}\n{_EXPORT}"
        )
    return np.array([row_of.get(name, -1) for name in own]), unknown


def _require_same_labels(file: Path, theirs: NDArray[Any], ours: NDArray[np.int64]) -> None:
    """A run's own `assignments.csv` shows which labels that run saw."""
    if "-1" in theirs and (seen := int(((theirs != "-1") & (ours < 0)).sum())):
        raise InputError(
            f"{file} was made on another split: it has labels for {seen:,} images that are scored here. "
            "Give the config that it was made with."
        )

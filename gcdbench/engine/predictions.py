"""Reads another program's cluster assignments or features, and matches them with a split by image name."""

import hashlib
import re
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
from gcdbench.data.datasets.label_table import LABEL_HEADINGS, PATH_HEADINGS
from gcdbench.data.datasets.npz_table import texts
from gcdbench.data.datasets.own import is_word_for_nothing, letters_of, plain_number
from gcdbench.data.datasets.table_files import SUFFIXES, Column, TextTable, read_table
from gcdbench.data.folders import ASSIGNMENT_COLUMNS, has_columns
from gcdbench.data.split import Split

_IMAGE_HEADINGS = ("image", *PATH_HEADINGS[:2], "name", *PATH_HEADINGS[2:])
_CLUSTER_HEADINGS = ("cluster clusterid prediction pred predicted predictedlabel predictedclass ypred",)
_LABELS = Column("", None, [" ".join([*LABEL_HEADINGS, "truth groundtruth gt truelabel trueclass ytrue"])])
_NO_PREDICTION = re.compile(r"(?i)|missing|noise|outlier|error|failed")
_FLAG_HEADING = re.compile(r"(?!lab$)(is|mask)?(un|not)?lab(ell?ed)?(mask)?|haslabel")
_FLAG_WORD = re.compile(r"(train)?(un)?labell?ed")
_YES = re.compile(r"(tensor)?(true|1)|t|yes|y|(train)?labell?ed")
_EXPORT = "`gcdbench data CONFIG --export split.csv` lists the names to use."

_Columns = Sequence[tuple[str, Sequence[str]]]
"""The heading and the cells of each further column of a file, which may tell what split it was made on."""


@dataclass(frozen=True)
class Predictions:
    """Has either clusters or features, in the order of the split's images."""

    clusters: NDArray[np.int64] | None
    """Shape (N,). An image that is not scored has -1 if the file gives it no cluster."""
    features: NDArray[np.float32] | None
    """Shape (N, D)."""
    unknown: list[str]
    """The names in the file that the split does not have."""

    def digest(self, split: Split) -> str:
        """Hashes what is predicted, however the file was saved or sorted, and its clusters named."""
        content = self.features if self.clusters is None else pd.factorize(self.clusters[split.scored])[0]
        return hashlib.sha256(np.asarray(content).tobytes()).hexdigest()


def read_predictions(
    file: Path,
    split: Split,
    image_list: Path | None = None,
    image_column: str | None = None,
    cluster_column: str | None = None,
) -> Predictions:
    """Reads a table of clusters, or an `.npz` or `.npy` of features. `image_list` names an array's rows."""
    image = Column("--image-column", [image_column] if image_column else None, _IMAGE_HEADINGS)
    if file.suffix.lower() in (".npy", ".npz"):
        if cluster_column:
            raise InputError(
                f"--cluster-column: {file} holds features, and is not a table. Remove the option."
            )
        names, others, features = _read_features(file, image_list, image)
        rows, unknown = _match(file, names, others, split, needed=np.ones_like(split.scored))
        return Predictions(None, features[rows], unknown)
    if file.suffix.lower() not in (*SUFFIXES, ".txt") or image_list:
        raise InputError(
            f"{file}: expected a .csv file of clusters, an .npz file of features, or an .npy file of "
            "features with --images. Only an array takes --images."
        )
    # Only in the output of `gcdbench predict` is a category sure to be a prediction, and not the true class.
    usual = ["category"] if has_columns(file, ASSIGNMENT_COLUMNS) else _CLUSTER_HEADINGS
    cluster = Column("--cluster-column", [cluster_column] if cluster_column else None, usual)
    table = read_table(file, {"image": image, "cluster": cluster})
    names, cells = (table.column(place) for (place,) in table.places.values())
    rows, unknown = _match(file, names, _others_in(table), split, needed=split.scored)
    return Predictions(_clusters(file, _in_order(cells, rows), split), None, unknown)


def _others_in(table: TextTable) -> _Columns:
    others = (place for place in range(len(table.header)) if [place] not in table.places.values())
    return [(table.header[place], table.column(place)) for place in others]


def _in_order(cells: Sequence[str], rows: NDArray[np.int64]) -> list[str]:
    return [plain_number(cells[row]) if row >= 0 else "" for row in rows]


def _are_missing(cells: Sequence[str], split: Split) -> NDArray[np.bool_]:
    """A word such as NA or -1 is no value, unless the dataset has a class of that name."""
    words = {cell for cell in set(cells) if _NO_PREDICTION.fullmatch(cell) or is_word_for_nothing(cell)}
    words -= set(split.class_names)
    return np.array([cell in words for cell in cells])


def _clusters(file: Path, cells: Sequence[str], split: Split) -> NDArray[np.int64]:
    """Cells name one cluster only if they are equal. Clusters keep their numbers, if they all have one."""
    missing, pictures = _are_missing(cells, split), split.visible.images.pictures
    if lacking := [
        f"{pictures[row].name}: {cells[row]!r}" for row in np.flatnonzero(missing & split.scored).tolist()
    ]:
        raise InputError(
            f"{file}: {len(lacking):,} scored images have no cluster. Give each one, or rename a cluster "
            f"that is really called so.\n{first_few(lacking)}"
        )
    given = pd.Series(cells)[~missing]
    numbers = pd.to_numeric(given.str.replace(",", "."), errors="coerce").astype(float)
    if numbers.notna().all() and len(fractions := given[(numbers % 1 != 0) & ~given.isin(split.class_names)]):
        raise InputError(
            f"{file}: a cluster must be a whole number or a name, but one is {fractions.iloc[0]}. Give each "
            "image's cluster, not a probability."
        )
    clusters = np.full(len(cells), -1)
    are_numbers = given.str.fullmatch("0|[1-9][0-9]{0,8}").all()
    clusters[~missing] = given.astype(int) if are_numbers else pd.factorize(given, sort=True)[0]
    return clusters


def _read_features(
    file: Path, image_list: Path | None, image: Column
) -> tuple[list[str], _Columns, NDArray[np.float32]]:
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

    keys = [key for key, each in arrays.items() if each.size == len(features) and key != "features"]
    others: _Columns = [(key, texts(arrays[key])) for key in keys]
    if image_list:
        table = read_table(image_list, {"image": image})
        names, others = table.column(table.places["image"][0]), [*others, *_others_in(table)]
    elif len(fitting := [list(arrays)[place] for place in image.find(list(arrays))]) == 1:
        names = texts(arrays[fitting[0]])
    else:
        raise InputError(
            f"{file} does not say which image each row belongs to. Save the names as 'images' in an .npz "
            f"file, name their array with --image-column, or give them as --images FILE.csv. {_EXPORT}"
        )
    if len(names) != len(features):
        raise InputError(f"{file} has {len(features):,} rows, but there are {len(names):,} image names.")
    return names, others, features.astype(np.float32)


def _match(
    file: Path, names: Sequence[str], others: _Columns, split: Split, *, needed: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], list[str]]:
    """Returns the file's row for each image of the split, or -1, and the names that the split lacks."""
    own = [picture.name for picture in split.visible.images.pictures]
    for source, listed in ((file, names), ("The dataset", own)):
        if repeated := [name for name, count in Counter(listed).items() if count > 1]:
            raise InputError(f"{source} lists these images twice. List each once.\n{first_few(repeated)}")
    row_of, unknown = {name: row for row, name in enumerate(names)}, sorted(set(names) - set(own))
    rows = np.array([row_of.get(name, -1) for name in own])
    if missing := sorted(own[row] for row in np.flatnonzero(needed & (rows < 0))):
        extra = f"\nIt has {len(unknown):,} names that the split does not:\n{first_few(unknown)}"
        raise InputError(
            f"{file} lacks {len(missing):,} of the split's {'' if needed.all() else 'scored '}images:\n"
            f"{first_few(missing)}{extra if unknown else ''}\n{_EXPORT}"
        )
    for heading, cells in others:
        if cause := _disagreement(heading, _in_order(cells, rows), rows >= 0, split):
            raise InputError(
                f"{file} was made on another split: {heading!r} {cause}. Give the config that it was made "
                "with. If that column means something else, rename or remove it."
            )
    return rows, unknown


def _disagreement(heading: str, cells: Sequence[str], listed: NDArray[np.bool_], split: Split) -> str:
    """Says how a column differs from the split, if it holds labels or marks the labelled images.

    A column of labels without gaps holds the true classes. The file may name or number them in its own way.
    """
    assert split.truth is not None
    if (flags := _as_flags(heading, cells)) is not None:
        return _other_labelled(flags & listed, listed, split)
    if not _LABELS.find([heading]):
        return ""
    given = ~_are_missing(cells, split)
    if given.any() and (given != listed).any() and (cause := _other_labelled(given, listed, split)):
        return cause
    pairs = {(cells[row], split.truth[row]) for row in np.flatnonzero(given).tolist()}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({true for _, true in pairs})
    return "" if is_one_to_one else "divides the images into other classes"


def _as_flags(heading: str, cells: Sequence[str]) -> NDArray[np.bool_] | None:
    """Reads which images had a label from a column that says so by its heading or its words. Else None."""
    words = {cell: letters_of(cell) if cell != "-1" else "no" for cell in set(cells)}
    used, named = set(words.values()) - {""}, _FLAG_HEADING.fullmatch(letters_of(heading))
    are_states = all(map(_FLAG_WORD.fullmatch, used)) and not _LABELS.find([heading])
    if not (used and (named or are_states or (letters_of(heading) == "split" and used <= {"true", "false"}))):
        return None
    is_negated = bool(named and named[2] and not are_states)
    return np.array([bool(_YES.fullmatch(words[cell])) != is_negated for cell in cells])


def _other_labelled(given: NDArray[np.bool_], listed: NDArray[np.bool_], split: Split) -> str:
    labelled = split.visible.labels >= 0
    if seen := (given & ~labelled).sum():
        return f"has labels for {seen:,} images that are unlabelled here"
    if unseen := (listed & labelled & ~given).sum():
        return f"has no label for {unseen:,} images that are labelled here"
    return ""

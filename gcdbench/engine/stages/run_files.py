"""The files beside a run's record: its clusters, its accuracy by class, and which images had a label."""

import csv
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from gcdbench.core.files import csv_text, write_table, write_text
from gcdbench.core.keys import key_of
from gcdbench.data.split import Split
from gcdbench.engine.stages.scoring import Confusion, Labels
from gcdbench.store.integrity import digests
from gcdbench.store.records import ASSIGNMENTS, CLASSES, CONFUSION, RunRecord

LABELLED = "labelled.txt"
"""Lists the labelled images by content, so that a run which starts from this one can avoid scoring them."""

_name_hashes: WeakKeyDictionary[Split, str] = WeakKeyDictionary()


def write_files(folder: Path, assignments: Labels, split: Split) -> dict[str, str]:
    """Writes the files into a run's folder, and returns their digests for its record."""
    rows = zip(image_names(split), split.visible.labels.tolist(), assignments.tolist(), strict=True)
    write_table(folder / ASSIGNMENTS, ["image", "label", "cluster"], rows)
    if split.truth is None:
        return digests([folder / ASSIGNMENTS])

    confusion, classes, matrix = Confusion.of(assignments, split), [], []
    for number, counts in zip(confusion.classes, confusion.counts.tolist(), strict=True):
        name, cluster = split.class_names[number], confusion.matching.get(number)
        correct = 0 if cluster is None else counts[confusion.clusters.index(cluster)]
        subset = "known" if number < split.visible.num_known else "novel"
        classes.append([name, subset, sum(counts), correct, round(100 * correct / sum(counts), 2), cluster])
        matrix.append([name, *counts])
    write_table(folder / CLASSES, ["class", "subset", "images", "correct", "accuracy", "cluster"], classes)
    write_table(folder / CONFUSION, ["class", *map(str, confusion.clusters)], matrix)
    return digests(folder / name for name in (ASSIGNMENTS, CLASSES, CONFUSION))


def write_labelled(folder: Path, split: Split) -> dict[str, str]:
    """Writes `LABELLED` into a run's folder, and returns its digest for the record."""
    write_text(folder / LABELLED, "".join(f"{each}\n" for each in sorted(labelled_digests(split))))
    return digests([folder / LABELLED])


def labelled_digests(split: Split) -> set[str]:
    images = split.visible.images.only(np.flatnonzero(split.visible.labels >= 0))
    return set(map(short_digest, images.digests))


def short_digest(digest: str) -> str:
    """64 bits keep the file small, and still tell the images of any two datasets apart."""
    return digest[:16]


def image_names(split: Split) -> list[str]:
    return [picture.name for picture in split.visible.images.pictures]


def names_hash(split: Split) -> str:
    """Hashes the names that the files hold. No key covers them, so that renaming repeats no training."""
    if split not in _name_hashes:
        _name_hashes[split] = key_of([image_names(split), list(split.class_names), list(split.known_names)])
    return _name_hashes[split]


def has_old_names(record: RunRecord, split: Split) -> bool:
    """Tells whether images or classes were renamed after a run's files were written, if it has them."""
    return ASSIGNMENTS in record.files and record.names != names_hash(split)


def read_assignments(folder: Path) -> tuple[list[str], Labels]:
    """Returns the name and the cluster of every image, in the order of the run's split."""
    with (folder / ASSIGNMENTS).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [csv_text(row["image"]) for row in rows], np.array([int(row["cluster"]) for row in rows])

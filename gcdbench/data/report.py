"""What `gcdbench data` reports about a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gcdbench.store.migrate import RETIRED_WARNINGS

DATA_WARNINGS = ("non-reference", "left-out", *RETIRED_WARNINGS)
"""The names of the warnings about a run's data. A grid shows these once, and not for every run."""


@dataclass(frozen=True)
class DataReport:
    """A description of a dataset's split, as `prepare_data` returns it.

    Attributes:
        folder: Where the dataset was found. None for a dataset without files.
        labelled: The number of labelled images.
        unlabelled: The number of unlabelled images.
        unlabelled_known: How many unlabelled images belong to a known class. None if their true classes are
            not known.
        known_classes: The names of the known classes.
        classes: The number of known and novel classes together. None if the true classes are not known.
        held_out: The number of test images. None if the copy has no usable test split; for a benchmark,
            `notes` then says why.
        is_reference: Whether this is the split of the GCD papers, as far as that can be checked.
        notes: Warnings and other remarks about the copy.
        summary: Sentences that say how a folder or table was understood, and which images are identical.
    """

    folder: Path | None
    labelled: int
    unlabelled: int
    unlabelled_known: int | None
    known_classes: Sequence[str]
    classes: int | None
    held_out: int | None
    is_reference: bool
    notes: Sequence[str]
    summary: Sequence[str] = ()

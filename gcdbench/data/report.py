"""What `gcdbench data` says of a copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DataReport:
    folder: Path | None
    """Where the dataset was found."""
    labelled: int
    unlabelled: int
    unlabelled_known: int | None
    """None, like `classes`, where the unlabelled images have no true class."""
    known_classes: Sequence[str]
    classes: int | None
    held_out: int | None
    """None if the copy has no usable held-out split. For a benchmark, `notes` says why."""
    is_reference: bool
    """Whether this is the split of the field's reference loader, as far as can be checked."""
    notes: Sequence[str]

"""Categories by name, for `discover` and `predict`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gcdbench.core.files import write_table
from gcdbench.store.records import RunRecord

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Findings:
    assignments: "pd.DataFrame"
    """One row an image, by path: `path`, `category`, `novel` and `confidence`."""
    left_out: Mapping[str, str]
    """Why each of the other images cannot be read."""
    record: RunRecord
    """Of the run that the categories come from."""


def write_assignments(assignments: "pd.DataFrame", path: Path) -> None:
    rows = assignments.assign(novel=assignments["novel"].map({True: "true", False: "false"}))
    write_table(path, list(rows.columns), rows.itertuples(index=False))


def category_names(by_size: Sequence[int], known: Mapping[int, str]) -> dict[int, str]:
    """Clusters that stand for no known class are numbered from the largest, under names that none has."""
    taken = {name.casefold() for name in known.values()}
    free = (name for number in itertools.count(1) if (name := f"novel-{number}") not in taken)
    return {cluster: known[cluster] if cluster in known else next(free) for cluster in by_size}

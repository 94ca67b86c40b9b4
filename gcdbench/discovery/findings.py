"""The result of `discover` and `predict`, and the names of its categories."""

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
    """The categories that `discover` or `predict` gave to some images.

    Attributes:
        assignments: One row for each image, sorted by path, with the columns `path`, `category`, `novel`
            and `confidence`.
        left_out: The images that could not be read, each with the reason.
        record: The record of the run that found the categories.
    """

    assignments: "pd.DataFrame"
    left_out: Mapping[str, str]
    record: RunRecord


def write_assignments(assignments: "pd.DataFrame", path: Path) -> None:
    rows = assignments.assign(novel=assignments["novel"].map({True: "true", False: "false"}))
    write_table(path, list(rows.columns), rows.itertuples(index=False))


def category_names(by_size: Sequence[int], known: Mapping[int, str]) -> dict[int, str]:
    """Names the clusters. Novel ones are numbered from the largest, skipping the names of known classes."""
    taken = {name.casefold() for name in known.values()}
    free = (name for number in itertools.count(1) if (name := f"novel-{number}") not in taken)
    return {cluster: known[cluster] if cluster in known else next(free) for cluster in by_size}

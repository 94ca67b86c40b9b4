"""Reads the runs of some output folders."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import key_of
from gcdbench.core.settings import flatten
from gcdbench.results.grouping import group_rows
from gcdbench.results.plans import plans_of
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS, OutputFolder, PlanRecord, RunRecord, TableLayout


@dataclass
class Runs:
    """The finished runs by their hash, read without their histories. A run in two folders counts once."""

    records: dict[str, RunRecord] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    """The folder of each run's record."""
    plans: list[PlanRecord] = field(default_factory=list)
    """The latest comes last."""
    expected: set[str] = field(default_factory=set)
    """The runs whose rows are shown even if none is finished: those that failed, and each latest plan's."""
    damaged: list[Path] = field(default_factory=list)
    layout: TableLayout = field(default_factory=TableLayout)
    """That of the config which was run last in a folder. Of several folders, the first with one counts."""

    @classmethod
    def read(cls, roots: Iterable[Path]) -> Self:
        runs = cls()
        for folder in map(OutputFolder, roots):
            plans, failed = plans_of(folder), {path.stem for path in folder.failures()}
            runs.plans += plans
            if plans and plans[-1].layout and runs.layout == TableLayout():
                runs.layout = plans[-1].layout
            runs.expected |= {
                run.hash for plan in plans for run in plan.runs if plan is plans[-1] or run.hash in failed
            }
            for path in folder.records():
                runs._add(path)
        runs.plans.sort(key=lambda plan: plan.order)
        return runs

    @cached_property
    def rows(self) -> list[Row]:
        """One row for each configuration, in the order of their keys."""
        return group_rows(self.records, self.plans, self.expected)

    def table(self) -> pd.DataFrame:
        """One line for each run of a row."""
        rows = {record.hash: row for row in self.rows for record in row.records}
        return pd.DataFrame(
            {"hash": key, "run": str(self.folders[key])}
            | {
                path.removesuffix(".name"): value
                for path, value in (own | rows[key].settings | {"held_out": own.get("held_out")}).items()
                if not path.startswith("fingerprint.")
            }
            | {subset: getattr(record.scores, subset, None) for subset in SUBSETS}
            | record.metrics
            | record.diagnostics
            | {
                "class_count": record.class_count.value,
                "trained_parameters": record.trained_parameters,
                "seconds": training_seconds(record),
                "warnings": " ".join(
                    sorted({*record.warnings, *rows[key].replaced, *["imported"] * bool(record.imported)})
                ),
            }
            for key, record in self.records.items()
            if key in rows and (own := flatten(record.identity))
        )

    def _add(self, path: Path) -> None:
        try:
            record = RunRecord.read(path, history=False)
        except DamagedError:
            self.damaged.append(path)
            return
        except FileNotFoundError:
            return  # another command has just set it aside
        # Two machines may round one run differently. Neither the folders' order nor the score may choose.
        other = self.records.get(record.hash)
        if other is None or key_of(record.timings) < key_of(other.timings):
            self.records[record.hash], self.folders[record.hash] = record, path.parent


def training_seconds(record: RunRecord) -> float | None:
    """The time of a run's training, with that of the parent run that it started from."""
    own = record.timings.get("training")
    return None if own is None else own + record.timings.get("parent", 0)

"""Reads the runs of some output folders, and groups them into rows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import canonical, key_of
from gcdbench.core.settings import flatten
from gcdbench.results.labels import files_of, readable_settings
from gcdbench.results.plans import plans_of
from gcdbench.results.replaced import UNPLANNED, Origin, find_replaced
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS, AskedRow, OutputFolder, PlanRecord, RunRecord, row_settings


@dataclass
class Runs:
    """The finished runs by their hash, read without their histories. A run in two folders counts once."""

    records: dict[str, RunRecord] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    """The folder of each run's record."""
    plans: list[PlanRecord] = field(default_factory=list)
    """The latest comes last."""
    expected: set[str] = field(default_factory=set)
    """The rows to show even without a finished run: those that failed, and those of each latest plan."""
    damaged: list[Path] = field(default_factory=list)

    @classmethod
    def read(cls, roots: Iterable[Path]) -> Self:
        runs = cls()
        for folder in map(OutputFolder, roots):
            plans, failed = plans_of(folder), {path.stem for path in folder.failures()}
            runs.plans += plans
            runs.expected |= {
                run.row for plan in plans for run in plan.runs if plan is plans[-1] or run.hash in failed
            }
            for path in folder.records():
                runs._add(path)
        runs.plans.sort(key=lambda plan: plan.order)
        return runs

    @cached_property
    def rows(self) -> list[Row]:
        """One row for each configuration, in the order of their keys."""
        records = self._records_by_row()
        sources: dict[str, RunRecord | AskedRow] = {key: own[0] for key, own in records.items()}
        latest_plan, missing = dict[str, int](), defaultdict(set)
        for place, plan in enumerate(self.plans):
            keys = {
                name: key_of(row_settings(row.identity, row.fingerprints)) for name, row in plan.rows.items()
            }
            sources |= {keys[name]: row for name, row in plan.rows.items()}  # with the files' present paths
            for run in plan.runs:
                if record := self.records.get(run.hash):
                    keys[run.row] = key_of(row_settings(record.identity, record.fingerprints))
            for run in plan.runs:
                latest_plan[key := keys.get(run.row, run.row)] = place
                if run.hash not in self.records:
                    missing[key].add(run.hash)

        flat = {
            key: (row_settings(source.identity, source.fingerprints), flatten(source.spec))
            for key, source in sorted(sources.items())
        }
        replaced = find_replaced(
            {
                key: Origin(both[0], files_of(*both), latest_plan.get(key, UNPLANNED))
                for key, both in flat.items()
            }
        )
        shown = [key for key in flat if key in records or (key in self.expected and key not in replaced)]
        bases = {
            record.identity["method"]["name"]: record.extends[0]
            for record in self.records.values()
            if record.extends
            and (
                "code" in record.identity["method"]
                or f"method {record.identity['method']['name']}" in record.code
            )
        }
        return [
            Row(
                key,
                settings | ({"extends": base} if (base := bases.get(settings["method.name"])) else {}),
                records.get(key, ()),
                len(missing[key]),
                replaced.get(key, ()),
                self.plans[latest_plan[key]].baseline if key in latest_plan else (),
            )
            for key, settings in zip(shown, readable_settings([flat[key] for key in shown]), strict=True)
        ]

    def table(self) -> pd.DataFrame:
        """One line for each run."""
        rows = {record.hash: row for row in self.rows for record in row.records}
        return pd.DataFrame(
            {"hash": key, "run": str(self.folders[key])}
            | {
                path.removesuffix(".name"): value
                for path, value in (flatten(record.identity) | rows[key].settings).items()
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
        )

    def _records_by_row(self) -> dict[str, list[RunRecord]]:
        groups: defaultdict[str, list[RunRecord]] = defaultdict(list)
        for record in sorted(
            self.records.values(), key=lambda record: (record.identity["seed"], record.hash)
        ):
            groups[canonical([record.identity | {"seed": 0}, record.fingerprints])].append(record)
        return {key_of(row_settings(own[0].identity, own[0].fingerprints)): own for own in groups.values()}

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

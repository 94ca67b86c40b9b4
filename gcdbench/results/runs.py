"""The finished runs of some output folders."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd

from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import key_of
from gcdbench.core.settings import flatten
from gcdbench.results.plans import plans_of
from gcdbench.store.records import SUBSETS, OutputFolder, RunRecord


@dataclass
class Runs:
    """By hash. A run that several folders hold counts once. The records have no history."""

    records: dict[str, RunRecord] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)
    """Those of a plugin whose code had changed when their folder last ran it."""
    lacking: Counter[str] = field(default_factory=Counter)
    """By a row's key, the seeds that were asked for and are not done."""
    damaged: list[Path] = field(default_factory=list)

    @classmethod
    def read(cls, roots: Iterable[Path]) -> Self:
        runs, rows = cls(), dict[str, str]()
        for folder in map(OutputFolder, roots):
            latest: dict[str, str] = {}
            for plan in plans_of(folder):
                rows |= {run.hash: run.row for run in plan.runs}
                latest |= plan.plugins
            for path in folder.records():
                runs._add(path, latest)
        runs.lacking.update(row for key, row in rows.items() if key not in runs.records)
        return runs

    def warnings(self, record: RunRecord) -> set[str]:
        return {*record.warnings, *(["old-code"] if record.hash in self.outdated else [])}

    def table(self) -> pd.DataFrame:
        """One row a run."""
        return pd.DataFrame(
            {"hash": key, "run": str(self.folders[key])}
            | {path.removesuffix(".name"): value for path, value in flatten(record.identity).items()}
            | {subset: getattr(record.scores, subset, None) for subset in SUBSETS}
            | record.metrics
            | record.diagnostics
            | {
                "class_count": record.class_count.value,
                "trained_parameters": record.trained_parameters,
                "seconds": record.timings.get("training"),
                "warnings": " ".join(sorted(self.warnings(record))),
            }
            for key, record in self.records.items()
        )

    def _add(self, path: Path, latest: Mapping[str, str]) -> None:
        try:
            record = RunRecord.read(path, history=False)
        except DamagedError:
            self.damaged.append(path)
            return
        except FileNotFoundError:
            return  # another command has just set it aside
        # Two machines may round a run differently. Neither the folders' order nor the score picks the one.
        if record.hash not in self.records or key_of(record.timings) < key_of(
            self.records[record.hash].timings
        ):
            self.records[record.hash], self.folders[record.hash] = record, path.parent
        for kind, own in record.identity.items():
            if isinstance(own, dict) and latest.get(f"{kind} {own.get('name')}") not in (
                None,
                own.get("code"),
            ):
                self.outdated.add(record.hash)

"""Keeps an output folder's account of a grid: what was asked, what failed, and the leaderboard."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import key_of
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event
from gcdbench.store.integrity import lock_of
from gcdbench.store.records import AskedRun, FailureRecord, OutputFolder, PlanRecord, RunRecord

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Outcome:
    records: Sequence[RunRecord]
    """Of the config's runs that are done, by this call or an earlier one."""
    failures: Mapping[str, str]
    """The cause, by the label of each run or shared stage that failed."""
    leaderboard: "pd.DataFrame | None"
    """Over every record in the output folder, as in its `leaderboard.csv`. None if there is no record."""


class RunTracker:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.folder = plan, OutputFolder(plan.out)
        self._open = {task.key: task for task in plan.tasks}
        self._failures: dict[str, str] = {}
        # A newer format would stop the leaderboard, so it is refused before the work.
        for path in self.folder.records():
            with suppress(DamagedError, FileNotFoundError):
                RunRecord.read(path, history=False)
        asked = [
            AskedRun(hash=run.hash, label=run.label, row=run.row, training=run.training) for run in plan.runs
        ]
        PlanRecord(runs=asked, plugins=dict(plan.plugins)).write(
            self.folder.plan(key_of(sorted(run.hash for run in asked)))
        )
        for run in plan.runs:
            self.folder.failure(run.hash).unlink(missing_ok=True)

    def enter(self, event: Event) -> None:
        if event.state not in ("done", "failed"):
            return
        task = self._open.pop(event.task)
        if event.state == "failed":
            log = self.folder.log(event.log)
            self._failures[task.label] = event.note + (f" See {log}" if log.exists() else "")
            for run in self.plan.runs:
                if run.hash in task.stages and not self.folder.record(run.hash).exists():
                    with suppress(OSError):  # the disk may be what failed
                        FailureRecord(cause=event.note, log=event.log).write(self.folder.failure(run.hash))

    def close(self) -> Outcome:
        from gcdbench.results.leaderboard import Leaderboard, write_csv
        from gcdbench.results.runs import Runs

        for key in list(self._open):
            self.enter(Event(task=key, state="failed", note="Ray stopped before it finished.", log="ray"))
        records = []
        for run in self.plan.runs:
            with suppress(DamagedError, FileNotFoundError):
                records.append(RunRecord.read(self.folder.record(run.hash)))
        # Under a lock, or a command that shares the folder could put an older table over this one.
        with lock_of(self.folder.leaderboard):
            runs = Runs.read([self.plan.out])
            if (table := Leaderboard(runs).table if runs.records else None) is None:
                self.folder.leaderboard.unlink(missing_ok=True)
            else:
                write_csv(table, self.folder.leaderboard)
        return Outcome(records, self._failures, table)

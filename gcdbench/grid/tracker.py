"""Records in the output folder which runs a grid asked for and which failed, and writes the leaderboard."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gcdbench.core.errors import DamagedError
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event
from gcdbench.results.plans import write_plan
from gcdbench.store.records import AskedRun, FailureRecord, OutputFolder, RunRecord

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Outcome:
    """What `run` and `run_grid` return.

    Attributes:
        records: The records of the config's finished runs, whether this call or an earlier one made them.
        failures: The cause of each failure, by the label of the run or the shared stage.
        leaderboard: The table over every record in the output folder, as in its `leaderboard.csv`. It is
            None if the folder has no record.
        tune_results: For each search that this call ran, by its row's label, the `ray.tune.Result` of every
            trial.
    """

    records: Sequence[RunRecord]
    failures: Mapping[str, str]
    leaderboard: "pd.DataFrame | None"
    tune_results: Mapping[str, Sequence[Any]] = field(default_factory=dict)


class RunTracker:
    """Follows the events of one plan. Making it stores the plan, and clears the runs' earlier failures."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.folder = plan, OutputFolder(plan.out)
        self.failures: dict[str, str] = {}
        self._hashes = {run.hash for run in plan.runs}
        self._unfinished = {task.key: dict(task.stages) for task in plan.tasks}
        # A newer format would stop the leaderboard, so it is refused before the work.
        for path in self.folder.records():
            with suppress(DamagedError, FileNotFoundError):
                RunRecord.read(path, history=False)
        asked = [
            AskedRun(
                hash=run.hash,
                label=run.label,
                row=run.row,
                training=run.training,
                stages=list(run.stages),
                kept=run.kept,
            )
            for run in plan.runs
        ]
        write_plan(self.folder, asked, plan.rows, plan.baseline, plan.layout)
        for failure in (self.folder.failure(run.hash) for run in plan.runs):
            with suppress(DamagedError, FileNotFoundError):
                # Only the logs of this plan's own stages go, and not Ray's.
                if (log := FailureRecord.read(failure).log) in self._hashes or log in self._unfinished:
                    self.folder.log(log).unlink()
            failure.unlink(missing_ok=True)

    def enter(self, event: Event) -> None:
        """Stores the failure that an event reports, for each run that it concerns."""
        stages = self._unfinished[event.task]
        if event.state == "done":
            stages.clear()
        if event.state != "failed":
            return
        log = self.folder.log(event.log)
        self.failures[stages[event.stage].label] = event.note + (f" See {log}" if log.exists() else "")
        for key in event.failed_stages:
            del stages[key]
            if key in self._hashes and not self.folder.record(key).exists():
                with suppress(OSError):  # the disk may be what failed
                    FailureRecord(cause=event.note, log=event.log).write(self.folder.failure(key))
        if not event.continues:
            stages.clear()

    def fail_unfinished(self, cause: str, log: str) -> None:
        """Marks every task that has not ended as failed."""
        for task, stages in self._unfinished.items():
            if keys := list(stages):
                self.enter(
                    Event(task=task, state="failed", stage=keys[0], failed_stages=keys, note=cause, log=log)
                )

    def records(self) -> list[RunRecord]:
        """Returns the records of the plan's finished runs."""
        records = []
        for run in self.plan.runs:
            with suppress(DamagedError, FileNotFoundError):
                records.append(RunRecord.read(self.folder.record(run.hash)))
        return records

    def write_leaderboard(self) -> "pd.DataFrame | None":
        """Writes and returns the table over every record in the folder, if there is one."""
        from gcdbench.results.leaderboard import update_csv

        return update_csv(self.folder)

"""Tasks as Ray Tune trials. Ray schedules; the records are the truth."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ray import tune

from gcdbench.tasks import Event, Schedule, Task

_SECONDS_BETWEEN_REPORTS = 1.0


def tune_tasks(
    tasks: Sequence[Task], gpus_per_trial: int, home: str, storage: Path, emit: Callable[[Event], None]
) -> None:
    tune.Tuner(
        tune.with_resources(_trial, {"cpu": tasks[0].cpus, "gpu": gpus_per_trial}),
        param_space={"home": home},
        tune_config=tune.TuneConfig(
            search_alg=_ReadyTasks(Schedule(tasks), emit),
            num_samples=len(tasks),
            reuse_actors=True,  # a new process would import torch again
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(name="grid", storage_path=str(storage), verbose=0),
    ).fit()


def _trial(config: dict[str, Any]) -> None:
    os.environ["HOME"] = config["home"]
    from gcdbench.engine.execution import execute

    last_report = -_SECONDS_BETWEEN_REPORTS

    def report(event: Event) -> None:
        nonlocal last_report
        if event.state != "running" or time.monotonic() - last_report >= _SECONDS_BETWEEN_REPORTS:
            tune.report({"event": event.model_dump_json()})
            last_report = time.monotonic()

    report(execute(Task.model_validate_json(config["task"]), report))


class _ReadyTasks(tune.search.Searcher):
    """Suggests a task once the shared stages that it needs are made, so no trial holds a core to wait."""

    def __init__(self, schedule: Schedule, emit: Callable[[Event], None]) -> None:
        super().__init__()
        self._schedule, self._emit = schedule, emit
        self._running: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if not self._schedule.waiting:
            return self.FINISHED
        if (task := self._schedule.take()) is None:
            return None
        self._running[trial_id] = task.key
        return {"task": task.model_dump_json()}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        event = Event.model_validate_json(result["event"])
        if event.state == "running":
            self._emit(event)
        else:
            self._finish(trial_id, event)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if task := self._running.get(trial_id):
            cause = "Its process died. If memory ran out, raise --cpus-per-trial to run fewer trials at once."
            self._finish(trial_id, Event(task=task, state="failed", error=cause))

    def _finish(self, trial_id: str, event: Event) -> None:
        if self._running.pop(trial_id, None):
            for each in self._schedule.finish(event):
                self._emit(each)

    def save(self, checkpoint_path: str) -> None:
        """Nothing to keep: the next call plans from the records."""

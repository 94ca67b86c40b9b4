"""Tasks as Ray Tune trials. Ray schedules; the records are the truth."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import tune

from gcdbench.core.files import write_text
from gcdbench.core.settings import flatten
from gcdbench.core.startup import collect_garbage_rarely
from gcdbench.grid.ray.shipping import Shipment
from gcdbench.grid.tasks import Event, Schedule, Task
from gcdbench.store.records import OutputFolder

_SECONDS_BETWEEN_REPORTS = 1.0


def tune_tasks(
    tasks: Sequence[Task],
    environment: Mapping[str, str],
    plugins: Shipment,
    storage: str,
    callbacks: Sequence[tune.Callback],
    emit: Callable[[Event], None],
) -> None:
    size, by_key = tasks[0].size, {task.key: task for task in tasks}
    # More than a node offers just now would never be scheduled.
    memory = min(size.memory, max(node["Resources"].get("memory", 0) for node in ray.nodes()))
    trial = tune.with_parameters(
        _trial, tasks=by_key, environment=environment, plugins=plugins, tracked=bool(callbacks)
    )
    tune.Tuner(
        tune.with_resources(trial, {"cpu": size.cpus, "gpu": size.gpus, "memory": int(memory)}),
        tune_config=tune.TuneConfig(
            search_alg=_ReadyTasks(Schedule(tasks), emit),
            num_samples=-1,
            reuse_actors=True,  # a new process would import torch again
            trial_name_creator=lambda trial: trial.config["label"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="gcdbench", storage_path=storage, verbose=0, callbacks=[_LossLog(by_key), *callbacks]
        ),
    ).fit()


def _trial(
    config: dict[str, Any],
    tasks: Mapping[str, Task],
    environment: Mapping[str, str],
    plugins: Shipment,
    tracked: bool,
) -> None:
    os.environ.update(environment)
    collect_garbage_rarely()
    from gcdbench.grid.worker import execute

    plugins.unpack()
    last_report, step = -_SECONDS_BETWEEN_REPORTS, 0

    def report(event: Event) -> None:
        nonlocal last_report, step
        telling = event.state != "running" or event.note or (tracked and event.metrics)
        if telling or time.monotonic() - last_report >= _SECONDS_BETWEEN_REPORTS:
            step = int(event.metrics.get("epoch", step - 1)) + 1  # trackers plot against timesteps_total
            tune.report(
                {
                    **event.metrics,
                    "timesteps_total": step,
                    "event": event.model_dump_json(exclude={"metrics"}),
                }
            )
            last_report = time.monotonic()

    report(execute(tasks[config["task"]].model_copy(update={"waits": config["waits"]}), report))


class _ReadyTasks(tune.search.Searcher):
    """Suggests a task once the shared stages that it needs are made, so no trial holds a core to wait."""

    def __init__(self, schedule: Schedule, emit: Callable[[Event], None]) -> None:
        super().__init__()
        self._schedule, self._emit = schedule, emit
        self._running: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if (task := self._schedule.take()) is None:
            return None if self._running else self.FINISHED  # one that is running may be lost, and come back
        self._running[trial_id] = task.key
        settings = flatten(task.specs[0]) if task.kind == "training" else {}
        return {"task": task.key, "waits": task.waits, "kind": task.kind, "label": task.label, **settings}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        event = Event.model_validate_json(result["event"])
        if event.state == "running":
            self._emit(event)
        else:
            self._finish(trial_id, event)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if task := self._running.get(trial_id):
            self._finish(
                trial_id,
                Event(task=task, state="lost", note="its process died, so it is tried again", log=task),
            )

    def _finish(self, trial_id: str, event: Event) -> None:
        if self._running.pop(trial_id, None):
            for each in self._schedule.finish(event):
                self._emit(each)

    def save(self, checkpoint_path: str) -> None:
        """Nothing to keep: the next call plans from the records."""


class _LossLog(tune.Callback):
    """A dead process leaves no traceback, so its log gets what Ray knows."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._logs = {key: OutputFolder(task.out).log(key) for key, task in tasks.items()}

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with suppress(OSError):
            write_text(self._logs[trial.config["task"]], str(trial.get_error() or "The process died."))

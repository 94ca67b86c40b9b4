"""Runs tasks as Ray Tune trials. Ray only places them: the stored records say what is done."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from gcdbench.core.errors import TrainingError
from gcdbench.core.settings import flatten
from gcdbench.engine.resources import TrialSize
from gcdbench.grid import logs
from gcdbench.grid.ray.process import TrialProcess
from gcdbench.grid.tasks import Emit, Event, Schedule, Task
from gcdbench.store.records import OutputFolder

if TYPE_CHECKING:
    from gcdbench.engine.stages.chain import Splits

_SECONDS_BETWEEN_REPORTS = 1.0


def tune_tasks(
    tasks: Sequence[Task],
    process: TrialProcess,
    storage: str,
    callbacks: Sequence[tune.Callback],
    emit: Emit,
) -> None:
    """Runs one trial for each attempt at a task, until the schedule is empty."""
    size, by_key = tasks[0].size, {task.key: task for task in tasks}
    trial = tune.with_parameters(_trial, tasks=by_key, process=process, tracked=bool(callbacks))
    searcher = _ReadyTasks(Schedule(tasks), emit)
    tune.Tuner(
        with_size(trial, size),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            reuse_actors=True,  # a new process would import torch again
            trial_name_creator=lambda trial: trial.config["label"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="gcdbench",
            storage_path=storage,
            verbose=0,
            callbacks=[_DeathLog(searcher.deaths), *callbacks],
        ),
    ).fit()


def with_size(trial: Any, size: TrialSize) -> Any:
    """Reserves a trial's CPUs, GPU and memory."""
    # Ray would never place a trial that asks for more memory than any node has free.
    memory = min(size.memory, max(node["Resources"].get("memory", 0) for node in ray.nodes()))
    return tune.with_resources(trial, {"cpu": size.cpus, "gpu": size.gpus, "memory": int(memory)})


def _trial(config: dict[str, Any], tasks: Mapping[str, Task], process: TrialProcess, tracked: bool) -> None:
    process.prepare()
    from gcdbench.grid.worker import execute

    last_report, step, stage = -_SECONDS_BETWEEN_REPORTS, 0, ""

    def report(event: Event) -> None:
        nonlocal last_report, step, stage
        # The driver must know which stage has begun, in case this process dies in it.
        urgent = event.state != "running" or event.stage != stage or event.note or (tracked and event.metrics)
        stage = event.stage
        if urgent or time.monotonic() - last_report >= _SECONDS_BETWEEN_REPORTS:
            step = int(event.metrics.get("epoch", step - 1)) + 1  # trackers plot against timesteps_total
            tune.report(
                {
                    **event.metrics,
                    "timesteps_total": step,
                    "event": event.model_dump_json(exclude={"metrics", "traceback"}),
                }
            )
            last_report = time.monotonic()

    task = tasks[config["task"]]
    left = {key: task.stages[key] for key in config["stages"].split()}
    task = task.model_copy(update={"stages": left, "waits": config["waits"]})
    report(last := execute(task, report, splits_of_this_process(), log_prints=True))
    if last.state == "failed":
        # An error makes trackers mark the trial as failed, and Ray discard this process, whose CUDA context
        # or global state the failure may have spoilt.
        raise TrainingError(last.note)


@cache
def splits_of_this_process() -> "Splits":
    from gcdbench.engine.stages.chain import Splits

    return Splits(latest_only=True)


class _ReadyTasks(tune.search.Searcher):
    """Suggests a task only once the stages that it needs are done, so that no trial holds a core to wait."""

    def __init__(self, schedule: Schedule, emit: Emit) -> None:
        super().__init__()
        self._schedule, self._emit = schedule, emit
        self._running: dict[str, tuple[Task, str]] = {}
        """The task of each trial, and the stage that it last began."""
        self.deaths: dict[str, Path] = {}
        """The log of each trial whose process died."""

    def suggest(self, trial_id: str) -> Any:
        if (task := self._schedule.take()) is None:
            return None if self._running else self.FINISHED  # a running task may still need another attempt
        self._running[trial_id] = task, next(iter(task.stages))
        attempt = {"task": task.key, "stages": " ".join(task.stages), "waits": task.waits}
        settings = {} if task.shared else flatten(task.specs[0])
        return {**attempt, "kind": task.kind, "label": task.label, **settings}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        event = Event.model_validate_json(result["event"])
        if event.state == "running":
            self._running[trial_id] = self._running[trial_id][0], event.stage
            self._emit(event)
        else:
            self._finish(trial_id, event)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if trial_id in self._running:
            task, stage = self._running[trial_id]
            self.deaths[trial_id] = OutputFolder(task.out).log(task.stages[stage].log)
            logs.append(self.deaths[trial_id], "The process died.\n")
            note = "its process died, so it is tried again"
            self._finish(trial_id, Event(task=task.key, state="lost", stage=stage, note=note))

    def _finish(self, trial_id: str, event: Event) -> None:
        if self._running.pop(trial_id, None):
            for each in self._schedule.finish(event):
                self._emit(each)

    def save(self, checkpoint_path: str) -> None:
        """Saves nothing, since the next call plans again from the records."""


class _DeathLog(tune.Callback):
    """Adds what Ray knows about a dead process to its log, since it left no traceback."""

    def __init__(self, deaths: Mapping[str, Path]) -> None:
        self._deaths = deaths

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if log := self._deaths.get(trial.trial_id):
            logs.append(log, f"{trial.get_error() or ''}\n")

"""Runs tasks as Ray Tune trials. Ray only places them: the stored records say what is done."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from gcdbench.core.errors import TrainingError
from gcdbench.engine.resources import TrialSize
from gcdbench.grid import logs
from gcdbench.grid.ray.process import TrialProcess
from gcdbench.grid.ray.trackers import EachRun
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
    """Runs one trial for each attempt at a task or a group, until the schedule is empty."""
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
            callbacks=[_DeathLog(searcher.deaths), *([EachRun(callbacks, by_key)] if callbacks else [])],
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

    last_report, stages, unsent, failures = -math.inf, dict[str, str](), list[Event](), list[str]()

    def report(event: Event) -> None:
        nonlocal last_report
        # The driver must know which stage has begun, in case this process dies in it.
        urgent = event.state != "running" or event.stage != stages.get(event.task) or event.note
        stages[event.task] = event.stage
        failures.extend([event.note] * (event.state in ("failed", "lost")))
        # Of the reports of mere progress, the latest is enough.
        unsent[:] = [each for each in unsent if each.task != event.task or (tracked and each.metrics)]
        unsent.append(event)
        if urgent or time.monotonic() - last_report >= _SECONDS_BETWEEN_REPORTS:
            tune.report({"events": [each.model_dump_json(exclude={"traceback"}) for each in unsent]})
            unsent.clear()
            last_report = time.monotonic()

    members = [
        tasks[key].model_copy(
            update={"stages": {each: tasks[key].stages[each] for each in left}, "waits": waits}
        )
        for key, left, waits in json.loads(config["attempts"])
    ]
    execute(members, report, splits_of_this_process(), log_prints=True)
    if failures:
        # An error makes Ray discard this process, whose CUDA context or global state may have been spoilt.
        raise TrainingError(failures[0])


@cache
def splits_of_this_process() -> "Splits":
    from gcdbench.engine.stages.chain import Splits

    return Splits(latest_only=True)


class _ReadyTasks(tune.search.Searcher):
    """Suggests a task only once the stages that it needs are done, so that no trial holds a core to wait."""

    def __init__(self, schedule: Schedule, emit: Emit) -> None:
        super().__init__()
        self._schedule, self._emit = schedule, emit
        self._running: dict[str, dict[str, tuple[Task, str]]] = {}
        """For each trial, its unfinished tasks by key, each with the stage that it last began."""
        self.deaths: dict[str, list[Path]] = {}
        """The logs of each trial whose process died."""

    def suggest(self, trial_id: str) -> Any:
        if not (tasks := self._schedule.take()):
            # A running task may still need another attempt.
            return None if any(self._running.values()) else self.FINISHED
        self._running[trial_id] = {task.key: (task, next(iter(task.stages))) for task in tasks}
        attempts = [[task.key, list(task.stages), task.waits] for task in tasks]
        return {"attempts": json.dumps(attempts), "label": tasks[0].label}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        for event in map(Event.model_validate_json, result["events"]):
            if event.task not in (running := self._running.get(trial_id, {})):
                continue  # Tune repeats a trial's last result
            if event.state == "running":
                running[event.task] = running[event.task][0], event.stage
                self._emit(event)
            else:
                del running[event.task]
                self._finish(event)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        for task, stage in self._running.pop(trial_id, {}).values():
            log = OutputFolder(task.out).log(task.stages[stage].log)
            self.deaths.setdefault(trial_id, []).append(log)
            logs.append(log, "The process died.\n")
            note = "its process died, so it is tried again"
            self._finish(Event(task=task.key, state="lost", stage=stage, note=note))

    def _finish(self, event: Event) -> None:
        for each in self._schedule.finish(event):
            self._emit(each)

    def save(self, checkpoint_path: str) -> None:
        """Saves nothing, since the next call plans again from the records."""


class _DeathLog(tune.Callback):
    """Adds what Ray knows about a dead process to its log, since it left no traceback."""

    def __init__(self, deaths: Mapping[str, Sequence[Path]]) -> None:
        self._deaths = deaths

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        for log in self._deaths.get(trial.trial_id, ()):
            logs.append(log, Path(trial.error_file).read_text(errors="replace"))

"""Shows the caller's Tune callbacks one trial for each run, although a group of runs is one trial to Tune."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import tune

from gcdbench.core.settings import flatten
from gcdbench.grid.tasks import Event, Task


class _TrialOfATask:
    """A trial with the name, config, results and folder of one task, and otherwise its group's."""

    def __init__(self, trial: Any, task: Task, place: int) -> None:
        self._trial, self._label, self.steps = trial, task.label, 0
        self.trial_id, self.status, self.last_result = (
            f"{trial.trial_id}_{place}",
            "RUNNING",
            dict[str, Any](),
        )
        settings = {} if task.shared else flatten(task.specs[0])
        self.config = self.evaluated_params = {"kind": task.kind, "label": task.label, **settings}
        self.local_path = self.logdir = str(Path(trial.local_path).with_name(self.trial_id))
        self.path = str(Path(trial.path).with_name(self.trial_id))

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_trial"), name)

    def __str__(self) -> str:
        return self._label


class EachRun(tune.Callback):
    """Calls some callbacks with a trial for each task, whose results are that task's curves and scores."""

    def __init__(self, callbacks: Sequence[tune.Callback], tasks: Mapping[str, Task]) -> None:
        self._callbacks, self._tasks = callbacks, tasks
        self._trials: list[_TrialOfATask] = []
        self._running: dict[str, dict[str, _TrialOfATask]] = {}

    def setup(self, *arguments: Any, **info: Any) -> None:
        for callback in self._callbacks:
            callback.setup(*arguments, **info)

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._call("on_step_begin", iteration=iteration)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._call("on_step_end", iteration=iteration)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        self._call("on_experiment_end")

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        running = self._running[trial.trial_id] = {}
        for place, (key, *_) in enumerate(json.loads(trial.config["attempts"])):
            own = running[key] = _TrialOfATask(trial, self._tasks[key], place)
            own.init_local_path()
            self._trials.append(own)
            self._call("on_trial_start", iteration=iteration, trial=own)

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        running = self._running[trial.trial_id]
        of_tune = {name: value for name, value in result.items() if not name.startswith(("events", "config"))}
        for event in map(Event.model_validate_json, result["events"]):
            if own := running.get(event.task):
                own.steps = int(event.metrics.get("epoch", own.steps - (not event.metrics))) + 1
                count = own.last_result.get("training_iteration", 0) + 1
                place = {
                    "timesteps_total": own.steps,
                    "training_iteration": count,
                }  # trackers plot against these
                own.last_result = (
                    of_tune | event.metrics | place | {"trial_id": own.trial_id, "config": own.config}
                )
                self._call("on_trial_result", iteration=iteration, trial=own, result=own.last_result)
                if event.state != "running":
                    self._end(iteration, running.pop(event.task), failed=event.state in ("failed", "lost"))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        for own in self._running.pop(trial.trial_id, {}).values():
            self._end(iteration, own, failed=True)

    def _end(self, iteration: int, trial: _TrialOfATask, *, failed: bool) -> None:
        trial.status = "ERROR" if failed else "TERMINATED"
        self._call("on_trial_error" if failed else "on_trial_complete", iteration=iteration, trial=trial)

    def _call(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(trials=self._trials, **arguments)

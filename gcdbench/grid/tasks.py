"""Tasks and their events as plain data, and the schedule that decides which task may run next."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from gcdbench.engine.resources import TrialSize

_MOST_TRIES = 3
_DIED = (
    f"Its process died {_MOST_TRIES} times. A component may have crashed or killed it. If memory ran out "
    "instead, lower training.batch_size, or raise --cpus-per-trial to run fewer trials at once."
)


class TaskStage(BaseModel, frozen=True):
    """What the schedule knows about one stage of a task."""

    label: str
    """The name under which its failure is reported."""
    needs: list[str]
    """The keys of the unfinished stages that it reads, in this task or in another."""
    log: str
    """The name of its log in the output folder."""


class Task(BaseModel, frozen=True):
    """A list of stages that one process computes in order. It holds paths and specs, never tensors."""

    key: str
    kind: str
    label: str
    shared: bool
    """Whether it fills the cache. Otherwise it is a training with its evaluations."""
    stages: dict[str, TaskStage]
    specs: list[dict[str, Any]]
    """The runs from which another process can rebuild the stages."""
    out: Path
    cache: Path
    size: TrialSize
    reserved_bytes: int
    """The GPU memory that token banks and resized images must leave free for its group."""
    spare_main_bytes: int
    """The main memory in which its group may keep resized images."""
    kept_trainings: dict[str, str] = {}
    """For the key of each training that it reads under `--keep-results`, that of the stored one."""
    group: str = ""
    """Tasks with the same name here train together. With none, it runs alone."""
    waits: bool = False
    """Whether to wait if another gcdbench process is computing it. The first attempt does not wait."""


class Event(BaseModel, frozen=True):
    """A report on a task.

    `lost` means that its process died or its group ran out of memory, and `postponed` that another process
    has its lock.
    """

    task: str
    state: Literal["running", "done", "failed", "postponed", "lost"]
    stage: str = ""
    """The key of the stage that is running, or that failed."""
    progress: float = 0.0
    note: str = ""
    """A message for the user. For a failed task it is the cause."""
    metrics: dict[str, float] = {}
    traceback: str = ""
    """The traceback of an exception that gcdbench has no explanation for."""
    log: str = ""
    """The name of the log that says more about a failure."""
    failed_stages: list[str] = []
    """The stages of this task that the failure took with it, starting with `stage`."""
    continues: bool = False
    """Whether the task has other stages, which still run after this failure."""


Emit = Callable[[Event], None]


class Schedule:
    """Hands out each task once the stages that it needs are done.

    A task stops at its first failure. Its other stages are handed out again, so that they can run in a
    fresh process, and only the stages that need the failed one fail with it. A group that is lost is
    handed out again in two halves, until the run that is to blame is alone.

    Args:
        tasks: The tasks, each after all those that it needs.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._waiting = {task.key: task for task in tasks}
        self._order = list(self._waiting)
        self._running: dict[str, Task] = {}
        self._done: set[str] = set()
        self._deaths: Counter[str] = Counter()

    def take(self) -> list[Task]:
        """Returns the next task or group that is ready, with the stages that are left. It may be empty."""
        unready = {""}
        for task in self._waiting.values():
            if self._is_ready(task) and not (task.group and task.group in unready):
                others = self._waiting.values() if task.group else [task]
                if all(map(self._is_ready, members := [each for each in others if each.group == task.group])):
                    return self._start(members)
            unready.add(task.group)
        return []

    def _is_ready(self, task: Task) -> bool:
        needs = (need for stage in task.stages.values() for need in stage.needs)
        return all(need in self._done or need in task.stages for need in needs)

    def _start(self, members: list[Task]) -> list[Task]:
        for place, task in enumerate(members):
            half = f"{task.group}/{2 * place // len(members)}" if len(members) > 1 else ""
            self._running[task.key] = self._waiting.pop(task.key).model_copy(update={"group": half})
        return members

    def finish(self, event: Event) -> list[Event]:
        """Takes the last event of an attempt, and returns it with the failures that follow from it."""
        task = self._running.pop(event.task)
        if event.state == "done":
            self._done.update(task.stages)
            return [event]
        stage = event.stage or next(iter(task.stages))
        self._done.update(takewhile(lambda key: key != stage, task.stages))
        left = {key: each for key, each in task.stages.items() if key not in self._done}
        regroups = event.state == "lost" and bool(task.group)
        again = {"stages": left, "waits": not regroups, "group": task.group if regroups else ""}
        self._waiting[task.key] = task.model_copy(update=again)
        self._deaths[stage] += event.state == "lost" and not regroups
        if event.state == "lost" and self._deaths[stage] >= _MOST_TRIES:
            event = event.model_copy(update={"state": "failed", "note": _DIED})
        return self._fail(event, stage) if event.state == "failed" else [event]

    def _fail(self, event: Event, stage: str) -> list[Event]:
        """Removes a stage and everything downstream of it, and returns an event for each task affected."""
        origin, failed, events = self._waiting[event.task].stages[stage], {stage}, []
        downstream = Event(task="", state="failed", note=f"It needs '{origin.label}', which failed.")
        for task in filter(None, map(self._waiting.get, self._order)):
            for key, each in task.stages.items():
                if not failed.isdisjoint(each.needs):
                    failed.add(key)
            if not (lost := [key for key in task.stages if key in failed]):
                continue
            if left := {key: each for key, each in task.stages.items() if key not in failed}:
                self._waiting[task.key] = task.model_copy(update={"stages": left})
            else:
                del self._waiting[task.key]
            details = {"stage": lost[0], "failed_stages": lost, "continues": bool(left), "log": origin.log}
            cause = event if task.key == event.task else downstream
            events.append(cause.model_copy(update={"task": task.key, **details}))
        return events

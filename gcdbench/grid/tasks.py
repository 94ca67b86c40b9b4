"""Units of work as plain data, and the order in which they may run."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from gcdbench.engine.resources import TrialSize

_MOST_TRIES = 3


class Task(BaseModel, frozen=True):
    """Some stages that one process makes in turn. Holds paths and specs, never tensors."""

    key: str
    kind: str
    label: str
    stages: list[str]
    specs: list[dict[str, Any]]
    """Runs from which the stages can be derived."""
    needs: list[str]
    out: Path
    cache: Path
    size: TrialSize
    waits: bool = False
    """Whether to wait if another command is at it. At first, other tasks are done meanwhile."""


class Event(BaseModel, frozen=True):
    task: str
    state: Literal["running", "done", "failed", "postponed", "lost"]
    progress: float = 0.0
    note: str = ""
    """For the user. Of a failed or lost task, the cause."""
    log: str = ""
    """The name of the log that says more."""
    metrics: dict[str, float] = {}


class Schedule:
    """Hands out each task once all that it needs is done."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.waiting = {task.key: task for task in tasks}
        self._tasks = dict(self.waiting)
        self._done: set[str] = set()
        self._losses: Counter[str] = Counter()

    def take(self) -> Task | None:
        ready = (key for key, task in self.waiting.items() if self._done.issuperset(task.needs))
        key = next(ready, None)
        return None if key is None else self.waiting.pop(key)

    def finish(self, event: Event) -> list[Event]:
        """The event, then the failure of every task that can no longer run."""
        key, task = event.task, self._tasks[event.task]
        if event.state == "done":
            self._done.add(key)
            return [event]
        self._losses[key] += event.state == "lost"
        if event.state != "failed" and self._losses[key] < _MOST_TRIES:
            self.waiting[key] = task.model_copy(update={"waits": True})
            return [event]
        if event.state == "lost":
            note = (
                f"Its process died {_MOST_TRIES} times. If memory ran out, lower training.batch_size, or "
                "raise --cpus-per-trial to run fewer trials at once."
            )
            event = event.model_copy(update={"state": "failed", "note": note})
        events, note = [event], f"It needs '{task.label}', which failed."
        for dependent in [other for other, waiting in self.waiting.items() if key in waiting.needs]:
            if self.waiting.pop(dependent, None):
                events += self.finish(Event(task=dependent, state="failed", note=note, log=event.log))
        return events

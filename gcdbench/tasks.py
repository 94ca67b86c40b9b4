"""Units of work as plain data, and the order in which they may run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel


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
    cpus: int


class Event(BaseModel, frozen=True):
    task: str
    state: Literal["running", "done", "failed"]
    progress: float = 0.0
    error: str = ""


class Schedule:
    """Hands out each task once all that it needs is done."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.waiting = {task.key: task for task in tasks}
        self._labels = {key: task.label for key, task in self.waiting.items()}
        self._done: set[str] = set()

    def take(self) -> Task | None:
        ready = (key for key, task in self.waiting.items() if self._done.issuperset(task.needs))
        key = next(ready, None)
        return None if key is None else self.waiting.pop(key)

    def finish(self, event: Event) -> list[Event]:
        """The event, then the failure of every task that can no longer run."""
        if event.state == "done":
            self._done.add(event.task)
            return [event]
        events = [event]
        error = f"It needs '{self._labels[event.task]}', which failed."
        for key in [key for key, task in self.waiting.items() if event.task in task.needs]:
            if self.waiting.pop(key, None):
                events += self.finish(Event(task=key, state="failed", error=error))
        return events

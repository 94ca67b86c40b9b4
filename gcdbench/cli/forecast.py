"""The time that a grid has left, from the pace of each kind of task so far."""

from collections.abc import Iterable

from gcdbench.grid.tasks import Event, Task


class Forecast:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._kinds = {task.key: task.kind for task in tasks}
        self._left = dict.fromkeys(self._kinds, 1.0)
        self._last_seen: dict[str, float] = {}
        self._seconds: dict[str, float] = dict.fromkeys(self._kinds.values(), 0.0)
        self._done = dict(self._seconds)
        self._most_at_once = 1
        self._shared: set[str] = set()

    def enter(self, event: Event, now: float) -> None:
        key, kind, before = event.task, self._kinds[event.task], self._last_seen.pop(event.task, None)
        if event.state == "postponed":
            self._shared.add(key)
        if event.state in ("lost", "postponed"):
            return
        left = min(self._left[key], 1 - event.progress) if event.state == "running" else 0.0
        # The leap of a resumed or failed task says nothing of the pace, nor does a wait for another command.
        if before is not None and not event.note and key not in self._shared:
            self._seconds[kind] += now - before
            self._done[kind] += self._left[key] - left
        self._left[key] = left
        if event.state == "running":
            self._last_seen[key] = now
            self._most_at_once = max(self._most_at_once, len(self._last_seen))

    def __str__(self) -> str:
        """Empty while nothing can be said."""
        left, unfinished = dict.fromkeys(self._done, 0.0), 0
        for key, share in self._left.items():
            left[self._kinds[key]] += share
            unfinished += share > 0
        paced = [kind for kind, share in left.items() if share and self._done[kind]]
        if not paced:
            return ""
        work = sum(left[kind] * self._seconds[kind] / self._done[kind] for kind in paced)
        word = "about" if len(paced) == sum(share > 0 for share in left.values()) else "at least"
        return f"{word} {_duration(work / min(self._most_at_once, unfinished))} left"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

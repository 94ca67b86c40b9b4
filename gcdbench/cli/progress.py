"""Progress bars on a terminal, and one line a finished task anywhere."""

import time
from collections import Counter
from typing import Self

from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gcdbench.api.watcher import Watcher
from gcdbench.cli import output
from gcdbench.cli.forecast import Forecast
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event

_HEADINGS = {"bank": "Token bank", "primitives": "Primitives", "training": "Runs"}


class ProgressDisplay(Watcher):
    """One bar for each kind of task, and below them one for each task that is running."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[remark]}"),
            console=output.console,
            transient=True,
            disable=not output.console.is_terminal,
        )
        self._running: dict[str, tuple[TaskID, float]] = {}
        self._other: dict[str, TaskID] = {}
        self._finished = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def planned(self, plan: Plan) -> None:
        output.show_plan(plan)
        self.labels = {run.hash: run.label for run in plan.runs}
        self._tasks = {task.key: task for task in plan.tasks}
        self._finished = 0
        for bar in self._bars.task_ids:  # under `select` a second plan follows the first
            self._bars.remove_task(bar)
        self._totals = {
            kind: self._bars.add_task(_HEADINGS[kind], total=count, remark="")
            for kind, count in Counter(task.kind for task in plan.tasks).items()
        }
        self._forecast, self._forecast_shown = Forecast(plan.tasks), 0.0
        self._bars.start()

    def advanced(self, work: str, done: float, total: float | None) -> None:
        if work not in self._other:
            self._other[work] = self._bars.add_task(work, remark="")
            self._bars.start()
            if not output.console.is_terminal and total != 1:
                output.say(f"Downloading {work}" + (f" ({decimal(int(total))})" if total else ""))
        self._bars.update(self._other[work], completed=done, total=total)

    def happened(self, event: Event) -> None:
        task = self._tasks[event.task]
        if task.key not in self._running:
            self._running[task.key] = (
                self._bars.add_task(f"  {task.label}", total=1, remark=""),
                time.monotonic(),
            )
        (bar, started), now = self._running[task.key], time.monotonic()
        self._forecast.enter(event, now)
        if now - self._forecast_shown >= 1:
            self._bars.update([*self._totals.values()][-1], remark=str(self._forecast))
            self._forecast_shown = now
        if event.note and event.state != "failed":
            output.say(f"{task.label}: {event.note}")
        if event.state == "running":
            self._bars.update(bar, completed=event.progress)
            return
        self._bars.remove_task(self._running.pop(task.key)[0])
        if event.state in ("done", "failed"):
            self._bars.advance(self._totals[task.kind])
            self._finished += 1
            timing = "; ".join(filter(None, [f"{now - started:.0f} s", str(self._forecast)]))
            output.say(f"[{self._finished}/{len(self._tasks)}] {event.state}: {task.label} ({timing})")

"""Shows the progress of a grid: bars on a terminal, and everywhere one line for each finished task."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Self

from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gcdbench.api.watcher import Watcher
from gcdbench.cli import output
from gcdbench.core.files import printable
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event, Task
from gcdbench.store.records import OutputFolder, SearchTrial


class TimeLeft:
    """Estimates the time that a grid has left, from the pace of each kind of task so far."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._left = defaultdict[str, float](float, Counter(task.kind for task in tasks))
        self._seconds, self._timed = defaultdict[str, float](float), defaultdict[str, float](float)
        self._shares, self._running, self._clock = defaultdict[str, float](float), set[str](), 0.0
        self._awaited: set[str] = set()

    def enter(self, task: Task, event: Event, now: float) -> None:
        ended = event.state in ("done", "failed") and not event.continues
        gain = max(0, (1 if ended else event.progress) - self._shares[task.key])
        self._shares[task.key] += gain
        self._left[task.kind] -= gain
        if event.state == "postponed":
            self._awaited.add(task.key)
        # A jump that comes with a note, as after a resume or a failure, says nothing about the pace.
        # Nor does a wait for another process.
        if task.key in self._running and task.key not in self._awaited and not event.note:
            self._seconds[task.kind] += now - self._clock
            self._timed[task.kind] += gain
        if task.key in self._running or not self._running:
            self._clock = now
        (self._running.add if event.state == "running" else self._running.discard)(task.key)

    def __str__(self) -> str:
        kinds = [kind for kind, left in self._left.items() if left > 1e-6]
        if not (paced := [kind for kind in kinds if self._timed[kind]]):
            return ""
        seconds = max(1, sum(self._left[kind] * self._seconds[kind] / self._timed[kind] for kind in paced))
        short = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        time_left = short if seconds < 6000 else f"{seconds / 3600:.1f} h"
        return f"{'about' if paced == kinds else 'at least'} {time_left} left"


class ProgressDisplay(Watcher):
    """Draws one bar for each kind of task, and below them one for each task that is running."""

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
        self._failure_logs: set[str] = set()

    def __enter__(self) -> Self:
        if output.console.is_terminal:
            sys.addaudithook(self._make_way_for_a_debugger)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def _make_way_for_a_debugger(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Stops the bars, which would be drawn over the prompt.

        An audit hook sees `pdb.set_trace()` as well as `breakpoint()`, and adds no frame to stop in.
        """
        if event in ("builtins.breakpoint", "pdb.Pdb"):
            self.__exit__()

    def planned(self, plan: Plan) -> None:
        output.show_plan(plan)
        if plan.searches:  # its tasks are only examples
            return
        self.labels = {run.hash: run.label for run in plan.runs}
        self._tasks = {task.key: task for task in plan.tasks}
        self._finished, self._has_plugins = 0, bool(plan.plugins)
        for bar in self._bars.task_ids:  # under `select` a second plan follows the first
            self._bars.remove_task(bar)
        self._totals = {
            heading: self._bars.add_task(heading, total=count, remark="")
            for heading, count in Counter(map(_heading, plan.tasks)).items()
        }
        self._time_left = TimeLeft(plan.tasks)
        self._bars.start()

    def tried(self, label: str, trial: SearchTrial) -> None:
        score = f" at {trial.curve[-1][1]:.1f} in validation" if trial.has_ended else f". {trial.cause}"
        output.say(f"{label} {trial.settings}: {trial.state}{score}")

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
                self._bars.add_task(f"  {printable(task.label)}", total=1, remark=""),
                time.monotonic(),
            )
        (bar, started), now = self._running[task.key], time.monotonic()
        self._time_left.enter(task, event, now)
        self._bars.update([*self._totals.values()][-1], remark=str(self._time_left))
        if event.note and event.state != "failed":
            output.say(f"{task.label}: {event.note}")
        if event.state == "running":
            self._bars.update(bar, completed=event.progress)
            return
        self._bars.remove_task(self._running.pop(task.key)[0])
        if event.traceback and self._has_plugins:  # the error is then most likely the user's to fix
            output.say(event.traceback.rstrip())
        label = task.label
        if event.state == "failed":
            label = task.stages[event.stage].label
            self._failure_logs.add(event.log)
        if event.continues:
            output.say(f"failed: {label}")
        elif event.state in ("done", "failed"):
            self._bars.advance(self._totals[_heading(task)])
            self._finished += 1
            remarks = [f"{now - started:.0f} s", str(self._time_left), *self._printed_output(task)]
            details = "; ".join(filter(None, remarks))
            output.say(f"[{self._finished}/{len(self._tasks)}] {event.state}: {label} ({details})")

    def _printed_output(self, task: Task) -> list[str]:
        """Points to the logs of a task that printed something. A failure names its own log at the end."""
        names = {stage.log for stage in task.stages.values()} - self._failure_logs
        logs = map(OutputFolder(task.out).log, sorted(names))
        return [f"see {log}" for log in logs if log.exists()]


def _heading(task: Task) -> str:
    return f"Shared: {task.kind}" if task.shared else "Runs"

"""Carries out tasks in this process."""

import traceback
from collections.abc import Callable, Iterable

from gcdbench.engine import hardware
from gcdbench.engine.binding import bind
from gcdbench.engine.stage import Stage
from gcdbench.errors import InputError, TrainingError
from gcdbench.files import write_text
from gcdbench.records import OutputFolder
from gcdbench.spec import RunSpec
from gcdbench.tasks import Event, Schedule, Task

Emit = Callable[[Event], None]


def execute_all(tasks: Iterable[Task], emit: Emit) -> None:
    schedule = Schedule(tasks)
    while task := schedule.take():
        for event in schedule.finish(execute(task, emit)):
            emit(event)


def execute(task: Task, emit: Emit) -> Event:
    """Emits progress, and gives the last event. A failure is an event too, with its traceback in a log."""
    log = OutputFolder(task.out).log(task.key)
    emit(Event(task=task.key, state="running"))
    try:
        with hardware.threads(task.cpus):
            _make_stages(task, emit)
    except Exception as error:
        write_text(log, traceback.format_exc())
        explained = isinstance(error, InputError | TrainingError)
        cause = str(error) if explained else f"{type(error).__name__}: {error}. See {log}"
        return Event(task=task.key, state="failed", error=cause)
    log.unlink(missing_ok=True)
    return Event(task=task.key, state="done", progress=1.0)


def _make_stages(task: Task, emit: Emit) -> None:
    known: dict[str, Stage] = {}
    pending: list[Stage] = list(
        bind([RunSpec.parse(s) for s in task.specs], OutputFolder(task.out), task.cache)
    )
    while pending:
        stage = pending.pop()
        if known.setdefault(stage.key, stage) is stage:
            pending += stage.needs
    if not known.keys() >= set(task.stages):
        raise TrainingError("The images or the code changed after the grid started. Call the command again.")

    stages = [known[key] for key in task.stages]
    total, finished = sum(stage.effort for stage in stages), 0.0

    def progress(share: float) -> None:
        emit(Event(task=task.key, state="running", progress=(finished + share * stage.effort) / total))

    for stage in stages:
        stage.ensure(progress)
        finished += stage.effort

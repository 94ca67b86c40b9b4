"""Carries out tasks in this process."""

import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError, explain_os_error
from gcdbench.core.files import write_text
from gcdbench.engine import hardware
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.chain import bind
from gcdbench.grid.tasks import Event, Schedule, Task
from gcdbench.store.integrity import is_locked, lock_of
from gcdbench.store.records import OutputFolder

Emit = Callable[[Event], None]


def execute_all(tasks: Iterable[Task], emit: Emit) -> None:
    schedule = Schedule(tasks)
    while task := schedule.take():
        for event in schedule.finish(execute(task, emit)):
            emit(event)


def execute(task: Task, emit: Emit) -> Event:
    """Emits progress, and gives the last event. A failure is an event too, with its traceback in a log."""
    log = OutputFolder(task.out).log(task.key)
    try:
        with hardware.using(task.size.threads, gpu=task.size.gpus):
            known = _stages_by_key(task)
            stages = [known[key] for key in task.stages]
            if not task.waits and is_locked(stages[0].result):
                return Event(task=task.key, state="postponed", note="another command is at it")
            # What another command has made meanwhile must not pass for very quick work.
            if any(stage.state() != "done" for stage in stages):
                emit(Event(task=task.key, state="running"))
            with _using_the_cache(known.values(), task.cache):
                errors = _make(stages, task, emit)
    except Exception as error:
        errors = [error]
    if not errors:
        log.unlink(missing_ok=True)
        return Event(task=task.key, state="done", progress=1.0)
    with suppress(OSError):  # the disk may be what failed
        write_text(log, "\n".join("".join(traceback.format_exception(error)) for error in errors))
    return Event(task=task.key, state="failed", note=_cause(errors[0]), log=task.key)


def _stages_by_key(task: Task) -> dict[str, Stage]:
    known: dict[str, Stage] = {}
    pending: list[Stage] = list(
        bind([RunSpec.parse(s) for s in task.specs], OutputFolder(task.out), task.cache)
    )
    while pending:
        stage = pending.pop()
        if known.setdefault(stage.key, stage) is stage:
            pending += stage.needs
    if not known.keys() >= set(task.stages):
        raise TrainingError(
            "The images, the weights or the code changed after the grid started. Call the command again."
        )
    return known


def _make(stages: Sequence[Stage], task: Task, emit: Emit) -> list[Exception]:
    """A stage that fails stops only those that need it: a training's other evaluators go on."""
    total, finished = sum(stage.effort for stage in stages), 0.0
    errors, failed = [], set[str]()

    def progress(share: float, /, *, note: str = "", metrics: Mapping[str, float] | None = None) -> None:
        overall = (finished + share * stage.effort) / total
        emit(Event(task=task.key, state="running", progress=overall, note=note, metrics=dict(metrics or {})))

    for stage in stages:
        try:
            if failed.isdisjoint(need.key for need in stage.needs):
                stage.ensure(progress)
            else:
                failed.add(stage.key)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or they would keep the model in memory
            errors.append(error)
            failed.add(stage.key)
        finished += stage.effort
    return errors


@contextmanager
def _using_the_cache(stages: Iterable[Stage], cache: Path) -> Iterator[None]:
    """Hold a lock in each entry, so that pruning leaves it alone and knows when it was last used."""
    with ExitStack() as stack:
        for folder in {stage.result.parent for stage in stages if stage.result.is_relative_to(cache)}:
            folder.mkdir(parents=True, exist_ok=True)
            lock = lock_of(folder / f"reader-{uuid.uuid4().hex}")
            stack.callback(Path(lock.lock_file).unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def _cause(error: Exception) -> str:
    if isinstance(error, InputError | TrainingError):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return "Memory ran out. Lower training.batch_size, or give each trial more CPUs or GPU."
    if isinstance(error, OSError):
        return explain_os_error(error)
    return registry.blame(error)

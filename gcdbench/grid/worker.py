"""Computes the stages of tasks in this process, which is either the caller's or a Ray trial's."""

import math
import traceback
from bdb import BdbQuit
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gcdbench.config.spec import RunSpec
from gcdbench.core.errors import TrainingError
from gcdbench.engine import group, hardware, host
from gcdbench.engine.stage import Progress, Stage, with_upstream
from gcdbench.engine.stages.chain import Splits, bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.training import Training
from gcdbench.engine.views import resident
from gcdbench.engine.views.arrays import ArrayStage
from gcdbench.engine.views.sources import LiveSource
from gcdbench.grid import logs
from gcdbench.grid.failures import exits_as_errors, explain, is_out_of_memory
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Emit, Event, Schedule, Task
from gcdbench.store import cache
from gcdbench.store.integrity import is_locked
from gcdbench.store.records import OutputFolder

_GPU_IS_BROKEN = (
    " It left CUDA unusable in this process, so the remaining runs were not started. `gcdbench grid` goes on "
    "in a fresh process after such a failure."
)


def execute_all(
    plan: Plan, emit: Emit, *, fail_fast: bool = False, pdb: bool = False, log_prints: bool = False
) -> None:
    """Runs a plan's tasks and groups one after another, on the stages that the planner built.

    Args:
        plan: The plan.
        emit: Is called with every event.
        fail_fast: Whether to stop at the first failure.
        pdb: Whether to open the debugger where a stage fails.
        log_prints: Whether what a stage prints goes to its log.
    """
    schedule = Schedule(plan.tasks)

    def report(event: Event) -> None:
        if event.state == "running":
            return emit(event)
        if broken := event.state in ("failed", "lost") and hardware.gpu_is_broken():
            event = event.model_copy(update={"state": "failed", "note": event.note + _GPU_IS_BROKEN})
        for each in schedule.finish(event):
            emit(each)
        if broken or (fail_fast and event.state == "failed"):
            raise _GiveUp

    with suppress(_GiveUp):
        while tasks := schedule.take():
            execute(tasks, report, plan.bound_runs, log_prints=log_prints, pdb=pdb)


class _GiveUp(BaseException):
    """Leaves the remaining runs missing, also those that are training in a group."""


def execute(
    tasks: Sequence[Task],
    emit: Emit,
    source: Mapping[str, Sequence[Evaluation]] | Splits,
    *,
    log_prints: bool = False,
    pdb: bool = False,
) -> None:
    """Computes the stages of one task, or of a group of tasks together, each up to its first failure.

    Args:
        tasks: The tasks.
        emit: Is called with each report of progress, and with each task's last event. A failure is an event
            too, and its traceback is written to the stage's log.
        source: The runs of each task as the planner bound them. A process that does not have those gives the
            splits that it has loaded, and the tasks' specs are bound again.
        log_prints: Whether what a stage prints goes to its log.
        pdb: Whether to open the debugger where a stage fails.
    """
    in_a_group, first = len(tasks) > 1, tasks[0]

    def job(task: Task) -> group.Job:
        attempt = _Attempt(task, emit, logs.Printer() if log_prints else None, in_a_group, pdb)
        return group.Job(
            lambda: emit(attempt.run(source)), attempt.printer.turn if attempt.printer else nullcontext
        )

    limits = {"reserved_bytes": first.reserved_bytes, "spare_main_bytes": first.spare_main_bytes}
    with (
        hardware.using(first.size.threads, gpu=first.size.gpus, **limits),
        host.measuring_memory() if in_a_group else nullcontext(),
    ):
        group.together([job(task) for task in tasks])


@dataclass
class _Attempt:
    """One try at the stages that a task has left."""

    task: Task
    emit: Emit
    printer: logs.Printer | None
    in_a_group: bool
    pdb: bool

    def run(self, source: Mapping[str, Sequence[Evaluation]] | Splits) -> Event:
        """Returns the task's last event."""
        task, key = self.task, next(iter(self.task.stages))
        try:
            with exits_as_errors(), closing(self.printer) if self.printer else nullcontext():
                known = _stages_by_key(task, source)
                if not task.waits and is_locked(known[key].result):
                    note = "another gcdbench process is computing this stage"
                    return Event(task=task.key, state="postponed", note=note)
                stages = [known[key] for key in task.stages]
                resident.start_task(_resident_keys(stages))
                with cache.using(_cache_folders(known.values())):
                    for number, stage in enumerate(stages):
                        key = stage.key
                        # What another process has finished meanwhile must not pass for very quick work.
                        if stage.state() != "done":
                            if self.printer:
                                self.printer.use(self._log(key))
                            self._make(stage, partial(_report, self.emit, task, stages, number))
        except BdbQuit:  # the user quit at a breakpoint, and does not want to meet it again in the next run
            raise KeyboardInterrupt from None
        except Exception as error:
            return self._failure(key, error)
        return Event(task=task.key, state="done", progress=1.0)

    def _make(self, stage: Stage, progress: Progress) -> None:
        progress(0)
        if self.in_a_group:
            return stage.ensure(progress)
        try:
            with host.measuring_memory():
                return stage.ensure(progress)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and resident.release()):
                raise
        # The room left for the step was only an estimate, and the result is the same from anywhere.
        progress(0, note="the GPU ran out of memory, so its token bank or images are now kept outside it")
        size = self.task.size
        with hardware.using(size.threads, gpu=size.gpus, reserved_bytes=math.inf), host.measuring_memory():
            stage.ensure(progress)

    def _failure(self, key: str, error: Exception) -> Event:
        cause, unexplained = explain(error)
        # Both may be another member's doing. The schedule finds out by trying smaller groups.
        is_lost = self.in_a_group and (is_out_of_memory(error) or hardware.gpu_is_broken())
        whole = "".join(traceback.format_exception(error))
        logs.append(self._log(key), whole)
        if self.pdb:
            _debug(error, whole)
        traceback.clear_frames(error.__traceback__)  # the frames would keep the model in memory
        if is_lost:
            note = "memory ran out, so it is tried in a smaller group" if is_out_of_memory(error) else cause
            return Event(task=self.task.key, state="lost", stage=key, note=note)
        details = {"note": cause, "traceback": "" if self.pdb else unexplained}
        return Event(task=self.task.key, state="failed", stage=key, **details)

    def _log(self, key: str) -> Path:
        return OutputFolder(self.task.out).log(self.task.stages[key].log)


def _resident_keys(stages: Sequence[Stage]) -> Iterator[str]:
    """Names the arrays and the resized images that some stages read."""
    for stage in stages:
        yield from (need.key for need in stage.needs)
        if isinstance(stage, Training) and isinstance(stage.source, LiveSource):
            yield stage.source.pixels.resized_key


def _cache_folders(stages: Iterable[Stage]) -> set[Path]:
    """Leaves out the arrays that have no file, and that the GPU will probably keep."""
    return {
        stage.result.parent
        for stage in stages
        if is_shared(stage)
        and (not isinstance(stage, ArrayStage) or not hardware.gpus() or stage.result.parent.exists())
    }


def is_shared(stage: Stage) -> bool:
    """Returns whether a stage is stored in the cache, and not with a training in the output folder."""
    return not isinstance(stage.scheduled_with, Training)


def _stages_by_key(task: Task, source: Mapping[str, Sequence[Evaluation]] | Splits) -> dict[str, Stage]:
    """Returns the stages of the task's runs, if their inputs are still those that were planned for."""
    if isinstance(source, Mapping):
        runs = source[task.key]
    else:
        runs = bind(
            list(map(RunSpec.parse, task.specs)),
            OutputFolder(task.out),
            task.cache,
            splits=source,
            keeping=lambda training, _: task.kept_trainings.get(training.key),
        )
    known = with_upstream(runs)
    # Images are checked as they are read.
    unchanged = all(
        run.spec.identity() == run.identity
        and run.training.backbone.fingerprint() == run.fingerprints["weights"]
        for run in runs
    )
    if not (unchanged and known.keys() >= task.stages.keys()):
        raise TrainingError(
            "The images, the weights or the code changed after the grid started. Call the command again."
        )
    return known


def _report(
    emit: Emit,
    task: Task,
    stages: Sequence[Stage],
    number: int,
    share: float,
    /,
    *,
    note: str = "",
    metrics: Mapping[str, float] | None = None,
) -> None:
    """Emits the progress of the stage `stages[number]` as a share of the whole task."""
    efforts = [stage.effort for stage in stages]
    overall = (sum(efforts[:number]) + share * efforts[number]) / sum(efforts)
    details = {"stage": stages[number].key, "progress": overall, "note": note, "metrics": metrics or {}}
    emit(Event(task=task.key, state="running", **details))


def _debug(error: Exception, whole_traceback: str) -> None:
    import pdb

    print(whole_traceback, end="")
    pdb.post_mortem(error.__traceback__)

"""Computes the stages of tasks in this process, which is either the caller's or a Ray trial's."""

import traceback
from bdb import BdbQuit
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from gcdbench.config.spec import RunSpec
from gcdbench.core.errors import TrainingError
from gcdbench.engine import hardware, host
from gcdbench.engine.stage import Progress, Stage, with_upstream
from gcdbench.engine.stages.chain import Splits, bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.training import Training
from gcdbench.engine.views import feeding
from gcdbench.grid import logs
from gcdbench.grid.failures import exits_as_errors, explain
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
    """Runs a plan's tasks one after another, on the stages that the planner built.

    Args:
        plan: The plan.
        emit: Is called with every event.
        fail_fast: Whether to stop at the first failure.
        pdb: Whether to open the debugger where a stage fails.
        log_prints: Whether what a stage prints goes to its log.
    """
    schedule = Schedule(plan.tasks)
    while task := schedule.take():
        last = execute(task, emit, plan.bound_runs[task.key], log_prints=log_prints, pdb=pdb)
        if broken := last.state == "failed" and hardware.gpu_is_broken():
            last = last.model_copy(update={"note": last.note + _GPU_IS_BROKEN})
        for event in schedule.finish(last):
            emit(event)
        if broken or (fail_fast and last.state == "failed"):
            return


def execute(
    task: Task,
    emit: Emit,
    source: Sequence[Evaluation] | Splits | None = None,
    *,
    log_prints: bool = False,
    pdb: bool = False,
) -> Event:
    """Computes the stages of one task, up to the first that fails.

    Args:
        task: The task.
        emit: Is called with each report of progress.
        source: The task's runs as the planner bound them. A process that does not have those binds the
            task's specs, and may give the splits that it has already loaded.
        log_prints: Whether what a stage prints goes to its log.
        pdb: Whether to open the debugger where a stage fails.

    Returns:
        The task's last event. A failure is an event too, and its traceback is written to the stage's log.
    """
    folder, key = OutputFolder(task.out), next(iter(task.stages))
    try:
        with exits_as_errors():
            known = _stages_by_key(task, source)
            if not task.waits and is_locked(known[key].result):
                return Event(
                    task=task.key, state="postponed", note="another gcdbench process is computing this stage"
                )
            stages = [known[key] for key in task.stages]
            cached = {each.result.parent for each in known.values() if is_shared(each)}
            with cache.using(cached):
                for number, stage in enumerate(stages):
                    key = stage.key
                    # What another process has finished meanwhile must not pass for very quick work.
                    if stage.state() != "done":
                        log = folder.log(task.stages[key].log)
                        with logs.printing_to(log) if log_prints else nullcontext():
                            _make(stage, task, partial(_report, emit, task, stages, number))
    except BdbQuit:  # the user quit at a breakpoint, and does not want to meet it again in the next run
        raise KeyboardInterrupt from None
    except Exception as error:
        whole = "".join(traceback.format_exception(error))
        logs.append(folder.log(task.stages[key].log), whole)
        if pdb:
            _debug(error, whole)
        cause, unexplained = explain(error)
        traceback.clear_frames(error.__traceback__)  # the frames would keep the model in memory
        return Event(
            task=task.key, state="failed", stage=key, note=cause, traceback="" if pdb else unexplained
        )
    return Event(task=task.key, state="done", progress=1.0)


def is_shared(stage: Stage) -> bool:
    """Returns whether a stage is stored in the cache, and not with a training in the output folder."""
    return not isinstance(stage.scheduled_with, Training)


def _stages_by_key(task: Task, source: Sequence[Evaluation] | Splits | None) -> dict[str, Stage]:
    """Returns the stages of the task's runs, if their inputs are still those that were planned for."""
    if isinstance(source, Sequence):
        runs = source
    else:
        runs = bind(list(map(RunSpec.parse, task.specs)), OutputFolder(task.out), task.cache, splits=source)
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


def _make(stage: Stage, task: Task, progress: Progress) -> None:
    using = partial(hardware.using, task.size.threads, gpu=task.size.gpus)
    progress(0)
    try:
        with using(step_bytes=task.step_bytes), host.measuring_memory():
            return stage.ensure(progress)
    except torch.OutOfMemoryError:
        if not feeding.release():
            raise
    finally:
        feeding.release()
    # The room left for the step was only an estimate. Reading the bank from disk gives the same result.
    progress(0, note="the GPU ran out of memory, so the token bank is now read from disk")
    with using(step_bytes=float("inf")), host.measuring_memory():
        stage.ensure(progress)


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

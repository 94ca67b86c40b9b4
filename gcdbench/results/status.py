"""Reads the state of every run that was requested in an output folder."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gcdbench.core.errors import DamagedError, InputError
from gcdbench.results.plans import plans_of
from gcdbench.store.integrity import is_locked
from gcdbench.store.records import AskedRun, FailureRecord, OutputFolder, RunRecord, checkpoint_of

State = Literal["done", "running", "failed", "missing"]


@dataclass(frozen=True)
class RunStatus:
    """The state of one run.

    Attributes:
        hash: The key of the run.
        label: Its method and the settings that tell it from the other runs.
        state: `done`, `running`, `failed` or `missing`.
        detail: The cause of a failure, or what has been saved of a missing run.
        log: The file with a failure's traceback.
    """

    hash: str
    label: str
    state: State
    detail: str = ""
    log: Path | None = None


def read_status(root: Path) -> list[RunStatus]:
    folder = OutputFolder(root)
    candidates = [replace(run, label=f"validation: {run.label}") for run in _statuses(folder.validation)]
    if runs := candidates + _statuses(folder):
        return runs
    state = "holds no run" if root.exists() else "does not exist"
    raise InputError(f"{root} {state}. Give a folder that `gcdbench grid --out` wrote.")


def _statuses(folder: OutputFolder) -> list[RunStatus]:
    asked: dict[str, AskedRun | None] = {run.hash: run for plan in plans_of(folder) for run in plan.runs}
    asked |= {path.parent.name: None for path in folder.records() if path.parent.name not in asked}
    return [_status(folder, key, run) for key, run in asked.items()]


def _status(folder: OutputFolder, key: str, run: AskedRun | None) -> RunStatus:
    path, label, detail = folder.record(key), run.label if run else "", ""
    try:
        record = RunRecord.read(path, history=False)
        return RunStatus(
            key, label or f"{record.identity['method']['name']} seed={record.identity['seed']}", "done"
        )
    except DamagedError:
        detail = "its record is damaged"
    except FileNotFoundError:
        pass
    trainings = [folder.training_record(each) for each in run.stages or [run.training]] if run else [path]
    left = [each for each in trainings if not each.exists()]
    so_far = f"at stage {len(trainings) - len(left)}" if 0 < len(left) < len(trainings) else ""
    if any(map(is_locked, [path, *trainings])):
        return RunStatus(key, label, "running", so_far)
    with suppress(FileNotFoundError, DamagedError):
        failure = FailureRecord.read(folder.failure(key))
        log = folder.log(failure.log)
        return RunStatus(key, label, "failed", failure.cause, log if log.exists() else None)
    if any(checkpoint_of(each).exists() for each in trainings):
        detail = "will resume from a checkpoint"
    return RunStatus(key, label, "missing", f"{detail or 'will resume'} {so_far}" if so_far else detail)

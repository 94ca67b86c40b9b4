"""Stores which runs each config asked of an output folder, and in which order the configs were run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import key_of
from gcdbench.store.records import AskedRow, AskedRun, OutputFolder, PlanRecord, TableLayout


def write_plan(
    folder: OutputFolder,
    runs: Sequence[AskedRun],
    rows: Mapping[str, AskedRow],
    baseline: Iterable[str] = (),
    layout: TableLayout | None = None,
) -> None:
    """Stores a plan as the folder's latest.

    Args:
        folder: The output folder.
        runs: Every run of the config, finished or not.
        rows: Any one run of each leaderboard row, by `AskedRun.row`.
        baseline: The config's `KEY=VALUE` conditions.
        layout: The config's `table` and `published`, if it has either.
    """
    latest = (plans_of(folder) or [PlanRecord(runs=[])])[-1]
    plan = PlanRecord(
        runs=list(runs), rows=dict(rows), baseline=list(baseline), layout=layout, order=latest.order
    )
    if plan != latest:
        order = max(time.time_ns() // 1000, latest.order + 1)
        plan.model_copy(update={"order": order}).write(plan_file(folder, plan))


def plan_file(folder: OutputFolder, plan: PlanRecord) -> Path:
    """A plan is named after its runs, so that running a config again replaces its earlier plan."""
    return folder.plan(key_of(sorted(run.hash for run in plan.runs)))


def plans_of(folder: OutputFolder) -> list[PlanRecord]:
    """Reads a folder's plans, the latest last. Only plans that store no order go by their files' times."""
    plans = []
    for path in sorted(folder.plans(), key=lambda path: path.stat().st_mtime_ns):
        with suppress(DamagedError):  # the next call of its config writes it again
            plans.append(PlanRecord.read(path))
    return sorted(plans, key=lambda plan: plan.order)

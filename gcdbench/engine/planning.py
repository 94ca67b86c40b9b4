"""Finds what a grid still lacks, and refuses what cannot work, before any of it starts."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from gcdbench.engine import hardware
from gcdbench.engine.bank import BankView
from gcdbench.engine.evaluation import Evaluation, bind
from gcdbench.engine.stage import Stage
from gcdbench.engine.training import Training, masks_are_idle
from gcdbench.errors import InputError
from gcdbench.files import cache_folder, existing_ancestor, require_writable
from gcdbench.records import OutputFolder
from gcdbench.settings import flatten, short_name, varying
from gcdbench.spec import RunSpec
from gcdbench.tasks import Task

_ORDER = ("bank", "primitives", "training")


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    hash: str
    label: str
    done: bool


@dataclass(frozen=True)
class Plan:
    out: Path
    runs: Sequence[PlannedRun]
    cache_bytes: int
    """What the missing banks and masks will take."""
    warnings: Sequence[str]
    tasks: Sequence[Task]
    """Not public."""


def make_plan(specs: list[RunSpec], out: Path, cpus_per_trial: int | None, *, fetch: bool) -> Plan:
    cache, cpus = cache_folder(), _checked_cpus(cpus_per_trial)
    require_writable(out, "results", "Choose another --out.")
    require_writable(cache, "caches", "Set GCDBENCH_CACHE to another folder.")
    runs = list({run.key: run for run in bind(specs, OutputFolder(out), cache)}.values())
    labels = _labels(runs)

    seen: set[str] = set()
    missing = [(stage, run) for run in runs for stage in run.missing(seen)]
    stages = [stage for stage, _ in missing]
    _require_space(stages, cache)
    if fetch:
        trainings = [stage for stage in stages if isinstance(stage, Training)]
        for backbone in {stage.backbone.fingerprint(): stage.backbone for stage in trainings}.values():
            backbone.fetch()

    groups: defaultdict[str, list[tuple[Stage, Evaluation]]] = defaultdict(list)
    for stage, run in missing:
        groups[stage.leader.key].append((stage, run))
    group_of = {stage.key: stage.leader.key for stage in stages}
    tasks = []
    for key, group in groups.items():
        leader, first_run = group[0][0].leader, group[0][1]
        needs = {group_of.get(need.key, key) for stage, _ in group for need in stage.needs} - {key}
        tasks.append(
            Task(
                key=key,
                kind=leader.kind,
                label=labels[first_run.key] if isinstance(leader, Training) else str(leader),
                stages=[stage.key for stage, _ in group],
                specs=list({run.key: run.spec.model_dump(mode="json") for _, run in group}.values()),
                needs=sorted(needs),
                out=out,
                cache=cache,
                cpus=cpus,
            )
        )
    return Plan(
        out=out,
        runs=[PlannedRun(run.spec, run.key, labels[run.key], run.key not in group_of) for run in runs],
        cache_bytes=sum(stage.bytes_needed for stage in stages),
        warnings=list(_warnings(specs)),
        tasks=sorted(tasks, key=lambda task: _ORDER.index(task.kind)),
    )


def _checked_cpus(asked: int | None) -> int:
    if asked is None:
        return hardware.default_cpus_per_trial()
    if not 1 <= asked <= hardware.cpus():
        raise InputError(f"--cpus-per-trial: {asked} is not possible here. Give 1 to {hardware.cpus()}.")
    return asked


def _labels(runs: Sequence[Evaluation]) -> dict[str, str]:
    """Each run's method and FFN, then what else tells it from the others of its method."""
    rows = [flatten(run.identity) for run in runs]
    keys = {
        method: varying(row for row in rows if row["method.name"] == method)
        for method in {row["method.name"] for row in rows}
    }
    labels = {}
    for run, row in zip(runs, rows, strict=True):
        method, ffn = row["method.name"], row.pop("ffn.name")
        words = [f"{short_name(key)}={row[key]}" for key in keys[method] if key in row]
        labels[run.key] = " ".join([method, ffn, *words] if run.spec.trains else [method, *words])
    # Runs on two copies of a dataset differ in no setting.
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label} {key}" for key, label in labels.items()}


def _require_space(stages: Sequence[Stage], cache: Path) -> None:
    needed, free = (
        sum(stage.bytes_needed for stage in stages),
        shutil.disk_usage(existing_ancestor(cache)).free,
    )
    if needed <= free:
        return

    def size_with(views: int) -> int:
        dropped = {stage.key for stage in stages if isinstance(stage, BankView) and stage.view >= views}
        kept = [stage for stage in stages if dropped.isdisjoint(each.key for each in (stage, *stage.needs))]
        return sum(stage.bytes_needed for stage in kept)

    most = max((stage.view for stage in stages if isinstance(stage, BankView)), default=0)
    fits = next((f"{views} or " for views in range(most, 1, -1) if size_with(views) <= free), "")
    raise InputError(
        f"training.views: the token banks need {decimal(needed)}, and {cache} has {decimal(free)} free. "
        f"Set training.views to {fits}live, or GCDBENCH_CACHE to a larger disk."
    )


def _warnings(specs: Sequence[RunSpec]) -> Iterator[str]:
    if any(masks_are_idle(spec) for spec in specs):
        yield (
            "With the FFN of one block replaced, masks cannot reach the class token: no primitives are trained "
            "for those runs, and K only counts units. Use two blocks to study K."
        )
    if not any(spec.trains for spec in specs):
        yield "No method here trains, so ffn, augmentation, trained_blocks and the training settings are unused."

"""Finds what a grid still lacks, and refuses what cannot work, before any of it starts."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from gcdbench.components.ffn.base import MaskParams
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.files import cache_folder, existing_ancestor, require_writable
from gcdbench.core.keys import key_of
from gcdbench.core.settings import flatten, short_name, telling_apart
from gcdbench.data.images import require_readable
from gcdbench.engine import hardware
from gcdbench.engine.resources import Resources, TrialSize
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.held_out import HeldOutOutputs
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.model import mask_params
from gcdbench.engine.views.bank import BankView
from gcdbench.grid.memory import peak_bytes
from gcdbench.grid.plan import Plan, PlannedRun
from gcdbench.grid.tasks import Task
from gcdbench.store.records import OutputFolder, row_settings

_ORDER = ("bank", "primitives", "training")


def make_plan(specs: list[RunSpec], out: Path, resources: Resources, *, fetch: bool) -> Plan:
    cache = cache_folder()
    require_writable(out, "results", "Choose another --out.")
    require_writable(cache, "caches", "Set GCDBENCH_CACHE to another folder.")
    bound = bind(specs, OutputFolder(out), cache, hardware.best_precision(resources))
    runs = list({run.key: run for run in bound}.values())

    seen: set[str] = set()
    missing = [(stage, run) for run in runs for stage in run.missing(seen)]
    stages = [stage for stage, _ in missing]
    _require_space(stages, cache)
    embedding = [run for stage, run in missing if isinstance(stage, Training | HeldOutOutputs)]
    inputs = _prepare(embedding, fetch=fetch)
    if any(run.training.backbone.fingerprint() != run.fingerprints["weights"] for run in embedding):
        return make_plan(specs, out, resources, fetch=fetch)  # keys hang on weights that only just came

    memory = max(peak_bytes(run.training, on_gpu=resources.gpus > 0) for run in runs)
    labels = _labels({run.key: run.identity for run in runs})
    training_labels = _labels(
        {run.training.key: {"dataset": run.identity["dataset"]} | run.training.identity for run in runs}
    )
    to_run = {stage.key for stage in stages}
    return Plan(
        out=out,
        runs=[
            PlannedRun(
                run.spec,
                run.key,
                labels[run.key],
                run.key not in to_run,
                key_of(row_settings(run.identity, run.fingerprints)),
                run.training.key,
            )
            for run in runs
        ],
        hashes=[run.key for run in bound],
        plugins={
            f"{kind} {own['name']}": own["code"]
            for run in runs
            for kind in registry.KINDS
            if "code" in (own := run.identity.get(kind, {}))
        },
        cache_bytes=sum(stage.bytes_needed for stage in stages),
        warnings=list(dict.fromkeys(_warnings(runs, memory, resources))),
        tasks=_tasks(missing, training_labels, out, cache, resources.trial_size(memory)),
        inputs=list(dict.fromkeys([*(path for spec in specs for path in spec.dataset.locations()), *inputs])),
    )


def _tasks(
    missing: Sequence[tuple[Stage, Evaluation]],
    labels: Mapping[str, str],
    out: Path,
    cache: Path,
    size: TrialSize,
) -> list[Task]:
    """Group the missing stages, each given with a run that needs it, under their leaders."""
    groups: defaultdict[str, list[tuple[Stage, Evaluation]]] = defaultdict(list)
    for stage, run in missing:
        groups[stage.scheduled_with.key].append((stage, run))
    group_of = {stage.key: stage.scheduled_with.key for stage, _ in missing}
    tasks = []
    for key, group in groups.items():
        stages = [stage for stage, _ in group]
        task = Task(
            key=key,
            kind=stages[0].scheduled_with.kind,
            label=labels.get(key) or str(stages[0].scheduled_with),
            stages=[stage.key for stage in stages],
            specs=list({run.key: run.spec.model_dump(mode="json") for _, run in group}.values()),
            needs=sorted({group_of.get(need.key, key) for stage in stages for need in stage.needs} - {key}),
            out=out,
            cache=cache,
            size=size,
        )
        tasks.append(task)
    return sorted(tasks, key=lambda task: _ORDER.index(task.kind))


def _prepare(runs: Sequence[Evaluation], *, fetch: bool) -> list[Path]:
    """Make sure of the runs' images and weights, and give some of their files."""
    files = []
    for split in {run.split for run in runs}:
        pictures = [
            *split.visible.images.pictures,
            *(split.held_out.images.pictures if split.held_out else ()),
        ]
        if fetch:
            require_readable(pictures)
        files += [each.source for each in (pictures[0], pictures[-1]) if isinstance(each.source, Path)]
    for backbone in {repr(run.spec.backbone): run.training.backbone for run in runs}.values():
        backbone.prepare(download=fetch)
        files += backbone.files()
    return files


def _labels(identities: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The method and the FFN, then what else tells each from the others of its method."""
    rows = {key: flatten(identity) for key, identity in identities.items()}
    telling = {
        method: telling_apart(row for row in rows.values() if row["method.name"] == method)
        for method in {row["method.name"] for row in rows.values()}
    }
    labels = {}
    for key, row in rows.items():
        method, ffn = row["method.name"], row.pop("ffn.name")
        words = [f"{short_name(path)}={row[path]}" for path in telling[method] if path in row]
        labels[key] = " ".join(
            [method, ffn, *words] if registry.get("method", method).trains else [method, *words]
        )
    # Runs on two copies of a dataset differ in no setting.
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label} {key}" for key, label in labels.items()}


def _require_space(stages: Sequence[Stage], cache: Path) -> None:
    begun = sum(
        path.stat().st_size
        for stage in stages
        if stage.checkpoint.exists()
        for path in stage.files
        if path.exists()
    )
    needed = sum(stage.bytes_needed for stage in stages)
    free = shutil.disk_usage(existing_ancestor(cache)).free + begun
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
        f"Set training.views to {fits}live, or GCDBENCH_CACHE to a larger disk, or see `gcdbench cache`."
    )


def _warnings(runs: Sequence[Evaluation], memory: int, resources: Resources) -> Iterator[str]:
    if memory > (most := max(node.memory for node in resources.fitting)):
        yield (
            f"A run may need {decimal(memory)} of memory, and there are {decimal(most)}. If it fails, lower "
            "training.batch_size or backbone.image_size."
        )
    specs = [run.spec for run in runs]
    for split, name in {run.split: run.spec.dataset.name for run in runs}.items():
        yield from (f"{name}: {warning}" for warning in split.warnings().values())
    if any(isinstance(spec.ffn, MaskParams) and not mask_params(spec) for spec in specs):
        yield (
            "With the FFN of one block replaced, masks cannot reach the class token: those runs train no "
            "primitives, and K only counts units. Use two blocks to study K."
        )
    if not any(spec.trains for spec in specs):
        yield "No method here trains, so ffn, augmentation, trained_blocks and training go unused."

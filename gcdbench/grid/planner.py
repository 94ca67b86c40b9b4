"""The planner. It finds the stages that a grid is missing, and refuses what cannot work before any starts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from gcdbench.config.spec import RunSpec
from gcdbench.core.files import cache_folder, require_writable
from gcdbench.core.keys import key_of
from gcdbench.data.images import require_readable
from gcdbench.engine import host
from gcdbench.engine.resources import Resources
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.chain import Splits, bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.held_out import HeldOutOutputs
from gcdbench.engine.stages.starts import require_sound_starts
from gcdbench.engine.stages.training import Training
from gcdbench.engine.views.arrays import ArrayStage
from gcdbench.grid import memory, space
from gcdbench.grid.earlier import EarlierRuns, explanation, is_switched_on, settings_key
from gcdbench.grid.failures import exits_as_errors
from gcdbench.grid.groups import Room, arrays_on_the_card, form_groups
from gcdbench.grid.plan import Plan, PlannedRun
from gcdbench.grid.tasks import Task, TaskStage
from gcdbench.grid.worker import is_shared
from gcdbench.results.labels import label_runs
from gcdbench.store.records import AskedRow, OutputFolder, row_settings

_Missing = list[tuple[Stage, Evaluation]]
"""Unfinished stages, upstream ones first, each with the first run that needs it."""


@exits_as_errors()
def make_plan(
    specs: list[RunSpec],
    out: Path,
    resources: Resources,
    *,
    fetch: bool,
    splits: Splits | None = None,
    together: int | None = None,
    in_parallel: bool = True,
    keep_results: bool = False,
) -> Plan:
    """Builds the stages of some runs, and groups the missing ones into tasks.

    Args:
        specs: The runs.
        out: The output folder.
        resources: The machines that will run the tasks.
        fetch: Whether to download missing weights and decode every image, as a dry run does not.
        splits: The splits that an earlier plan of the same command has loaded.
        together: The most runs in a group. By default only the memory limits it.
        in_parallel: Whether several trials run at once, as on Ray. Otherwise one has the whole machine.
        keep_results: Whether to take finished runs as done although their code has changed since.

    Raises:
        InputError: If a folder, the data, the weights, the disk space or the GPU would stop the grid.
    """
    cache_root, splits = cache_folder(), splits or Splits()
    require_writable(out, "results", "Choose another --out.")
    require_writable(cache_root, "caches", "Set GCDBENCH_CACHE to another folder.")
    earlier, keep_results = EarlierRuns(OutputFolder(out)), is_switched_on(keep_results)
    keeping = earlier.training_for if keep_results else lambda training, split: None
    bound = bind(specs, OutputFolder(out), cache_root, host.best_precision(resources), splits, keeping)
    runs = list({run.key: run for run in bound}.values())
    of_other_code = [(run, record) for run in runs if (record := earlier.run_for(run))]
    kept = {run.key: record for run, record in of_other_code if keep_results}

    main_bytes = max(memory.main_bytes([run.training], on_gpu=resources.gpus > 0) for run in runs)
    size = resources.trial_size(main_bytes)
    room = Room.of(resources, size, in_parallel=in_parallel)
    missing = _missing([run for run in runs if run.key not in kept])
    on_the_card = arrays_on_the_card(((stage, _training_of(stage, run)) for stage, run in missing), room)
    card_bytes = sum(stage.bytes_needed for stage, _ in missing if stage.key in on_the_card)
    missing = [(stage, run) for stage, run in missing if stage.key not in on_the_card]
    stages = [stage for stage, _ in missing]
    groups = form_groups([stage for stage in stages if isinstance(stage, Training)], room, together)
    if stages:
        resources.require_usable_gpus()
        space.require_space(stages, out, cache_root, room.bytes_on_disk(groups))
    embedding = [run for stage, run in missing if isinstance(stage, Training | HeldOutOutputs)]
    inputs = _prepare(embedding, fetch=fetch)
    if any(run.training.backbone.fingerprint() != run.fingerprints["weights"] for run in embedding):
        # The keys depend on weights that have only just been downloaded.
        options = {"in_parallel": in_parallel, "keep_results": keep_results}
        return make_plan(specs, out, resources, fetch=fetch, splits=splits, together=together, **options)

    to_run = {stage.key for stage in stages}
    dumps = {run.key: run.spec.model_dump(mode="json") for run in runs}
    labels, rows = (
        _labels(runs, dumps),
        {run.key: key_of(row_settings(run.identity, run.fingerprints)) for run in runs},
    )
    work: defaultdict[str, _Missing] = defaultdict(list)
    for stage, run in missing:
        work[stage.scheduled_with.key].append((stage, run))
    placing = {each.key: fields for group in groups for fields in [_placing(group, room)] for each in group}
    tasks = [
        _task(
            own,
            to_run,
            labels,
            out=out,
            cache=cache_root,
            size=size,
            kept_trainings=earlier.kept_trainings,
            **(placing.get(key) or _placing([_training_of(*own[0])], room)),
        )
        for key, own in work.items()
    ]
    warnings = [*_memory_warnings(runs, main_bytes, resources), *_run_warnings(runs, to_run)]
    warnings += [explanation(of_other_code, are_kept=keep_results)] if of_other_code else []
    warnings += resources.warnings(size) if in_parallel and tasks else []
    return Plan(
        out=out,
        notes=list(
            dict.fromkeys(line for each in dict.fromkeys(run.split for run in runs) for line in each.summary)
        ),
        runs=[
            PlannedRun(
                run.spec,
                kept[run.key].hash if run.key in kept else run.key,
                labels[run.key],
                run.key not in to_run,
                rows[run.key],
                kept[run.key].training if run.key in kept else run.training.key,
                settings_key(run.identity, run.fingerprints),
                run.key in kept or (any(each.is_kept for each in run.training.lineage()) and keep_results),
                tuple(each.key for each in _stages_of(run)),
            )
            for run in runs
        ],
        rows={
            rows[run.key]: AskedRow(
                identity=run.identity,
                fingerprints=run.fingerprints,
                spec=dumps[run.key],
                code=dict(run.code_today),
            )
            for run in runs
        },
        hashes=[kept[run.key].hash if run.key in kept else run.key for run in bound],
        plugins={name: digest for run in runs for name, digest in run.code_today.items() if " " in name},
        keep_results=keep_results,
        cache_bytes=space.cache_bytes(stages),
        output_bytes=space.output_bytes(stages),
        warnings=list(dict.fromkeys(warnings)),
        card_bytes=card_bytes,
        group_sizes=[len(group) for group in groups if len(group) > 1],
        tasks=_in_order(tasks),
        bound_runs={key: _runs_of(own) for key, own in work.items()},
        inputs=list(dict.fromkeys([*(path for spec in specs for path in spec.dataset.locations()), *inputs])),
        device=resources.device_name,
        precision=" and ".join(sorted({run.spec.training.precision for run in runs})),
        threads=size.threads,
        trial_size=size,
        trials_at_once=room.trials,
    )


def _missing(runs: Sequence[Evaluation]) -> _Missing:
    seen: set[str] = set()
    missing: dict[str, tuple[Stage, Evaluation]] = {}
    for run in runs:
        # A finished run does not need its training, which may have been deleted. A training that is there
        # is made again if it is damaged, or lacks the weights that are now to be kept.
        for last in (run.training, run) if run.training.result.exists() else (run,):
            missing |= {stage.key: (stage, run) for stage in last.missing(seen)}
    # A training that is made again may end with other weights, so all that reads it is looked at again.
    for run in (run for run in runs if run.training.key in missing):
        for stage in (stage for stage in run.needs if run.training in stage.needs):
            missing.setdefault(stage.key, (stage, run))
        missing[run.key] = missing.pop(run.key, (run, run))  # after its needs
    return list(missing.values())


def _runs_of(work: _Missing) -> list[Evaluation]:
    return list({run.key: run for _, run in work}.values())


def _training_of(stage: Stage, run: Evaluation) -> Training:
    """Returns the training whose memory a stage is planned with."""
    return stage if isinstance(stage, Training) else run.training


def _placing(group: Sequence[Training], room: Room) -> dict[str, Any]:
    """Returns the fields of `Task` that the members of a group have in common."""
    return {
        "group": group[0].key if len(group) > 1 else "",
        "reserved_bytes": memory.reserved_bytes(group),
        "spare_main_bytes": room.spare_main(group),
    }


def _task(work: _Missing, to_run: set[str], labels: Mapping[str, str], **placing: Any) -> Task:
    """Makes one task of the stages that are scheduled together."""
    main, runs = work[0][0].scheduled_with, _runs_of(work)
    label, shared = labels.get(main.key) or str(main), is_shared(main)
    # A parent's training may first be met through its child, but its log is that of its own run.
    own_runs = [stage for stage, _ in work if isinstance(stage, Evaluation)]
    log = main.key if shared else (own_runs or runs)[0].key
    return Task(
        key=main.key,
        kind=main.kind,
        label=label,
        shared=shared,
        stages={
            stage.key: TaskStage(
                label=labels[stage.key] if stage in own_runs else label,
                needs=list(dict.fromkeys(_unfinished_needs(stage, to_run))),
                log=stage.key if stage in own_runs else log,
            )
            for stage, _ in work
        },
        specs=[run.spec.model_dump(mode="json") for run in runs],
        **placing,
    )


def _unfinished_needs(stage: Stage, to_run: set[str]) -> Iterator[str]:
    """An array that stays on the GPU is made by its reader, which so takes over its needs."""
    for need in stage.needs:
        if need.key in to_run:
            yield need.key
        elif isinstance(need, ArrayStage):
            yield from _unfinished_needs(need, to_run)


def _in_order(tasks: Sequence[Task]) -> list[Task]:
    """Sorts tasks so that each follows those that it needs, with the shared ones as early as that allows."""
    by_key = {task.key: task for task in sorted(tasks, key=lambda task: not task.shared)}
    task_of = {stage: task.key for task in tasks for stage in task.stages}
    needs = {
        key: [
            task_of[need] for stage in task.stages.values() for need in stage.needs if need not in task.stages
        ]
        for key, task in by_key.items()
    }
    places, sorter, ordered = {key: place for place, key in enumerate(by_key)}, TopologicalSorter(needs), []
    sorter.prepare()
    while ready := sorted(sorter.get_ready(), key=places.__getitem__):
        ordered += [by_key[key] for key in ready]
        sorter.done(*ready)
    return sorted(ordered, key=lambda task: not task.shared)  # no shared stage needs a training


def _prepare(runs: Sequence[Evaluation], *, fetch: bool) -> list[Path]:
    """Checks the images and the weights of some runs, and returns a sample of their files."""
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
    require_sound_starts(runs)
    return files


def _labels(runs: Sequence[Evaluation], dumps: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Returns the label of each run and of its training, by their keys."""
    trainings = {
        run.training.key: ({"dataset": run.identity["dataset"]} | run.training.identity, dumps[run.key])
        for run in runs
        if not run.spec.continual
    }
    labels = label_runs({run.key: (run.identity, dumps[run.key]) for run in runs})
    of_stages = {
        each.key: f"{labels[run.key]}, stage {number}"
        for run in reversed(runs)  # a shared stage is named after the first run that needs it
        for number, each in enumerate(_stages_of(run))
    }
    return labels | label_runs(trainings) | of_stages


def _stages_of(run: Evaluation) -> list[Training]:
    """Returns the trainings of a continual run's stages, in order."""
    return [each for each in run.needs if isinstance(each, Training) and each.stage]


def _memory_warnings(runs: Sequence[Evaluation], main_bytes: int, resources: Resources) -> Iterator[str]:
    fix = "If it fails, lower training.batch_size or backbone.image_size"
    if main_bytes > (most := max(node.memory for node in resources.fitting)):
        yield f"A run may need {decimal(main_bytes)} of memory, and there are {decimal(most)}. {fix}."
    step_bytes = max(memory.step_bytes(run.training) for run in runs)
    if 0 < resources.gpu_memory < step_bytes:
        yield (
            f"A training step may need {decimal(step_bytes)} of GPU memory, and a trial has "
            f"{decimal(resources.gpu_memory)}. {fix}{', or raise --gpus-per-trial' * (resources.gpus < 1)}."
        )


def _run_warnings(runs: Sequence[Evaluation], to_run: set[str]) -> Iterator[str]:
    for split, name in {run.split: run.spec.dataset.name for run in runs}.items():
        yield from (f"{name}: {warning}" for warning in split.warnings().values())
    for run in runs:
        yield from run.training.warnings().values()
    if again := {run.training.key for run in runs if run.result.exists()} & to_run:
        yield (
            f"{len(again):,} of the trainings of finished runs will be repeated and scored again, because "
            "their files are damaged or gone, or because their weights were not kept and are now asked for."
        )
    if not any(run.spec.trains for run in runs):
        yield "No method here trains, so ffn, augmentation, trained_blocks and training go unused."

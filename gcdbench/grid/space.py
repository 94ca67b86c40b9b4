"""Forecasts the disk space that missing stages will take, and refuses a grid that cannot fit."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from gcdbench.core.errors import InputError
from gcdbench.core.files import existing_ancestor
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.views.bank import BankView

_BYTES_A_RECORD, _BYTES_AN_IMAGE, _BYTES_AN_EPOCH = 10_000, 64, 300
"""Rough sizes of a run's record, of a line of its assignments, and of a line of its history."""


def cache_bytes(stages: Sequence[Stage]) -> int:
    return sum(stage.bytes_needed for stage in stages)


def output_bytes(stages: Sequence[Stage]) -> int:
    records = sum(
        _BYTES_A_RECORD
        + _BYTES_AN_IMAGE * len(run.split.visible.images)
        + _BYTES_AN_EPOCH * run.spec.training.epochs
        for run in stages
        if isinstance(run, Evaluation)
    )
    return records + sum(stage.output_bytes for stage in stages)


def require_space(stages: Sequence[Stage], out: Path, cache: Path, resized_bytes: int) -> None:
    """Raises `InputError` unless the folders have room for the stages, and for some resized images."""
    out_disk, cache_disk = existing_ancestor(out), existing_ancestor(cache)
    begun = [path for stage in stages if stage.checkpoint.exists() for path in stage.files if path.exists()]
    for_cache = cache_bytes(stages) - sum(path.stat().st_size for path in begun)
    if for_cache > (free := shutil.disk_usage(cache_disk).free):
        raise InputError(
            f"training.views: the shared stages need {decimal(for_cache)}, and {cache} has {decimal(free)} "
            f"free. Set training.views to {_views_that_fit(stages, for_cache - free)}, or GCDBENCH_CACHE "
            "to a larger disk, or see `gcdbench cache`."
        )
    if resized_bytes and (for_cache := for_cache + resized_bytes) > free:
        raise InputError(
            f"GCDBENCH_CACHE: the resized images do not fit in main memory, so {cache} needs about "
            f"{decimal(for_cache)}, and it has {decimal(free)} free. Set it to a larger disk, or raise "
            "--cpus-per-trial to run fewer trials at once."
        )
    free, left = shutil.disk_usage(out_disk).free, ""
    if for_cache > 0 and out_disk.stat().st_dev == cache_disk.stat().st_dev:
        free, left = free - for_cache, f" once the cache has taken {decimal(for_cache)}"
    if (needed := output_bytes(stages)) > free:
        raise InputError(
            f"--out: the runs will keep about {decimal(needed)}, and {out} has {decimal(free)} free{left}. "
            "Set training.keep_weights to false, choose an --out on a larger disk, or run fewer at a time."
        )


def _views_that_fit(stages: Sequence[Stage], excess: int) -> str:
    """Returns the values of `training.views` that would save `excess` bytes, as words."""
    by_view: dict[int, int] = {}
    for stage in stages:
        # What is computed from a view, such as its masks, goes with it.
        view = max((each.view for each in (stage, *stage.needs) if isinstance(each, BankView)), default=0)
        by_view[view] = by_view.get(view, 0) + stage.bytes_needed
    for view in sorted(by_view, reverse=True):
        if (excess := excess - by_view[view]) <= 0 and view > 1:
            return f"{view} or live"
    return "live"

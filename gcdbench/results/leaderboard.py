"""Run records into one row a configuration, over its seeds."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gcdbench.files import csv_cell, write_text
from gcdbench.keys import key_of
from gcdbench.records import SUBSETS, RunRecord, row_settings
from gcdbench.results.runs import Runs
from gcdbench.settings import varying

FORMAT = 1

_ALWAYS_SHOWN = {
    "dataset": "dataset.name",
    "backbone": "backbone.name",
    "method": "method.name",
    "ffn": "ffn.name",
    "K": "ffn.K",
    "r": "ffn.r",
    "eta": "ffn.eta",
    "evaluator": "evaluator.name",
    "views": "training.views",
    "num_classes": "num_classes",
}
# Rows are ordered by score only where all of these agree.
_PROTOCOL = (
    "dataset.name",
    "fingerprint.data",
    "fingerprint.split",
    "backbone.name",
    "fingerprint.weights",
    "backbone.image_size",
    "training.views",
    "num_classes",
    "estimator.name",
)


def read_leaderboard(folders: Iterable[Path]) -> pd.DataFrame | None:
    """Damaged records are left out, and listed in `attrs`."""
    if not (runs := Runs.read(folders)).records:
        return None
    table = make_leaderboard(runs)
    table.attrs["damaged"] = runs.damaged
    return table


def make_leaderboard(runs: Runs) -> pd.DataFrame:
    groups: defaultdict[str, list[RunRecord]] = defaultdict(list)
    for record in sorted(runs.records.values(), key=lambda record: record.identity["seed"]):
        groups[key_of(_configuration(record))].append(record)

    def place(key: str) -> tuple[Any, ...]:
        settings = _configuration(groups[key][0])
        protocol = [str(settings.get(name, "")) for name in _PROTOCOL]
        return protocol, -statistics.fmean(each.scores.all if each.scores else 0 for each in groups[key]), key

    ordered = [groups[key] for key in sorted(groups, key=place)]
    configurations = [_configuration(group[0]) for group in ordered]
    metrics = list(dict.fromkeys(name for group in ordered for name in group[0].metrics))
    chosen = {path for settings in configurations for path in settings.get("selection.over", ())}
    told = {*_ALWAYS_SHOWN.values(), "selection.over", "selection.candidates"}
    others = sorted({*varying(configurations), *chosen} - told)
    rows = [
        {column: settings.get(name) for column, name in _ALWAYS_SHOWN.items()}
        | {"select": _how_chosen(settings)}
        | {name: settings.get(name) for name in others}
        | _summary(group, metrics, runs, runs.lacking[key_of(settings)])
        for settings, group in zip(configurations, ordered, strict=True)
    ]
    # As objects first, or a column of whole numbers with gaps would turn into fractions.
    table = pd.DataFrame(rows, dtype=object)
    measured = (*SUBSETS, "class_count", "class_count_error", *metrics)
    scores = {column: float for name in measured for column in (name, f"{name}_sd")}
    return table.astype(scores | dict.fromkeys(("seeds", "seeds_asked", "trained_parameters", "format"), int))


def write_csv(table: pd.DataFrame, path: Path) -> None:
    cells = table.astype(object).apply(lambda column: pd.Series(map(csv_cell, column), dtype=object))
    write_text(path, cells.rename(columns=csv_cell).to_csv(index=False, lineterminator="\n"))


def _configuration(record: RunRecord) -> dict[str, Any]:
    return row_settings(record.identity, record.fingerprints)


def _how_chosen(settings: Mapping[str, Any]) -> str | None:
    if over := settings.get("selection.over"):
        return f"validation: best of {settings['selection.candidates']} in {' '.join(over)}"
    return "candidate" if "validation.split_seed" in settings else None


def _over_seeds(name: str, values: Iterable[float | None]) -> dict[str, float | None]:
    known = [value for value in values if value is not None]
    return {
        name: round(statistics.fmean(known), 2) if known else None,
        f"{name}_sd": round(statistics.stdev(known), 2) if len(known) > 1 else None,
    }


def _summary(
    records: Sequence[RunRecord], metrics: Sequence[str], runs: Runs, lacking: int
) -> dict[str, Any]:
    summary: dict[str, Any] = {"seeds": len(records)}
    for subset in SUBSETS:
        summary |= _over_seeds(subset, (getattr(record.scores, subset, None) for record in records))
    summary |= _over_seeds("class_count", (record.class_count.value for record in records))
    summary["class_count_origin"] = records[0].class_count.origin
    summary |= _over_seeds("class_count_error", (record.class_count.error for record in records))
    for name in metrics:
        summary |= _over_seeds(name, (record.metrics.get(name) for record in records))
    warnings = {name for record in records for name in runs.warnings(record)} | (
        {"missing-seeds"} if lacking else set()
    )
    return summary | {
        "seeds_asked": len(records) + lacking,
        "trained_parameters": records[0].trained_parameters,
        "warnings": " ".join(sorted(warnings)),
        "format": FORMAT,
    }

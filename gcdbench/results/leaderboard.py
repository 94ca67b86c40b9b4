"""Run records into one row a configuration, over its seeds."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gcdbench.errors import DamagedError
from gcdbench.files import csv_cell, write_text
from gcdbench.keys import key_of
from gcdbench.records import SUBSETS, AskedRun, OutputFolder, RunRecord, row_settings
from gcdbench.results.status import asked_runs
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
    """A run that several folders hold counts once. Damaged records are left out, and listed in `attrs`."""
    records: dict[str, RunRecord] = {}
    asked: list[AskedRun] = []
    damaged = []
    for folder in map(OutputFolder, folders):
        asked += asked_runs(folder)
        for path in folder.records():
            try:
                record = RunRecord.read(path)
                records.setdefault(record.hash, record)
            except DamagedError:
                damaged.append(path)
            except FileNotFoundError:
                continue  # another command has just set it aside
    if not records:
        return None
    lacking = Counter({run.hash: run.row for run in asked if run.hash not in records}.values())
    table = make_leaderboard(records.values(), lacking)
    table.attrs["damaged"] = damaged
    return table


def make_leaderboard(records: Iterable[RunRecord], lacking: Mapping[str, int]) -> pd.DataFrame:
    """`lacking` counts, by a row's key, the seeds that were asked for and are not done."""
    groups: defaultdict[str, list[RunRecord]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.identity["seed"]):
        groups[key_of(_configuration(record))].append(record)

    def place(key: str) -> tuple[Any, ...]:
        settings = _configuration(groups[key][0])
        protocol = [str(settings.get(name, "")) for name in _PROTOCOL]
        return protocol, -statistics.fmean(each.scores.all if each.scores else 0 for each in groups[key]), key

    ordered = [groups[key] for key in sorted(groups, key=place)]
    configurations = [_configuration(group[0]) for group in ordered]
    metrics = list(dict.fromkeys(name for group in ordered for name in group[0].metrics))
    others = sorted(set(varying(configurations)) - set(_ALWAYS_SHOWN.values()))
    rows = [
        {column: settings.get(name) for column, name in _ALWAYS_SHOWN.items()}
        | {name: settings.get(name) for name in others}
        | _summary(group, metrics, lacking.get(key_of(settings), 0))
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


def _over_seeds(name: str, values: Iterable[float | None]) -> dict[str, float | None]:
    known = [value for value in values if value is not None]
    return {
        name: round(statistics.fmean(known), 2) if known else None,
        f"{name}_sd": round(statistics.stdev(known), 2) if len(known) > 1 else None,
    }


def _summary(records: Sequence[RunRecord], metrics: Sequence[str], lacking: int) -> dict[str, Any]:
    summary: dict[str, Any] = {"seeds": len(records)}
    for subset in SUBSETS:
        summary |= _over_seeds(subset, (getattr(record.scores, subset, None) for record in records))
    summary |= _over_seeds("class_count", (record.class_count.value for record in records))
    summary["class_count_origin"] = records[0].class_count.origin
    summary |= _over_seeds("class_count_error", (record.class_count.error for record in records))
    for name in metrics:
        summary |= _over_seeds(name, (record.metrics.get(name) for record in records))
    warnings = {name for record in records for name in record.warnings} | (
        {"missing-seeds"} if lacking else set()
    )
    return summary | {
        "seeds_asked": len(records) + lacking,
        "trained_parameters": records[0].trained_parameters,
        "warnings": " ".join(sorted(warnings)),
        "format": FORMAT,
    }

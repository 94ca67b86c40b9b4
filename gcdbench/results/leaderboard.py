"""Run records into one row a configuration, over its seeds."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from gcdbench.core.files import csv_cell, write_text
from gcdbench.core.settings import varying
from gcdbench.results.baselines import find_baselines
from gcdbench.results.rows import SHORT_NAMES, Row, rows_of
from gcdbench.results.runs import Runs
from gcdbench.results.significance import compare
from gcdbench.store.records import SUBSETS

FORMAT = 1
DIAGNOSTICS = ("entropy", "log_rank")
_DIFFERENCE = ("delta", "delta_low", "delta_high", "p_holm")


def difference_column(name: str, subset: str) -> str:
    return name if subset == "all" else f"{subset}_{name}"


class Leaderboard:
    def __init__(self, runs: Runs, baseline: Iterable[str] = ()) -> None:
        self.runs, self.rows = runs, rows_of(runs.records.values())
        self.baselines = find_baselines(self.rows, baseline)

    @cached_property
    def table(self) -> pd.DataFrame:
        """In the order of `rows`. Damaged records are left out, and listed in `attrs`."""
        metrics = list(dict.fromkeys(name for row in self.rows for name in row.records[0].metrics))
        chosen = {path for row in self.rows for path in row.settings.get("selection.over", ())}
        told = {*SHORT_NAMES.values(), "selection.over", "selection.candidates"}
        others = sorted({*varying(row.settings for row in self.rows), *chosen} - told)
        ranks, differences = self._ranks(), self._differences()
        cells = [
            {column: row.settings.get(name) for column, name in SHORT_NAMES.items()}
            | {"select": _how_chosen(row.settings)}
            | {name: row.settings.get(name) for name in others}
            | {"seeds": len(row.records)}
            | {
                name: each
                for subset in SUBSETS
                for name, each in _spread(subset, row.scores(subset).values()).items()
            }
            | {"rank": ranks.get(row)}
            | differences[row]
            | self._summary(row, metrics)
            for row in self.rows
        ]
        # As objects first, or a column of whole numbers with gaps would turn into fractions.
        table = pd.DataFrame(cells, dtype=object)
        measured = (*SUBSETS, "class_count", "class_count_error", *metrics, *DIAGNOSTICS)
        fractions = [
            *(column for name in measured for column in (name, f"{name}_sd")),
            *(difference_column(name, subset) for name in _DIFFERENCE for subset in SUBSETS),
            "seconds",
        ]
        whole = ("seeds", "seeds_asked", "trained_parameters", "format")
        table = table.astype(dict.fromkeys(fractions, float) | dict.fromkeys(whole, int))
        table.attrs["damaged"] = self.runs.damaged
        return table

    def _ranks(self) -> dict[Row, int]:
        """Within a protocol. Equal means share a rank, and a plugin's replaced code has none."""
        ranks: dict[Row, int] = {}
        for _, group in itertools.groupby(self.rows, key=lambda row: row.protocol):
            first_with: dict[float, int] = {}
            current = (row for row in group if row.records[0].hash not in self.runs.outdated)
            for place, row in enumerate(current, 1):
                if (mean := row.mean("all")) is not None:
                    ranks[row] = first_with.setdefault(round(mean, 9), place)
        return ranks

    def _differences(self) -> dict[Row, dict[str, Any]]:
        columns = [difference_column(name, subset) for subset in SUBSETS for name in _DIFFERENCE]
        cells: dict[Row, dict[str, Any]] = {
            row: dict.fromkeys(["baseline", "paired_seeds", *columns, "seeds_needed"]) for row in self.rows
        }
        for subset in SUBSETS:
            family = [_paired(row, baseline.row, subset) for row, baseline in self.baselines.items()]
            for (row, baseline), pairs, found in zip(
                self.baselines.items(), family, compare(family), strict=True
            ):
                p = None if found.p_holm is None else float(f"{found.p_holm:.4g}")
                values = (*map(_rounded, (found.delta, found.low, found.high)), p)
                cells[row] |= {
                    difference_column(name, subset): each
                    for name, each in zip(_DIFFERENCE, values, strict=True)
                }
                if subset == "all":
                    cells[row] |= {
                        "baseline": baseline.told,
                        "paired_seeds": len(pairs),
                        "seeds_needed": found.seeds_needed,
                    }
        return cells

    def _summary(self, row: Row, metrics: Sequence[str]) -> dict[str, Any]:
        records, lacking = row.records, self.runs.lacking[row.key]
        summary: dict[str, Any] = _spread("class_count", (record.class_count.value for record in records))
        summary["class_count_origin"] = records[0].class_count.origin
        summary |= _spread("class_count_error", (record.class_count.error for record in records))
        for name in metrics:
            summary |= _spread(name, (record.metrics.get(name) for record in records))
        for name in DIAGNOSTICS:
            summary |= _spread(name, (record.diagnostics.get(name) for record in records))
        warnings = {name for record in records for name in self.runs.warnings(record)}
        return summary | {
            "seeds_asked": len(records) + lacking,
            "trained_parameters": records[0].trained_parameters,
            "seconds": _spread("", (record.timings.get("training") for record in records))[""],
            "warnings": " ".join(sorted(warnings | ({"missing-seeds"} if lacking else set()))),
            "format": FORMAT,
        }


def write_csv(table: pd.DataFrame, path: Path) -> None:
    cells = table.astype(object).apply(lambda column: pd.Series(map(csv_cell, column), dtype=object))
    write_text(path, cells.rename(columns=csv_cell).to_csv(index=False, lineterminator="\n"))


def _how_chosen(settings: Mapping[str, Any]) -> str | None:
    if over := settings.get("selection.over"):
        return f"validation: best of {settings['selection.candidates']} in {' '.join(over)}"
    return "candidate" if "validation.split_seed" in settings else None


def _paired(row: Row, baseline: Row, subset: str) -> list[float]:
    theirs = baseline.scores(subset)
    return [score - theirs[seed] for seed, score in row.scores(subset).items() if seed in theirs]


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2) + 0.0  # no negative zero


def _spread(name: str, values: Iterable[float | None]) -> dict[str, float | None]:
    """The mean and the sample deviation. `statistics.stdev` works in fractions, which is slow."""
    known = [value for value in values if value is not None]
    mean = statistics.fmean(known) if known else None
    deviation = (
        math.dist(known, [mean or 0] * len(known)) / math.sqrt(len(known) - 1) if len(known) > 1 else None
    )
    return {name: _rounded(mean), f"{name}_sd": _rounded(deviation)}

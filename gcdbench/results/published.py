"""Scores from papers and their authors' repositories, to set beside measured ones."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd

from gcdbench.config.protocol import departures_from_the_papers
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS


@dataclass(frozen=True)
class Published:
    backbone: str
    scores: dict[str, float]
    source: str
    note: str
    """The source's own caveat, and how the measured row's protocol differs from the source's."""
    gap: float | None
    """The measured All minus the published one."""


def published_for(row: Row) -> list[Published]:
    """Returns the published scores of a row's dataset, method and FFN, on its backbone if there are any."""
    settings, mean = row.settings, row.mean("all")
    if (
        row.replaced
        or settings["addons"]
        or "validation.split_seed" in settings
        or settings.get("dataset.imbalance") not in (None, 1)
    ):
        return []
    entries = _entries()[settings["dataset.name"], settings["method.name"], settings["ffn.name"]]
    own = [entry for entry in entries if entry["backbone"] == settings["backbone.name"]]
    return [
        Published(
            entry["backbone"],
            {subset: float(entry[subset]) for subset in SUBSETS},
            entry["source"],
            "; ".join(filter(None, [entry["note"], _departures(row, entry["backbone"])])),
            None if mean is None else round(mean - float(entry["all"]), 2),
        )
        for entry in own or entries
    ]


def with_published(board: Leaderboard) -> pd.DataFrame:
    """Adds each published score below its measured row, in columns that no mean of `all` can include."""

    def lines() -> Iterator[dict[Any, Any]]:
        for row, measured in zip(board.rows, board.table.to_dict("records"), strict=True):
            yield {"origin": "measured"} | measured
            for each in published_for(row):
                names = {name: measured[name] for name in ("dataset", "method", "ffn", "protocol", "format")}
                scores = {f"published_{subset}": score for subset, score in each.scores.items()}
                yield (
                    names
                    | scores
                    | {
                        "origin": "published",
                        "backbone": each.backbone,
                        "gap": each.gap,
                        "source": each.source,
                        "note": each.note,
                    }
                )

    numbers = [*(f"published_{subset}" for subset in SUBSETS), "gap"]
    columns = ["origin", *board.table.columns, *numbers, "source", "note"]
    table = pd.DataFrame([dict.fromkeys(columns) | line for line in lines()], dtype=object)
    table = table.astype(dict.fromkeys([*board.table.select_dtypes(float).columns, *numbers], float))
    table.attrs = board.table.attrs
    return table


@cache
def _entries() -> defaultdict[tuple[str, str, str], list[dict[str, str]]]:
    entries = defaultdict(list)
    for entry in csv.DictReader(
        files("gcdbench.results").joinpath("published.csv").read_text("utf-8").splitlines()
    ):
        entries[entry["dataset"], entry["method"], entry["ffn"]].append(entry)
    return entries


def _departures(row: Row, backbone: str) -> str:
    parts = ["backbone"] * (row.settings["backbone.name"] != backbone)
    parts += ["split"] * ("non-reference" in row.warnings) + departures_from_the_papers(row.settings)
    named = ", ".join(dict.fromkeys(parts)).replace("_", " ")
    return f"not comparable, as the measured row differs in {named}" if named else ""

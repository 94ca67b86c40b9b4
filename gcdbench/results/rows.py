"""A leaderboard's row: one configuration with its runs."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gcdbench.core.keys import canonical, key_of
from gcdbench.store.records import RunRecord, row_settings

PROTOCOL = (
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
"""Rows rank against each other only where all of these agree."""

SHORT_NAMES = {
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
"""The settings that every leaderboard has, by their column."""


@dataclass(frozen=True, eq=False)
class Row:
    key: str
    settings: dict[str, Any]
    """By dotted name, with the fingerprints."""
    records: list[RunRecord]
    """By seed."""

    @cached_property
    def protocol(self) -> tuple[str, ...]:
        return tuple(str(self.settings.get(name, "")) for name in PROTOCOL)

    @cached_property
    def tuned(self) -> set[str]:
        """The settings that validation chose, with a parent's that follow them."""
        over = self.settings.get("selection.over", ())
        return {*over, *(f"method.parent.{path}" for path in over)}

    @property
    def trains(self) -> bool:
        return "training.epochs" in self.settings

    def scores(self, subset: str) -> dict[int, float]:
        found = {record.identity["seed"]: getattr(record.scores, subset, None) for record in self.records}
        return {seed: score for seed, score in found.items() if score is not None}

    def mean(self, subset: str) -> float | None:
        return statistics.fmean(scores.values()) if (scores := self.scores(subset)) else None


def rows_of(records: Iterable[RunRecord]) -> list[Row]:
    """By protocol and then from the best. The order of the records plays no part."""
    groups: defaultdict[str, list[RunRecord]] = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.identity["seed"], record.hash)):
        groups[canonical([record.identity | {"seed": 0}, record.fingerprints])].append(record)
    rows = []
    for group in groups.values():
        settings = row_settings(group[0].identity, group[0].fingerprints)
        rows.append(Row(key_of(settings), settings, group))
    return sorted(rows, key=lambda row: (row.protocol, -round(row.mean("all") or 0, 9), row.key))

"""A leaderboard's row: one configuration with its runs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gcdbench.config.protocol import Protocol
from gcdbench.results.described import Described
from gcdbench.store.records import RunRecord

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

PRECISION = "training.precision"

RunKey = tuple[tuple[str, ...], int]
"""Identifies a run within its row: its values of the pooled settings, if any, and its seed."""


@dataclass(frozen=True, eq=False)
class Row(Described):
    key: str
    records: Sequence[RunRecord]
    """The finished runs, in the order of their seeds. Empty if every seed failed."""
    missing: frozenset[str] = frozenset()
    """The hashes of the runs that were requested and are not finished."""
    kept: int = 0
    """The number of its runs that other code made, and that `--keep-results` took as done."""
    has_earlier_code: bool = False
    """Whether a later plan, for other settings, had another revision of its code."""
    replaced: Sequence[str] = ()
    """The warnings that say how newer work replaced this row."""
    baseline: Sequence[str] = ()
    """The `KEY=VALUE` conditions that the row's config gives as its baseline."""
    pooled: Sequence[str] = ()
    """The settings over which several configurations were merged into this row."""
    pooled_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each run's values of those settings, by its hash."""
    lacks_pooled_values: bool = False

    @cached_property
    def protocol(self) -> Protocol:
        return Protocol.of(self.settings)

    @cached_property
    def warnings(self) -> list[str]:
        own = {
            "missing-seeds": self.missing,
            "partial-pool": self.lacks_pooled_values,
            "mixed-precision": " " in self.settings.get(PRECISION, ""),
            "imported": self.is_imported,
            "kept": self.kept,
            "earlier-code": self.has_earlier_code,
        }
        of_runs = (name for record in self.records for name in record.warnings)
        return sorted({*of_runs, *self.replaced, *(name for name, applies in own.items() if applies)})

    def scores(self, subset: str) -> dict[RunKey, float]:
        """Each run's value of one of the three scores, or of a metric."""
        return {
            (self.pooled_values.get(record.hash, ()), record.identity["seed"]): score
            for record in self.records
            if (score := getattr(record.scores, subset, record.metrics.get(subset))) is not None
        }

    def mean(self, subset: str) -> float | None:
        return self.mean_of(lambda record: getattr(record.scores, subset, None))

    def mean_of(self, measure: Callable[[RunRecord], float | None]) -> float | None:
        """Averages over the runs. Pooled values count equally, however many seeds each of them has."""
        found = defaultdict(list)
        for record in self.records:
            if (value := measure(record)) is not None:
                found[self.pooled_values.get(record.hash)].append(value)
        return statistics.fmean(map(statistics.fmean, found.values())) if found else None


def column_of(path: str) -> str:
    """The name of a setting's column in the CSV."""
    return next((column for column, own in SHORT_NAMES.items() if own == path), path)

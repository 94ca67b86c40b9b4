"""Tests whether the difference between two configurations is larger than their noise."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gcdbench.results.rows import RunKey

ALPHA, POWER, EFFECT = 0.05, 0.8, 1.0
"""The tests' level. `seeds_needed` is for detecting a true gain of EFFECT points with this POWER."""
_NO_SPREAD = 1e-9
_MOST_SEEDS = 2**20


class Pairs(NamedTuple):
    """The paired differences between two rows."""

    differences: list[float]
    """One for each unit of the test."""
    runs: int
    by_seed: bool
    """Whether the unit is a seed. Otherwise it is a value of the pooled settings, such as a split."""
    left_out: int = 0
    """The runs of either row that are in no unit."""


def paired(ours: Mapping[RunKey, float], theirs: Mapping[RunKey, float]) -> Pairs:
    """Pairs two rows' runs, and reduces their differences to independent units.

    Runs on one split share whatever that split favours, so all of a row's are averaged into one unit.
    Counting them separately would call too many differences significant. If only one row is pooled, the
    unit is the seed.
    """
    swapped = not any(values for values, _ in ours) and any(values for values, _ in theirs)
    wider, other = (theirs, ours) if swapped else (ours, theirs)
    differences = {
        (values, seed): -(score - match) if swapped else score - match
        for (values, seed), score in wider.items()
        if (match := other.get((values, seed), other.get(((), seed)))) is not None
    }
    shared = {values for values, _ in ours} & {values for values, _ in theirs}
    if len(shared) > 1:
        splits = [_mean_at(ours, values) - _mean_at(theirs, values) for values in sorted(shared)]
        return Pairs(splits, len(differences), by_seed=False)
    units = defaultdict(list)
    for (_, seed), difference in differences.items():
        units[seed].append(difference)
    left_out = len(wider) - len(differences) + sum(seed not in units for _, seed in other)
    return Pairs(list(map(statistics.fmean, units.values())), len(differences), True, left_out)


def _mean_at(scores: Mapping[RunKey, float], values: tuple[str, ...]) -> float:
    return statistics.fmean(score for (own, _), score in scores.items() if own == values)


@dataclass
class Difference:
    """A mean difference with its 95% interval and its corrected p-value."""

    delta: float | None = None
    low: float | None = None
    high: float | None = None
    p_holm: float | None = None
    seeds_needed: int | None = None


def compare(family: Sequence[Sequence[float]]) -> list[Difference]:
    """Runs a paired t-test on each comparison's differences, with Holm's correction over all of them.

    One difference gives no interval. Neither do identical differences, which are not real replicates.
    """
    results = [Difference(float(np.mean(each)) if len(each) else None) for each in family]
    by_size: defaultdict[int, list[int]] = defaultdict(list)
    for place, differences in enumerate(family):
        if len(differences) > 1 and max(differences) - min(differences) > _NO_SPREAD:
            by_size[len(differences)].append(place)
    if not by_size:
        return results
    from scipy.stats import ttest_1samp
    from statsmodels.stats.multitest import multipletests

    p_values: dict[int, float] = {}
    for places in by_size.values():
        table = np.array([family[place] for place in places])
        test, needed = ttest_1samp(table, 0, axis=1), seeds_needed(table.std(axis=1, ddof=1))
        lows, highs = test.confidence_interval(1 - ALPHA)
        for place, low, high, seeds in zip(
            places, lows.tolist(), highs.tolist(), needed.tolist(), strict=True
        ):
            results[place].low, results[place].high, results[place].seeds_needed = low, high, seeds
        p_values.update(zip(places, test.pvalue, strict=True))
    for place, p in zip(
        p_values, multipletests(list(p_values.values()), method="holm")[1].tolist(), strict=True
    ):
        results[place].p_holm = p
    return results


def seeds_needed(deviations: NDArray[np.float64]) -> NDArray[np.int64]:
    """Returns the fewest units that a two-sided paired t-test needs, for each standard deviation."""
    from scipy.stats import nct, t

    too_few, enough = np.full(len(deviations), 1), np.full(len(deviations), _MOST_SEEDS)
    while (enough - too_few > 1).any():
        seeds = (too_few + enough + 1) // 2
        # Beyond this shift the power is 1 even with two seeds, and SciPy's series is slow.
        shift = np.minimum(np.sqrt(seeds) * EFFECT / deviations, 50)
        reached = nct.sf(t.isf(ALPHA / 2, seeds - 1), seeds - 1, shift) >= POWER
        too_few, enough = np.where(reached, too_few, seeds), np.where(reached, seeds, enough)
    return enough

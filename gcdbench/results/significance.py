"""Whether a difference between two configurations is more than their seeds' noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ALPHA, POWER, EFFECT = 0.05, 0.8, 1.0
"""`seeds_needed` is for finding a true gain of EFFECT points with this POWER, at level ALPHA."""
_NO_SPREAD = 1e-9
_MOST_SEEDS = 2**20


@dataclass
class Difference:
    delta: float | None = None
    low: float | None = None
    high: float | None = None
    p_holm: float | None = None
    seeds_needed: int | None = None


def compare(family: Sequence[Sequence[float]]) -> list[Difference]:
    """Paired t-tests, each on one comparison's differences by seed, with Holm's correction over them all.

    One seed gives no interval. Nor do seeds that all give the same difference: they are no replicates.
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
    """The fewest for one two-sided paired t-test, if the differences have these deviations."""
    from scipy.stats import nct, t

    too_few, enough = np.full(len(deviations), 1), np.full(len(deviations), _MOST_SEEDS)
    while (enough - too_few > 1).any():
        seeds = (too_few + enough + 1) // 2
        # Beyond this shift the power is 1 even with two seeds, and SciPy's series is slow.
        shift = np.minimum(np.sqrt(seeds) * EFFECT / deviations, 50)
        reached = nct.sf(t.isf(ALPHA / 2, seeds - 1), seeds - 1, shift) >= POWER
        too_few, enough = np.where(reached, too_few, seeds), np.where(reached, seeds, enough)
    return enough

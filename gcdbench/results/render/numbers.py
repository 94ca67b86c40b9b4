"""Formats a leaderboard's numbers. Every format rounds the CSV's value here, so that all agree."""

import math
from collections.abc import Mapping
from typing import Any

from gcdbench.results.leaderboard import difference_column
from gcdbench.results.significance import ALPHA

Line = Mapping[Any, Any]
"""One row of the leaderboard's table, by column."""
FEWER_PAIRS = "Δ covers only the seeds that both rows have, so it is not the difference of their means"


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def points(value: float) -> str:
    return f"{value:.1f}"


def signed(value: float) -> str:
    return f"{value:+z.1f}"


def score_text(line: Line, column: str) -> str:
    """Gives a mean and its deviation, such as `72.8 ± 0.7`."""
    if is_missing(line.get(column)):
        return ""
    mean, spread = line[column], line[f"{column}_sd"]
    return points(mean) + ("" if is_missing(spread) else f" ± {points(spread)}")


def difference_text(line: Line, subset: str) -> str:
    """Gives a difference and its interval, such as `+0.7 [-1.1, +2.4]`."""
    delta, low, high = (
        line[difference_column(name, subset)] for name in ("delta", "delta_low", "delta_high")
    )
    if is_missing(delta):
        return ""
    return signed(delta) + ("" if is_missing(low) else f" [{signed(low)}, {signed(high)}]")


def p_text(line: Line, subset: str) -> str:
    if is_missing(p := line[difference_column("p_holm", subset)]):
        return ""
    return ("<0.001" if p < 0.001 else f"{p:.3f}") + "*" * is_significant(line, subset)


def is_significant(line: Line, subset: str) -> bool:
    return not is_missing(p := line[difference_column("p_holm", subset)]) and p < ALPHA

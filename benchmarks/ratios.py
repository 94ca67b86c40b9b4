"""The speed targets, from whichever measurements were taken."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

STEPS_AN_IMAGE = 200 / 128
"""In 200 epochs."""
VIEWS = 8


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    turns: Sequence[float] = ()
    """The seconds of each turn, if it was measured in turns with other work."""


def ratios(measured: Mapping[str, Measured]) -> list[dict[str, Any]]:
    def of(first: str, second: str, what: str = "seconds") -> Callable[[], float]:
        return lambda: getattr(measured[first], what) / max(getattr(measured[second], what), 1e-3)

    def by_turn(first: str, second: str) -> Callable[[], list[float]]:
        return lambda: [a / b for a, b in zip(measured[first].turns, measured[second].turns, strict=True)]

    def first_run() -> float:
        """Both sides are extrapolated, for one image. Each ends with a pass over the centre crops."""
        plain = measured["plain step"].seconds * (STEPS_AN_IMAGE + 1 / 256)
        ours = measured["step of a whole run"].seconds * (STEPS_AN_IMAGE + 1 / 256)
        return plain / (ours + (VIEWS + 1) * measured["bank, a view of an image"].seconds)

    targets: list[tuple[str, Callable[[], Any], str, float]] = [
        ("speed-up: step, one block, bank", by_turn("plain step", "bank step"), ">=", 300),
        ("speed-up: that step in a whole run", by_turn("plain step", "step of a whole run"), ">=", 300),
        ("speed-up: first run of 200 epochs", first_run, ">=", 80),
        (
            "speed-up: step, two blocks, bank",
            by_turn("plain step, two blocks", "bank step, two blocks"),
            ">=",
            12,
        ),
        ("speed-up: consensus step", by_turn("plain step, two blocks", "consensus step"), ">=", 10),
        (
            "speed-up: consensus step, fitted",
            by_turn("plain step, two blocks", "consensus step, fitted"),
            ">=",
            10,
        ),
        ("speed-up: step, live views", by_turn("plain step", "live step"), ">=", 3),
        ("time: consensus over standard", by_turn("consensus step", "bank step, two blocks"), "<=", 1.5),
        ("time: ss-kmeans over scikit-learn", of("ss-kmeans", "scikit-learn k-means"), "<=", 1),
        ("time: balanced over ss-kmeans", of("balanced-ss-kmeans", "ss-kmeans"), "<=", 3),
        ("speed-up: Ward over SciPy", of("SciPy Ward", "Ward"), ">=", 3),
        ("memory: Ward over SciPy", of("Ward", "SciPy Ward", "gigabytes"), "<=", 0.1),
        ("time: grid over the same without Ray", by_turn("grid on Ray", "grid without Ray"), "<=", 1.1),
        ("GB: Ward on 127,000 rows", lambda: measured["Ward, 127,000 x 768"].gigabytes, "<=", 4),
        ("seconds: --help", lambda: measured["--help"].seconds, "<=", 0.5),
        (
            "seconds: leaderboard of 10,000 records",
            lambda: measured["leaderboard of 10,000 records"].seconds,
            "<=",
            10,
        ),
        ("seconds: dry run of 1,000 specs", lambda: measured["dry run of 1,000 specs"].seconds, "<=", 5),
    ]
    found = []
    for work, compute, sign, target in targets:
        try:
            values = compute()
        except KeyError:
            continue  # one of its sides was not selected
        ratio = statistics.median(values) if isinstance(values, list) else values
        spread = {"range": [min(values), max(values)]} if isinstance(values, list) else {}
        met = ratio >= target if sign == ">=" else ratio <= target
        found.append({"work": work, "ratio": ratio, "target": f"{sign} {target}", "met": met} | spread)
    return found

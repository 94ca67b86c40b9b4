"""The speed targets, from whichever measurements were taken."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_MILLISECONDS_ON_AN_H100 = {
    "live step": 20,
    "live step, each of 12": 3.3,
    "bank step": 2,
    "bank step, two blocks, standard": 9,
    "bank step, two blocks, moe": 13,
    "bank step, two blocks, consensus": 20,
    "primitives step": 1.5,
}


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    turns: Sequence[float] = ()
    """The seconds of each turn, if it was measured in turns with other work."""


def ratios(measured: Mapping[str, Measured], *, on_gpu: bool) -> list[dict[str, Any]]:
    def of(first: str, second: str, what: str = "seconds") -> Callable[[], float]:
        return lambda: getattr(measured[first], what) / max(getattr(measured[second], what), 1e-3)

    def by_turn(first: str, second: str) -> Callable[[], list[float]]:
        return lambda: [a / b for a, b in zip(measured[first].turns, measured[second].turns, strict=True)]

    targets: list[tuple[str, Callable[[], Any], str, float]] = [
        ("speed-up: one live run", by_turn("plain step", "live step"), ">=", 2),
        ("speed-up: each of 12 live runs", by_turn("plain step", "live step, each of 12"), ">=", 12),
        ("speed-up: 8 live runs together over apart", by_turn("live step", "live step, each of 8"), ">=", 5),
        *(
            (f"ms: {name}", lambda name=name: 1000 * measured[name].seconds, "<=", target)
            for name, target in _MILLISECONDS_ON_AN_H100.items()
            if on_gpu
        ),
        (
            "GB: 12 live runs of CUB's size",
            lambda: measured["12 live runs of CUB's size"].gigabytes,
            "<=",
            24,
        ),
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

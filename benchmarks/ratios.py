"""The speed targets, from whichever measurements were taken."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

STEPS_AN_IMAGE = 200 / 128
"""In 200 epochs."""
VIEWS = 8


class Measured(NamedTuple):
    seconds: float
    gigabytes: float


def ratios(measured: Mapping[str, Measured]) -> list[dict[str, Any]]:
    def of(first: str, second: str, what: str = "seconds") -> Callable[[], float]:
        return lambda: getattr(measured[first], what) / max(getattr(measured[second], what), 1e-3)

    def whole_run(stored_views: int) -> Callable[[], float]:
        """Both sides are extrapolated, for one image. Each ends with a pass over the centre crops."""

        def ratio() -> float:
            plain = measured["plain step"].seconds * (STEPS_AN_IMAGE + 1 / 256)
            ours = measured["bank step"].seconds * (STEPS_AN_IMAGE + 1 / 256)
            return plain / (ours + stored_views * measured["bank, a view of an image"].seconds)

        return ratio

    targets = [
        ("speed-up: step, one block, bank", of("plain step", "bank step"), ">=", 300),
        ("speed-up: first run of 200 epochs", whole_run(VIEWS + 1), ">=", 80),
        ("speed-up: later runs", whole_run(0), ">=", 300),
        ("speed-up: step, two blocks, bank", of("plain step, two blocks", "bank step, two blocks"), ">=", 10),
        ("speed-up: step, live views", of("plain step", "live step"), ">=", 3),
        ("time: consensus over standard", of("consensus step", "bank step, two blocks"), "<=", 1.5),
        ("time: ss-kmeans over scikit-learn", of("ss-kmeans", "scikit-learn k-means"), "<=", 1),
        ("time: balanced over ss-kmeans", of("balanced-ss-kmeans", "ss-kmeans"), "<=", 3),
        ("speed-up: Ward over SciPy", of("SciPy Ward", "Ward"), ">=", 3),
        ("memory: Ward over SciPy", of("Ward", "SciPy Ward", "gigabytes"), "<=", 0.1),
        ("time: grid over the same without Ray", of("grid on Ray", "grid without Ray"), "<=", 1.1),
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
            ratio = compute()
        except KeyError:
            continue  # one of its sides was not selected
        met = ratio >= target if sign == ">=" else ratio <= target
        found.append({"work": work, "ratio": ratio, "target": f"{sign} {target}", "met": met})
    return found

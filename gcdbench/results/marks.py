"""The warnings that a leaderboard's row can carry, and what each one means."""

import itertools
import string
from collections.abc import Iterator

from gcdbench.data.report import DATA_WARNINGS
from gcdbench.store.migrate import RETIRED_WARNINGS

MEANINGS = {
    "missing-seeds": "some requested seeds failed or have not run",
    "partial-pool": "it lacks some of the pooled values that other rows have",
    "mixed-precision": "its seeds ran at different precisions",
    "collapsed": "not ranked, as its features are ruined or its predictions fill far too few clusters",
    "uniform-masks": "the primitive masks are almost uniform",
    "no-primitives": "with one block replaced, the masks cannot reach the class token",
    "poor-fit": "the fitted units reproduce the pretrained features badly",
    "unreached": "a loss term or an optimiser was never used in training",
    "idle-optimiser": "an optimiser never took a step",
    "no-gradient": "some trainable weights got no gradient",
    "imported": "made by another program, and only scored here",
    "unknown-images": "its file also has images that are not in the split",
    "kept": "has results of earlier code, which --keep-results took as done",
    "earlier-code": "made before the code was last changed, and not run again",
    "old-code": "replaced, as it was run again with edited code",
    "old-version": "replaced, as it was run again with another version",
    "old-data": "replaced, as the data or a file changed and was run again",
    "old-selection": "replaced by the winner of a later select or search",
    "mixed-code": "not ranked, as no plan says which of its code's revisions is the latest",
    "non-reference": "not the benchmark's reference split, so not comparable with papers",
    "left-out": "unreadable images, or images with two labels, were skipped",
    **RETIRED_WARNINGS,
}


def meaning(warning: str) -> str:
    return MEANINGS.get(warning, "see the run's record")


def has_own_warning(warnings: list[str]) -> bool:
    """Tells whether a figure flags a row. A warning about the data or the row's origin does not count."""
    return not set(warnings) <= {*DATA_WARNINGS, "imported", "kept", "earlier-code"}


def letters() -> Iterator[str]:
    """Yields the marks a, b, c and so on, and then aa."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))

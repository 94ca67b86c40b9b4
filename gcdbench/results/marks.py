"""The warnings that a leaderboard's row can carry, and what each one means."""

from gcdbench.data.report import DATA_WARNINGS

MEANINGS = {
    "missing-seeds": "some requested seeds failed or have not run",
    "partial-pool": "it lacks some of the pooled values that other rows have",
    "collapsed": "the predictions fill far fewer clusters than there are classes",
    "uniform-masks": "the primitive masks are almost uniform",
    "no-primitives": "with one block replaced, the masks cannot reach the class token",
    "poor-fit": "the fitted units reproduce the pretrained features badly",
    "unreached": "a loss term or an optimiser was never used in training",
    "idle-optimiser": "an optimiser never took a step",
    "no-gradient": "some trainable weights got no gradient",
    "imported": "made by another program, and only scored here",
    "unknown-images": "its file also has images that are not in the split",
    "old-code": "replaced, as the code was edited and run again",
    "old-version": "replaced by runs of another version of a component",
    "old-data": "replaced, as the data or a file changed and was run again",
    "old-selection": "replaced by the winner of a later select or search",
    "mixed-code": "not ranked, as no plan says which of its code's revisions is the latest",
    "non-reference": "not the benchmark's reference split, so not comparable with papers",
    "left-out": "unreadable images were skipped",
    "duplicates": "some images are copies of others",
    "doubtful-class": "a class name looks like a marker for unlabelled images",
    "encoding": "the table's text encoding had to be guessed",
}


def meaning(warning: str) -> str:
    return MEANINGS.get(warning, "see the run's record")


def may_be_best(warnings: list[str]) -> bool:
    """Tells whether a row may be highlighted as the best.

    A warning about the data applies to all rows alike, so it does not count. Nor does being imported.
    """
    return set(warnings) <= {*DATA_WARNINGS, "imported"}

"""Plots the accuracy of continual runs from stage to stage."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.ticker import MaxNLocator

from gcdbench.report.figures import Plot, in_parts, legend_below, panels, wrapped
from gcdbench.report.plots import Plots
from gcdbench.results.continual import PARTS, stage_column
from gcdbench.results.rows import Row

_MOST_LINES = 10


def stage_plots(plots: Plots) -> Iterator[Plot]:
    """Yields the figures of each continual protocol."""
    groups = (
        [row for row in plots.rows if row in members and row.records[0].stages]
        for members in plots.board.groups.values()
    )
    figures = (own for rows in groups for own in in_parts(rows, _MOST_LINES, partial(_plot, plots)))
    for number, plot in enumerate(figures, 1):
        yield plot._replace(name="stages" + f"-{number}" * (number > 1))


def _plot(plots: Plots, shown: Sequence[Row]) -> Plot:
    board = plots.board
    stages, labels = np.arange(len(shown[0].records[0].stages)), board.labels(shown)
    figure, grid = panels(2, 2, 2.9, sharex=True, sharey=True)
    for ax, part in zip(grid.flat, PARTS, strict=True):
        # In stage 0 all classes are initial, and none is old or new.
        own = stages if part in ("all", "initial") else stages[1:]
        columns = [stage_column(stage, part if stage else "all") for stage in own]
        means, deviations = np.stack([plots.means(shown, column) for column in columns], axis=-1)
        for place, row in enumerate(shown):
            name = wrapped(plots.name(row, labels[row]), 60)
            ax.plot(own, means[place], ".-", color=f"C{place}", label=name)
            band = means[place] - deviations[place], means[place] + deviations[place]
            ax.fill_between(own, *band, color=f"C{place}", alpha=0.15, linewidth=0)
        ax.set(title=part.title())
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for first, last in zip(grid[:, 0], grid[-1], strict=True):
        first.set_ylabel("accuracy (%)")
        last.set_xlabel("stage")
    legend_below(grid[0, 0])
    caption = (
        f"{board.headings[board.home[shown[0]]]}. Each point is the accuracy on the test images after a "
        "stage, and the band is one standard deviation over seeds. Old has the classes of all earlier "
        "stages, New those that have just arrived, and Initial those of stage 0."
    )
    return Plot("stages", "Accuracy by stage", caption + plots.notes(shown), figure)

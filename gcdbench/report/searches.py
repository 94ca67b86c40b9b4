"""The figures of searches: each trial's validation score against each searched setting."""

from collections.abc import Iterator
from contextlib import suppress

from gcdbench.core.errors import DamagedError
from gcdbench.report.figures import Plot, legend_below, panels, wrapped
from gcdbench.report.plots import Plots
from gcdbench.results.labels import symbol
from gcdbench.store.records import OutputFolder, SearchRecord

_CAPTION = (
    "Each point is one trial on the validation problem. A stopped trial has the score of an early epoch, "
    "and could not win."
)


def search_plots(folder: OutputFolder, plots: Plots) -> Iterator[Plot]:
    """Yields one figure for each row that a search chose, if the folder still has that search's record."""
    for row in plots.rows:
        selection = row.records[0].spec.get("selection") or {}
        if key := selection.get("search_key"):
            with suppress(FileNotFoundError, DamagedError):
                yield _plot(key, plots.name(row), SearchRecord.read(folder.validation.search(key)))


def _plot(key: str, name: str, search: SearchRecord) -> Plot:
    figure, axes = panels(len(search.space), 1, 0.3 + 1.2 * len(search.space), sharey=True)
    for (ax,), (path, distribution) in zip(axes, search.space.items(), strict=True):
        choices = sorted({trial.values[path] for trial in search.trials}, key=_numbers_first)
        for state, label, fill in (
            ("done", "trained to the end", "C0"),
            ("stopped", "stopped early", "white"),
        ):
            trials = [trial for trial in search.trials if trial.state == state]
            values = [trial.values[path] for trial in trials]
            places = list(map(choices.index, values)) if distribution == "choice" else values
            scores = [trial.curve[-1][1] for trial in trials]
            ax.plot(places, scores, "o", color="C0", markerfacecolor=fill, label=label if trials else None)
        if distribution == "choice":
            ax.set_xticks(range(len(choices)), [wrapped(str(each), 12) for each in choices])
        elif distribution == "loguniform":
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter(
                "{x:g}"
            )  # the default is a formula, which these figures do not parse
            ax.xaxis.set_minor_formatter("")
        ax.set(xlabel=wrapped(symbol(path)), ylabel="Validation All (%)")
    legend_below(axes[0, 0])
    return Plot(f"search-{key}", f"The search of {name}", _CAPTION, figure)


def _numbers_first(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))

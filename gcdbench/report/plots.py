"""The figures that need only the records: differences, training curves and diagnostics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gcdbench.report.figures import (
    Plot,
    in_parts,
    legend_below,
    mark_choices,
    named_rows,
    note_above,
    panels,
    wrapped,
)
from gcdbench.results.labels import Label, label_rows, symbol
from gcdbench.results.leaderboard import Leaderboard, difference_column
from gcdbench.results.marks import has_own_warning
from gcdbench.results.render.numbers import is_significant
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS, RunRecord

_MOST_ROWS, _MOST_CURVES = 40, 10
FLAG, FLAG_NOTE = "†", " A row with † has a warning, which the leaderboard gives."


class Plots:
    def __init__(self, board: Leaderboard) -> None:
        self.board, self.lines = board, board.lines
        self.rows = [row for row in board.rows if board.counts(row) and row.records]
        # A figure mixes protocols, so its labels must tell those apart too.
        everything = sorted({*board.rows, *(own.row for own in board.baselines.values())}, key=_counted_first)
        groups = [bool(row.replaced) for row in everything]
        self.labels = dict(zip(everything, label_rows(everything, groups), strict=True))

    def name(self, row: Row, label: Label | None = None) -> str:
        """Gives a row's name in a figure, such as `SimGCD + ConGCD (η=2.0)`."""
        return " + ".join((label or self.labels[row]).parts()) + FLAG * has_own_warning(row.warnings)

    def differences(self) -> Iterator[Plot]:
        rows = [row for row in self.rows if self.lines[row]["delta"] is not None]
        return in_parts(rows, _MOST_ROWS, self._differences)

    def _differences(self, shown: Sequence[Row]) -> Plot:
        figure, axes = self._named_rows(shown, 3, "delta")
        for ax, subset in zip(axes, SUBSETS, strict=True):
            for place, line in enumerate(self.lines[row] for row in shown):
                delta, low, high = (
                    line[difference_column(name, subset)] for name in ("delta", "delta_low", "delta_high")
                )
                ax.plot([low, high], [place, place], color="C0")
                ax.plot(
                    [delta],
                    [place],
                    "o",
                    color="C0",
                    markerfacecolor="C0" if is_significant(line, subset) else "white",
                )
            ax.axvline(0, color="grey", linewidth=0.6)
            ax.set(title=self.board.titles[subset])
            ax.xaxis.set_major_locator(MaxNLocator(2))
        axes[1].set_xlabel("Δ accuracy (points)")
        caption = (
            "Each row's paired difference from its baseline, with its 95% interval. The intervals are not "
            "corrected for the number of rows. A filled point is significant after Holm's correction."
        )
        return Plot("differences", "Differences from the baseline", caption + self.notes(shown), figure)

    def curves(self) -> Iterator[Plot]:
        trained = [row for row in self.rows if row.trains and row.settings["training.epochs"]]
        # Rows that differ only in the evaluator share one training.
        distinct = list({row.records[0].training: row for row in reversed(trained)}.values())[::-1]
        with_history = [row for row in distinct if self.history(row.records[0])]
        return in_parts(with_history, _MOST_CURVES, self._curves)

    def _curves(self, rows: Sequence[Row]) -> Plot:
        shown = {row: [self.history(record) for record in row.records] for row in rows}
        names = ["loss", *["all"] * any("all" in entry for runs in shown.values() for entry in runs[0])]
        figure, grid = panels(len(names), 1, 0.4 + 1.5 * len(names), sharex=True)
        for ax, name in zip(grid[:, 0], names, strict=True):
            for number, (row, runs) in enumerate(shown.items()):
                label = wrapped(
                    self.name(row, self.labels[row].without(lambda path: path.startswith("evaluator.")))
                )
                for place, history in enumerate(runs):
                    points = [(entry["epoch"] + 1, entry[name]) for entry in history if name in entry]
                    style: dict[str, Any] = {
                        "color": f"C{number}",
                        "linewidth": 0.7,
                        "marker": ".",
                        "markersize": 2,
                    }
                    ax.plot(*zip(*points, strict=True), label=None if place else label, **style)
            ax.set(ylabel="All (%)" if name == "all" else name)
        grid[-1, 0].set(xlabel="epoch")
        grid[-1, 0].xaxis.get_major_locator().set_params(integer=True)
        legend_below(grid[0, 0])
        caption = "Each seed has a line. The losses of different methods are not comparable."
        return Plot("curves", "Training curves", caption, figure)

    def spectra(self) -> Iterator[Plot]:
        rows = [row for row in self.rows if self.lines[row]["entropy"] is not None]
        return in_parts(rows, _MOST_ROWS, self._spectra)

    def _spectra(self, shown: Sequence[Row]) -> Plot:
        figure, axes = self._named_rows(shown, 2, "entropy")
        for ax, name in zip(axes, ("entropy", "log_rank"), strict=True):
            means, deviations = self.means(shown, name)
            ax.errorbar(means, range(len(shown)), xerr=deviations, fmt="o", capsize=1.5)
            ax.set(title=name.replace("_", " ").capitalize())
            ax.xaxis.set_major_locator(MaxNLocator(3))
        caption = (
            "The von Neumann entropy of the unit-length features, and the logarithm of the number of "
            "eigenvalues that hold 99% of their sum, as in Figure 4 of the ConGCD paper."
        )
        return Plot("entropy", "Entropy and rank of the features", caption + self.notes(shown), figure)

    def scheduler(self, record: RunRecord) -> Iterator[Plot]:
        last = (self.history(record) or [{}])[-1]
        found = {
            name: {
                key: last[key] for key in last if key.startswith(f"{name}[") and isinstance(last[key], list)
            }
            for name in ("gate", "ratio")
        }
        if not (found := {name: blocks for name, blocks in found.items() if blocks}):
            return
        figure, grid = panels(len(found), 1, 1.3 * len(found))
        for ax, (name, blocks) in zip(grid[:, 0], found.items(), strict=True):
            for number, (key, values) in enumerate(sorted(blocks.items(), reverse=True)):
                width, units = 0.8 / len(blocks), np.arange(1, len(values) + 1)
                label = f"block {key.removeprefix(name).strip('[]')}"
                ax.bar(units + (number + 0.5) * width - 0.4, values, width, label=label)
            ax.set(xlabel="unit", ylabel="weight G" if name == "gate" else "ratio R / N")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend_below(grid[0, 0])
        caption = "These are means over the last epoch, for the class token. Any dominant units come first."
        yield Plot("scheduler", "The scheduler's weights and ratios", caption, figure)

    def means(self, rows: Sequence[Row], column: str) -> tuple[Any, Any]:
        """Returns the rows' means and deviations as arrays, with NaN where there is none."""
        means, deviations = (
            np.array([self.lines[row][name] for row in rows], float) for name in (column, f"{column}_sd")
        )
        return means, deviations

    def notes(self, shown: Sequence[Row]) -> str:
        unequal = dict.fromkeys(symbol(path) for row in shown for path in self.board.unequal.get(row, ()))
        return FLAG_NOTE * any(
            has_own_warning(row.warnings) for row in shown
        ) + f" The rows also differ in {', '.join(unequal)}, which the leaderboard gives." * bool(unequal)

    def history(self, record: RunRecord) -> list[dict[str, Any]]:
        return RunRecord.read(self.board.runs.folders[record.hash] / "record.json").history

    def _named_rows(self, rows: Sequence[Row], columns: int, first_column: str) -> tuple[Figure, Any]:
        labels, note = without_usual(rows, [self.labels[row] for row in rows])
        figure, axes = named_rows(list(map(self.name, rows, labels)), columns)
        note_above(figure, note)
        mark_choices(axes[0], {row: (self.lines[row][first_column], place) for place, row in enumerate(rows)})
        return figure, axes


def without_usual(rows: Sequence[Row], labels: Sequence[Label]) -> tuple[list[Label], str]:
    """Leaves out the values that most of the labels share, and returns a note that gives them once.

    In an ablation each row moves one setting, which is hard to find in a list of all the others.
    """
    counts = Counter(pair for label in labels for pair in label.settings)
    naming = Counter(path for path, _ in counts.elements())

    def holds_where_unnamed(path: str, value: str) -> bool:
        unnamed = (row for row, label in zip(rows, labels, strict=True) if path not in dict(label.settings))
        return all(str(row.settings.get(path, value)) == value for row in unnamed)

    usual = [
        pair
        for pair, count in counts.items()
        if count > max(2, naming[pair[0]] / 2) and holds_where_unnamed(*pair)
    ]
    brief = [
        replace(each, settings=tuple(pair for pair in each.settings if pair not in usual)) for each in labels
    ]
    if not usual or len(set(brief)) < len(set(labels)):
        return list(labels), ""
    values = ", ".join(f"{symbol(path)}={value}" for path, value in usual)
    return brief, f"Unless a row names another value: {values}"


def _counted_first(row: Row) -> tuple[bool, str]:
    return bool(row.replaced), row.key

"""The figures of accuracy along a grid's axes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gcdbench.config.protocol import Protocol
from gcdbench.core.settings import within
from gcdbench.report.figures import (
    Plot,
    cut_note,
    legend_below,
    mark_choices,
    named_rows,
    note_above,
    panels,
    wrapped,
)
from gcdbench.report.plots import FLAG, Plots, without_usual
from gcdbench.results.labels import Label, natural_order, symbol
from gcdbench.results.marks import may_be_best
from gcdbench.results.render.numbers import points
from gcdbench.results.rows import Row, column_of
from gcdbench.store.records import SUBSETS

_MOST_SERIES, _MOST_MAPS = 8, 4
_COMPONENTS = ("method.name", "ffn.name", "addons")
_LOG_SCALE_RATIO = 20

Series = tuple[str, list[Row]]
"""The name of some rows that differ only along an axis, and those rows."""


class Sweeps:
    def __init__(self, plots: Plots) -> None:
        self.plots, self.board = plots, plots.board
        self.rows = [row for row in plots.rows if row.scores("all")]
        paths = (path for row in self.rows for path, _ in plots.labels[row].settings)
        self.paths = list(dict.fromkeys([*_COMPONENTS, *paths]))

    def axes(self) -> Iterator[Plot]:
        for axis in self.paths:
            if not (found := self._series([axis])):
                continue
            series = found[:_MOST_SERIES]
            rows = [row for _, own in series for row in own]
            is_numeric = len({_number(row, axis) for row in rows} - {None}) > 1
            figure = self._curves(axis, series) if is_numeric else self._categories(axis, series)
            caption = "Means with their standard deviation over seeds. A dashed line is a baseline."
            caption += self.plots.notes(rows, rows) + cut_note(series, found, "series")
            name = re.sub(r"[^A-Za-z0-9_.]", "-", column_of(axis))
            yield Plot(f"axis-{name}", f"Accuracy against {_axis_name(axis)}", caption, figure)

    def heat_maps(self) -> Iterator[Plot]:
        def values(rows: Sequence[Row], axis: str) -> list[float]:
            return sorted({row.settings[axis] for row in rows})

        groups = [
            (label, rows)
            for label, rows in self._series(["ffn.r", "ffn.eta"])
            if len(values(rows, "ffn.r")) > 1 < len(values(rows, "ffn.eta"))
        ]
        if not (shown := groups[:_MOST_MAPS]):
            return
        figure, grid = panels(len(shown), 1, 2.3 * len(shown))
        for ax, (label, rows) in zip(grid[:, 0], shown, strict=True):
            ratios, etas = values(rows, "ffn.r"), values(rows, "ffn.eta")
            table, places = np.full((len(ratios), len(etas)), np.nan), dict[Row, tuple[float, float]]()
            for row in rows:
                x, y = places[row] = etas.index(row.settings["ffn.eta"]), ratios.index(row.settings["ffn.r"])
                table[y, x] = self.board.lines[row]["all"]
                text = points(table[y, x]) + ("" if may_be_best(row.warnings) else FLAG)
                ax.text(x, y, text, ha="center", va="top", bbox={"color": "white", "alpha": 0.8, "pad": 1})
            figure.colorbar(
                ax.imshow(table, origin="lower", aspect="auto", cmap="Blues", alpha=0.6), label="All (%)"
            )
            mark_choices(ax, places)
            ax.set(title=wrapped(label), xlabel="η", ylabel="r")
            ax.set(xticks=range(len(etas)), xticklabels=etas, yticks=range(len(ratios)), yticklabels=ratios)
        caption = f"Means over seeds. An empty cell was not run.{cut_note(shown, groups, 'maps')}"
        yield Plot("r-by-eta", "All by r and η", caption, figure)

    def _curves(self, axis: str, series: Sequence[Series]) -> Figure:
        """Draws a numeric axis to scale. A value that is no number, such as `live`, is a level line."""
        figure, grid = panels(3, 1, 3.7, sharex=True)
        places = {row: x for _, rows in series for row in rows if (x := _number(row, axis)) is not None}
        for ax, subset in zip(grid[:, 0], SUBSETS, strict=True):
            for number, (label, rows) in enumerate(series):
                own, colour = sorted(set(rows) & places.keys(), key=places.__getitem__), f"C{number}"
                means, deviations = self.plots.means(own, subset)
                name = wrapped(label) if len(series) > 1 else None
                ax.errorbar(
                    [places[row] for row in own],
                    means,
                    deviations,
                    color=colour,
                    marker="o",
                    capsize=1.5,
                    label=name,
                )
                for row in rows:
                    if (mean := self.board.lines[row][subset]) is None:
                        continue
                    if row not in places:
                        level = wrapped(f"{name or ''} {symbol(axis)}={row.settings[axis]}".strip())
                        ax.axhline(mean, color=colour, linestyle=":", label=level)
                    elif not may_be_best(row.warnings):
                        ax.annotate(FLAG, (places[row], mean), (3, 0), textcoords="offset points")
                self._draw_baseline(ax, rows, subset, colour, horizontal=True)
            ax.set(ylabel=f"{self.board.titles[subset]} (%)")
        ticks, last = sorted(set(places.values())), grid[-1, 0]
        if ticks[0] > 0 and ticks[-1] / ticks[0] >= _LOG_SCALE_RATIO:
            last.set_xscale("log")
            last.minorticks_off()
        shown = ticks[:: 1 + len(ticks) // 10]
        last.set(
            xlabel=_axis_name(axis).removeprefix("the "),
            xticks=shown,
            xticklabels=[f"{tick:g}" for tick in shown],
        )
        grid[0, 0].set_title(wrapped(series[0][0]) if len(series) == 1 else "")
        mark_choices(grid[0, 0], {row: (x, self.board.lines[row]["all"]) for row, x in places.items()})
        legend_below(grid[0, 0])
        return figure

    def _categories(self, axis: str, series: Sequence[Series]) -> Figure:
        shown, section = [row for _, rows in series for row in rows], axis.removesuffix(".name")
        labels, note = without_usual(
            shown,
            [
                self.plots.labels[row].without(
                    lambda path: path == axis or not path.startswith(f"{section}.")
                )
                for row in shown
            ],
        )
        ticks = {row: _tick(row, axis, label) for row, label in zip(shown, labels, strict=True)}
        order = sorted(set(ticks.values()), key=natural_order)
        figure, axes = named_rows(order, 3, 0.24 + 0.04 * len(series))
        note_above(figure, note)
        places: dict[Row, float] = {}
        for ax, subset in zip(axes, SUBSETS, strict=True):
            for number, (label, rows) in enumerate(series):
                shift, colour = 0.6 * (number + 0.5 - len(series) / 2) / len(series), f"C{number}"
                places |= {row: order.index(ticks[row]) + shift for row in rows}
                means, deviations = self.plots.means(rows, subset)
                style: dict[str, Any] = {"color": colour, "fmt": "o", "capsize": 1.5, "label": wrapped(label)}
                ax.errorbar(means, [places[row] for row in rows], xerr=deviations, **style)
                self._draw_baseline(ax, rows, subset, colour, horizontal=False)
            ax.set(title=self.board.titles[subset])
            ax.xaxis.set_major_locator(MaxNLocator(2))
        axes[1].set_xlabel("accuracy (%)")
        mark_choices(axes[0], {row: (self.board.lines[row]["all"], y) for row, y in places.items()})
        legend_below(axes[0])
        return figure

    def _series(self, axes: Sequence[str]) -> list[Series]:
        """Groups the rows that differ only along these axes. A component's own settings go with it."""
        free = [axis.removesuffix(".name") for axis in axes]
        parts = {part for axis in axes for part in Protocol.parts_set_by(axis)}
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if all(axis in row.settings and axis not in {*row.tuned, *row.pooled} for axis in axes):
                fixed = [
                    row.settings.get(path) for path in self.paths if not within(path, [*free, *row.tuned])
                ]
                protocol = [value for part, value in row.protocol._asdict().items() if part not in parts]
                groups[repr([fixed, protocol])].append(row)
        return [
            (self._series_name(self.plots.labels[rows[0]], free), rows)
            for rows in groups.values()
            if len({repr([row.settings[axis] for axis in axes]) for row in rows}) > 1
        ]

    @staticmethod
    def _series_name(label: Label, free: Sequence[str]) -> str:
        label = replace(
            label.without(lambda path: within(path, free)),
            ffn="" if "ffn" in free else label.ffn,
            addons=() if "addons" in free else label.addons,
        )
        if "method" in free:
            label = replace(label, method="any method", extends="")
        return " + ".join(label.parts())

    def _draw_baseline(
        self, ax: Axes, rows: Sequence[Row], subset: str, colour: str, *, horizontal: bool
    ) -> None:
        baselines = {self.board.baselines[row].row for row in rows if row in self.board.baselines}
        baselines = baselines & set(rows) or baselines
        if len(baselines) == 1 and (level := baselines.pop().mean(subset)) is not None:
            (ax.axhline if horizontal else ax.axvline)(level, color=colour, linestyle="--", linewidth=0.7)


def _tick(row: Row, axis: str, label: Label) -> str:
    """Names a row's value on the axis. `label` has the settings of the component that the value names."""
    value, kind = str(row.settings[axis]), axis.removesuffix(".name")
    if axis == "addons":
        name = " ".join(f"+ {label.added('addon', each)}" for each in value.split()) or "none"
    else:
        name = label.title(kind, value)
    remarks = [words for key, words in label.remarks if key == f"{kind} {value}"]
    own = ", ".join([*remarks, *(f"{symbol(path)}={text}" for path, text in label.settings)])
    return name + (f" ({own})" if own else "") + ("" if may_be_best(row.warnings) else FLAG)


def _number(row: Row, axis: str) -> float | None:
    """A row's place on a numeric axis. The given class count stands at the true number of classes."""
    value = (
        row.records[0].class_count.value
        if (axis, row.settings[axis]) == ("num_classes", "given")
        else row.settings[axis]
    )
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _axis_name(axis: str) -> str:
    names = {"ffn.name": "the FFN", "addons": "the add-ons", "num_classes": "the number of classes"}
    return names.get(axis) or symbol(axis)

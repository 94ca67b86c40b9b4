"""The figures of accuracy along a grid's axes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gcdbench.config.protocol import Protocol
from gcdbench.core.settings import within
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
from gcdbench.report.plots import FLAG, Plots, without_usual
from gcdbench.results.labels import ADAPTER_RATE, Label, natural_order, symbol
from gcdbench.results.marks import has_own_warning
from gcdbench.results.render.numbers import points
from gcdbench.results.rows import Row, column_of
from gcdbench.store.records import SUBSETS

_MOST_SERIES, _MOST_MAPS, _MOST_NAMES = 8, 4, 16
_COMPONENTS = ("method.name", "ffn.name", "addons")
_LOG_SCALE_RATIO = 20

Series = tuple[str, list[Row]]
"""The name of some rows that differ only along an axis, and those rows."""
Group = tuple[Label, list[Row]]
"""The same, with the label that the rows share."""


class Sweeps:
    def __init__(self, plots: Plots) -> None:
        self.plots, self.board = plots, plots.board
        self.rows = [row for row in plots.rows if row.scores("all")]
        paths = (path for row in self.rows for path, _ in plots.labels[row].settings)
        self.paths = list(dict.fromkeys([*_COMPONENTS, *paths]))
        self._moved = _moved_settings(self.rows, self.paths)

    def axes(self) -> Iterator[Plot]:
        for axis in self.paths:
            if axis == "method.name":
                if len({row.settings[axis] for row in self.rows}) > 1:
                    yield from self._methods()
            elif groups := self._series([axis]):
                yield from in_parts(groups, _MOST_SERIES, partial(self._along, axis))

    def _methods(self) -> Iterator[Plot]:
        """Draws every row, with a line for each name and a colour for each protocol."""
        names = {row: " + ".join(label.parts()) for row, label in self.board.labels(self.rows).items()}
        words = {
            protocol: [heading.data_title(), heading.backbone_title, *heading.details]
            for protocol, heading in self.board.headings.items()
        }
        shared = set.intersection(*map(set, words.values()))

        def draw(shown: Sequence[str]) -> Plot:
            ticks = {row: name for row, name in names.items() if name in shown}
            series = [
                (", ".join(word for word in words[protocol] if word not in shared), rows)
                for protocol in words
                if (rows := [row for row in ticks if self.board.home[row] == protocol])
            ]
            return self._plot("method.name", self._categories(series, ticks, ""), list(ticks))

        return in_parts(sorted(set(names.values()), key=natural_order), _MOST_NAMES, draw)

    def _along(self, axis: str, groups: Sequence[Group]) -> Plot:
        rows, (series, title) = [row for _, own in groups for row in own], _named(groups)
        if len({_number(row, axis) for row in rows} - {None}) > 1:
            return self._plot(axis, self._curves(axis, series, title), rows)
        free = _going_with([axis])
        own = [
            self.plots.labels[row].without(lambda path: path == axis or not within(path, free))
            for row in rows
        ]
        labels, note = without_usual(rows, own)
        ticks = {row: _tick(row, axis, label) for row, label in zip(rows, labels, strict=True)}
        return self._plot(axis, self._categories(series, ticks, ". ".join(filter(None, [title, note]))), rows)

    def _plot(self, axis: str, figure: Figure, rows: Sequence[Row]) -> Plot:
        caption = "Means with their standard deviation over seeds. A dashed line is a baseline."
        caption += " Only rows with a counterpart along this axis belong here." * (
            axis != "method.name" and len(rows) < len(self.rows)
        )
        name = re.sub(r"[^A-Za-z0-9_.]", "-", column_of(axis))
        return Plot(
            f"axis-{name}", f"Accuracy against {_axis_name(axis)}", caption + self.plots.notes(rows), figure
        )

    def heat_maps(self) -> Iterator[Plot]:
        groups = [
            (label, rows)
            for label, rows in self._series(["ffn.r", "ffn.eta"])
            if len(_values(rows, "ffn.r")) > 1 < len(_values(rows, "ffn.eta"))
        ]
        return in_parts(groups, _MOST_MAPS, self._maps)

    def _maps(self, shown: Sequence[Group]) -> Plot:
        figure, grid = panels(len(shown), 1, 2.3 * len(shown))
        for ax, (label, rows) in zip(grid[:, 0], shown, strict=True):
            ratios, etas = _values(rows, "ffn.r"), _values(rows, "ffn.eta")
            table, places = np.full((len(ratios), len(etas)), np.nan), dict[Row, tuple[float, float]]()
            for row in rows:
                x, y = places[row] = etas.index(row.settings["ffn.eta"]), ratios.index(row.settings["ffn.r"])
                table[y, x] = self.board.lines[row]["all"]
                text = points(table[y, x]) + FLAG * has_own_warning(row.warnings)
                ax.text(x, y, text, ha="center", va="top", bbox={"color": "white", "alpha": 0.8, "pad": 1})
            figure.colorbar(
                ax.imshow(table, origin="lower", aspect="auto", cmap="Blues", alpha=0.6), label="All (%)"
            )
            mark_choices(ax, places)
            ax.set(title=wrapped(_words(label)), xlabel="η", ylabel="r")
            ax.set(xticks=range(len(etas)), xticklabels=etas, yticks=range(len(ratios)), yticklabels=ratios)
        return Plot("r-by-eta", "All by r and η", "Means over seeds. An empty cell was not run.", figure)

    def _curves(self, axis: str, series: Sequence[Series], title: str) -> Figure:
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
                    elif has_own_warning(row.warnings):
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
        grid[0, 0].set_title(wrapped(title))
        mark_choices(grid[0, 0], {row: (x, self.board.lines[row]["all"]) for row, x in places.items()})
        legend_below(grid[0, 0])
        return figure

    def _categories(self, series: Sequence[Series], ticks: Mapping[Row, str], note: str) -> Figure:
        order = sorted(set(ticks.values()), key=natural_order)
        figure, axes = named_rows(order, 3, 0.24 + 0.04 * len(series))
        note_above(figure, note)
        places: dict[Row, float] = {}
        for ax, subset in zip(axes, SUBSETS, strict=True):
            for number, (label, rows) in enumerate(series):
                shift, colour = 0.6 * (number + 0.5 - len(series) / 2) / len(series), f"C{number}"
                places |= {row: order.index(ticks[row]) + shift for row in rows}
                means, deviations = self.plots.means(rows, subset)
                style: dict[str, Any] = {
                    "color": colour,
                    "fmt": "o",
                    "capsize": 1.5,
                    "label": wrapped(label) if len(series) > 1 else None,
                }
                ax.errorbar(means, [places[row] for row in rows], xerr=deviations, **style)
                for row, mean in zip(rows, means, strict=True):
                    if has_own_warning(row.warnings):
                        ax.annotate(FLAG, (mean, places[row]), (2, 2), textcoords="offset points")
                self._draw_baseline(ax, rows, subset, colour, horizontal=False)
            ax.set(title=self.board.titles[subset])
            ax.xaxis.set_major_locator(MaxNLocator(2))
        axes[1].set_xlabel("accuracy (%)")
        mark_choices(axes[0], {row: (self.board.lines[row]["all"], y) for row, y in places.items()})
        legend_below(axes[0])
        return figure

    def _series(self, axes: Sequence[str]) -> list[Group]:
        """Groups the rows that differ only along these axes."""
        free = _going_with(axes)
        parts = {part for axis in axes for part in Protocol.parts_set_by(axis)}
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if all(axis in row.settings and axis not in {*row.tuned, *row.pooled} for axis in axes):
                fixed = {path: own for path, own in self._moved[row].items() if not within(path, free)}
                protocol = [
                    value for part, value in row.protocol._asdict().items() if part not in {*parts, "views"}
                ]
                groups[repr([fixed, protocol, self.plots.labels[row].note])].append(row)
        return [
            (self._shared_label(rows, free), rows)
            for rows in groups.values()
            if len({repr([row.settings[axis] for axis in axes]) for row in rows}) > 1
        ]

    def _shared_label(self, rows: Sequence[Row], free: Sequence[str]) -> Label:
        labels = [self.plots.labels[row] for row in rows]
        settings = dict(pair for label in labels for pair in label.settings if not within(pair[0], free))
        shared = [
            pair for pair in settings.items() if {str(row.settings.get(pair[0])) for row in rows} == {pair[1]}
        ]
        return replace(
            labels[0],
            settings=tuple(shared),
            ffn="" if "ffn" in free else labels[0].ffn,
            addons=() if "addons" in free else labels[0].addons,
        )

    def _draw_baseline(
        self, ax: Axes, rows: Sequence[Row], subset: str, colour: str, *, horizontal: bool
    ) -> None:
        baselines = {self.board.baselines[row].row for row in rows if row in self.board.baselines}
        baselines = baselines & set(rows) or baselines
        if len(baselines) == 1 and (level := baselines.pop().mean(subset)) is not None:
            (ax.axhline if horizontal else ax.axvline)(level, color=colour, linestyle="--", linewidth=0.7)


def _going_with(axes: Sequence[str]) -> list[str]:
    """The sections that change along some axes. A component takes its own settings with it."""
    return [axis.removesuffix(".name") for axis in axes] + [ADAPTER_RATE] * ("addons" in axes)


def _moved_settings(rows: Sequence[Row], paths: Sequence[str]) -> dict[Row, dict[str, Any]]:
    """Gives each row's components, and those of `paths` that it has at another value than its default.

    Defaults follow the method and the dataset, so rows that differ only in defaults belong to one series.
    """

    def value(row: Row, path: str) -> str:
        kind = (row.settings[each] for each in ("dataset.name", "backbone.name", *_COMPONENTS))
        return repr([*kind, path, row.settings.get(path)])

    defaults = {value(row, path) for row in rows for path in paths if path not in row.always_given}
    return {
        row: {
            path: row.settings.get(path)
            for path in paths
            if path in _COMPONENTS or not (value(row, path) in defaults or within(path, row.tuned))
        }
        for row in rows
    }


def _named(groups: Sequence[Group]) -> tuple[list[Series], str]:
    """Names each series by what tells it from the others, and returns what they all share as a title."""
    labels = [label for label, _ in groups]
    same = [name for name in ("method", "ffn", "addons") if len({getattr(own, name) for own in labels}) == 1]
    common = set.intersection(*(set(label.settings) for label in labels))

    def only(label: Label, *, shared: bool) -> str:
        blank: dict[str, Any] = {"method": "", "ffn": "", "addons": ()}
        dropped = {name: empty for name, empty in blank.items() if (name in same) != shared}
        dropped |= {"extends": ""} if "method" in dropped else {}
        dropped |= {"note": ""} if shared else {}
        settings = tuple(pair for pair in label.settings if (pair in common) == shared)
        return _words(replace(label, settings=settings, **dropped))

    return [(only(label, shared=False) or "Default", rows) for label, rows in groups], only(
        labels[0], shared=True
    )


def _words(label: Label) -> str:
    """A label's parts, of which the method's may be empty."""
    base, *additions = label.parts()
    return " + ".join(
        [base.strip() if label.method else base.strip().removeprefix("(").removesuffix(")"), *additions]
    ).strip()


def _values(rows: Sequence[Row], axis: str) -> list[float]:
    return sorted({row.settings[axis] for row in rows})


def _tick(row: Row, axis: str, label: Label) -> str:
    """Names a row's value on the axis. `label` has the settings of the component that the value names."""
    value, kind = str(row.settings[axis]), axis.removesuffix(".name")
    if axis == "addons":
        name = " ".join(f"+ {label.added('addon', each)}" for each in value.split()) or "none"
    else:
        name = label.title(kind, value)
    remarks = [words for key, words in label.remarks if key == f"{kind} {value}"]
    own = ", ".join([*remarks, *(f"{symbol(path)}={text}" for path, text in label.settings)])
    return name + (f" ({own})" if own else "")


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

"""The figures of accuracy along a grid's axes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gcdbench.core.registry import KINDS
from gcdbench.core.settings import short_name
from gcdbench.report.figures import Plot, cut_note, mark_choices, panels, wrapped
from gcdbench.report.plots import Plots
from gcdbench.results.render.table import Line
from gcdbench.results.rows import SHORT_NAMES, Row
from gcdbench.store.records import SUBSETS

_MOST_SERIES, _MOST_MAPS = 8, 4


class Sweeps:
    def __init__(self, plots: Plots) -> None:
        self.board, self.sheet, self.lines = plots.board, plots.sheet, plots.lines
        self.scored = [row for row in self.board.rows if row.scores("all")]

    def axes(self) -> Iterator[Plot]:
        for axis in self.sheet.settings:
            if not (found := self._groups([axis])):
                continue
            series, numeric = (
                found[:_MOST_SERIES],
                all(_is_number(self.lines[row][axis]) for _, rows in found for row in rows),
            )
            ticks = self._ticks(axis, [rows for _, rows in series])
            order = sorted(
                set(ticks.values()),
                key=lambda tick: (not _is_number(tick), tick if _is_number(tick) else str(tick)),
            )
            figure, (axes,) = panels(
                1, 3, 10, 3.2 if numeric else 1.6 + 0.36 * len(order), sharey=not numeric
            )
            points: dict[Row, tuple[float, float]] = {}
            for ax, subset in zip(axes, SUBSETS, strict=True):
                for number, (label, rows) in enumerate(series):
                    rows = sorted(rows, key=lambda row: order.index(ticks[row]))
                    places = np.array([order.index(ticks[row]) for row in rows]) + 0.3 * (
                        number + 0.5 - len(series) / 2
                    ) / len(series)
                    means, deviations = (
                        [self.lines[row][name] for row in rows] for name in (subset, f"{subset}_sd")
                    )
                    style: dict[str, Any] = {
                        "color": f"C{number}",
                        "marker": "o",
                        "capsize": 2,
                        "label": wrapped(label),
                    }
                    if numeric:
                        ax.errorbar(places, means, yerr=deviations, **style)
                    else:
                        ax.errorbar(means, places, xerr=deviations, linestyle="", **style)
                    if subset == "all":
                        x, y = (places, means) if numeric else (means, places)
                        points |= zip(rows, zip(x, y, strict=True), strict=True)
                    if (level := self._baseline_level(rows, subset)) is not None:
                        (ax.axhline if numeric else ax.axvline)(
                            level, color=f"C{number}", linestyle="--", linewidth=0.8
                        )
                if numeric:
                    ax.set(
                        title=subset.title(),
                        xlabel=axis,
                        xticks=range(len(order)),
                        xticklabels=[f"{tick:g}" for tick in order],
                    )
                    axes[0].set_ylabel("accuracy (%)")
                else:
                    ax.set(title=subset.title(), xlabel="accuracy (%)", ylim=(len(order) - 0.5, -0.5))
                    ax.set_yticks(range(len(order)), [wrapped(str(tick)) for tick in order])
            mark_choices(axes[0], points)
            handles, labels = axes[0].get_legend_handles_labels()
            if any(labels):
                figure.legend(handles, labels, loc="outside lower center", ncols=min(3, len(series)))
            caption = "Means with the sample deviation over seeds. Any dashed line is the baseline."
            caption += cut_note(series, found, "series")
            yield Plot(
                f"axis-{re.sub(r'[^A-Za-z0-9_.]', '-', axis)}", f"Accuracy against {axis}", caption, figure
            )

    def heat_maps(self) -> Iterator[Plot]:
        def values(rows: Sequence[Row], axis: str) -> list[float]:
            return sorted({self.lines[row][axis] for row in rows})

        groups = [
            (label, rows)
            for label, rows in self._groups(["r", "eta"])
            if len(values(rows, "r")) > 1 < len(values(rows, "eta"))
        ]
        if not (shown := groups[:_MOST_MAPS]):
            return
        figure, (axes,) = panels(1, len(shown), 4 * len(shown), 3.3)
        for ax, (label, rows) in zip(axes, shown, strict=True):
            ratios, etas = values(rows, "r"), values(rows, "eta")
            table = np.full((len(ratios), len(etas)), np.nan)
            points: dict[Row, tuple[float, float]] = {}
            for row in rows:
                line = self.lines[row]
                x, y = points[row] = etas.index(line["eta"]), ratios.index(line["r"])
                table[y, x] = line["all"]
                ax.text(
                    x,
                    y,
                    f"{line['all']:.1f}",
                    ha="center",
                    va="center",
                    bbox={"color": "white", "alpha": 0.8, "pad": 1},
                )
            figure.colorbar(ax.imshow(table, origin="lower", aspect="auto"), label="All (%)")
            mark_choices(ax, points)
            ax.set(title=wrapped(label), xlabel="eta", ylabel="r")
            ax.set(xticks=range(len(etas)), xticklabels=etas, yticks=range(len(ratios)), yticklabels=ratios)
        yield Plot(
            "r-by-eta",
            "All by r and eta",
            f"Means over seeds. Any empty cell was not run.{cut_note(shown, groups, 'maps')}",
            figure,
        )

    def _groups(self, axes: Sequence[str]) -> list[tuple[str, list[Row]]]:
        """The rows that differ in nothing but these columns, with a name for each group of several."""
        rows = [
            row
            for row in self.scored
            if all(self.lines[row][axis] is not None and _path(axis) not in row.tuned for axis in axes)
        ]
        free = [*axes, *(name for axis in axes if axis in KINDS for name in self._following(axis, rows))]
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            fixed = [
                self.lines[row][name]
                for name in self.sheet.settings
                if name not in free and _path(name) not in row.tuned
            ]
            groups[repr(fixed)].append(row)
        return [
            (self.sheet.label(self.lines[group[0]], [*free, *group[0].tuned]), group)
            for group in groups.values()
            if len({repr([self.lines[row][axis] for axis in axes]) for row in group}) > 1
        ]

    def _following(self, kind: str, rows: Sequence[Row]) -> list[str]:
        """A component's own settings, and those that its recipe fixes."""
        components = len({self.lines[row][kind] for row in rows})
        return [
            name
            for name in self.sheet.settings
            if _path(name).startswith(f"{kind}.")
            or (
                kind == "method"
                and len({(self.lines[row][kind], str(self.lines[row][name])) for row in rows}) == components
            )
        ]

    def _ticks(self, axis: str, groups: Sequence[Sequence[Row]]) -> dict[Row, Any]:
        """A row's value, with any settings that tell apart one group's rows of that value."""
        apart: defaultdict[str, set[str]] = defaultdict(set)
        for group in groups:
            first: dict[str, Line] = {}
            for row in group:
                line = self.lines[row]
                twin = first.setdefault(str(line[axis]), line)
                apart[str(line[axis])] |= {
                    name
                    for name in self.sheet.settings
                    if _path(name) not in row.tuned and str(line[name]) != str(twin[name])
                }

        def tick(line: Line) -> Any:
            names = [name for name in self.sheet.settings if name in apart[str(line[axis])]]
            if _is_number(line[axis]) and not names:
                return line[axis]
            return " ".join([str(line[axis]), *(f"{short_name(name)}={line[name]}" for name in names)])

        return {row: tick(self.lines[row]) for group in groups for row in group}

    def _baseline_level(self, rows: Sequence[Row], subset: str) -> float | None:
        baselines = {self.board.baselines[row].row for row in rows if row in self.board.baselines}
        return baselines.pop().mean(subset) if len(baselines) == 1 else None


def _path(column: str) -> str:
    return SHORT_NAMES.get(column, column)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

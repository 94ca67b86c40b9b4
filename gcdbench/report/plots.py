"""The figures that need only the records."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np

from gcdbench.records import SUBSETS, RunRecord
from gcdbench.registry import KINDS
from gcdbench.report.figures import Plot, panels, wrapped
from gcdbench.results.inference import ALPHA
from gcdbench.results.leaderboard import Leaderboard, difference_column
from gcdbench.results.rows import SHORT_NAMES, Row
from gcdbench.results.sheet import Sheet, is_missing
from gcdbench.settings import short_name

_MOST_ROWS, _MOST_SERIES, _MOST_MAPS = 40, 8, 4


class Plots:
    def __init__(self, board: Leaderboard) -> None:
        self.board, self.sheet = board, Sheet.of(board.table, wide=True)
        self.lines = dict(zip(board.rows, self.sheet.lines, strict=True))
        self.scored = [row for row in board.rows if row.scores("all")]

    def differences(self) -> Iterator[Plot]:
        lines = [line for line in self.sheet.lines if not is_missing(line["delta"])]
        if not (shown := lines[:_MOST_ROWS]):
            return
        figure, (axes,) = panels(1, 3, 10, 1.1 + 0.36 * len(shown), sharey=True)
        for ax, subset in zip(axes, SUBSETS, strict=True):
            for place, line in enumerate(shown):
                delta, low, high, p = (
                    line[difference_column(name, subset)]
                    for name in ("delta", "delta_low", "delta_high", "p_holm")
                )
                ax.plot([low, high], [place, place], color="C0")
                ax.plot(delta, place, "o", color="C0", markerfacecolor="C0" if p < ALPHA else "white")
            ax.axvline(0, color="grey", linewidth=0.8)
            ax.set(title=subset.title(), xlabel="points over the baseline", ylim=(len(shown) - 0.5, -0.5))
        axes[0].set_yticks(range(len(shown)), [wrapped(self.sheet.label(line)) for line in shown])
        caption = (
            "Seed-paired means with their 95% intervals, which are not corrected for the number of rows. A "
            f"filled point is significant after Holm's correction.{_cut(shown, lines, 'rows')}"
        )
        yield Plot("differences", "Differences from the baseline", caption, figure)

    def axes(self) -> Iterator[Plot]:
        for axis in self.sheet.settings:
            if not (found := self._groups([axis])):
                continue
            series, numeric = (
                found[:_MOST_SERIES],
                all(_is_number(self.lines[row][axis]) for _, rows in found for row in rows),
            )
            ticks = {row: self._tick(row, axis, rows) for _, rows in series for row in rows}
            order = sorted(
                set(ticks.values()),
                key=lambda tick: (not _is_number(tick), tick if _is_number(tick) else str(tick)),
            )
            figure, (axes,) = panels(
                1, 3, 10, 3.2 if numeric else 1.6 + 0.36 * len(order), sharey=not numeric
            )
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
            handles, labels = axes[0].get_legend_handles_labels()
            if any(labels):
                figure.legend(handles, labels, loc="outside lower center", ncols=min(3, len(series)))
            caption = "Means with the sample deviation over seeds. Any dashed line is the baseline."
            caption += _cut(series, found, "series")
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
            for line in (self.lines[row] for row in rows):
                y, x = ratios.index(line["r"]), etas.index(line["eta"])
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
            ax.set(title=wrapped(label), xlabel="eta", ylabel="r")
            ax.set(xticks=range(len(etas)), xticklabels=etas, yticks=range(len(ratios)), yticklabels=ratios)
        yield Plot(
            "r-by-eta",
            "All by r and eta",
            f"Means over seeds. Any empty cell was not run.{_cut(shown, groups, 'maps')}",
            figure,
        )

    def curves(self) -> Iterator[Plot]:
        trained = [row for row in self.board.rows if row.trains and row.settings["training.epochs"]]
        # Rows that differ only in the evaluator have one training.
        distinct = list({row.records[0].training: row for row in reversed(trained)}.values())[::-1]
        shown = {row: [self.history(record) for record in row.records] for row in distinct[:10]}
        if not shown:
            return
        names = [
            name
            for name in ("loss", "all")
            if any(name in entry for runs in shown.values() for entry in runs[0])
        ]
        figure, (axes,) = panels(1, len(names), 3.5 + 3.5 * len(names), 3.5)
        for ax, name in zip(axes, names, strict=True):
            for number, (row, runs) in enumerate(shown.items()):
                for seed, history in enumerate(runs):
                    points = [(entry["epoch"] + 1, entry[name]) for entry in history if name in entry]
                    label = wrapped(self.sheet.label(self.lines[row], ["evaluator"])) if seed == 0 else None
                    ax.plot(
                        *zip(*points, strict=True),
                        color=f"C{number}",
                        linewidth=1,
                        marker=".",
                        markersize=3,
                        label=label,
                    )
            ax.set(xlabel="epoch", ylabel="All (%)" if name == "all" else name)
            ax.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
        caption = (
            f"A line for each seed. Losses do not compare across methods.{_cut(shown, distinct, 'trainings')}"
        )
        yield Plot("curves", "Training curves", caption, figure)

    def spectra(self) -> Iterator[Plot]:
        lines = [line for line in self.sheet.lines if not is_missing(line["entropy"])]
        if not (shown := lines[:_MOST_ROWS]):
            return
        figure, (axes,) = panels(1, 2, 9, 1.1 + 0.36 * len(shown), sharey=True)
        for ax, (name, title) in zip(
            axes, {"entropy": "von Neumann entropy", "log_rank": "log rank"}.items(), strict=True
        ):
            means, deviations = ([line[column] for line in shown] for column in (name, f"{name}_sd"))
            ax.errorbar(means, range(len(shown)), xerr=deviations, fmt="o", capsize=2)
            ax.set(title=title, ylim=(len(shown) - 0.5, -0.5))
        axes[0].set_yticks(range(len(shown)), [wrapped(self.sheet.label(line)) for line in shown])
        caption = "Of the unit-length features. The rank counts the eigenvalues that hold 99% of their sum."
        caption += _cut(shown, lines, "rows")
        yield Plot("entropy", "Entropy and rank (the paper's Figure 4)", caption, figure)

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
        figure, (axes,) = panels(1, len(found), 5 * len(found), 2.8)
        for ax, (name, blocks) in zip(axes, found.items(), strict=True):
            for number, (key, values) in enumerate(sorted(blocks.items(), reverse=True)):
                width, units = 0.8 / len(blocks), np.arange(1, len(values) + 1)
                ax.bar(
                    units + (number + 0.5) * width - 0.4,
                    values,
                    width,
                    label=f"block {key.removeprefix(name).strip('[]')}",
                )
            ax.set(xlabel="unit", ylabel="weight G" if name == "gate" else "ratio R / N", xticks=units)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
        caption = "Means over the last epoch, for the class token. Any dominant units come first."
        yield Plot("scheduler", "The scheduler's weights and ratios", caption, figure)

    def history(self, record: RunRecord) -> list[dict[str, Any]]:
        return RunRecord.read(self.board.runs.folders[record.hash] / "record.json").history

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

    def _tick(self, row: Row, axis: str, group: Sequence[Row]) -> Any:
        line = self.lines[row]
        twins = [self.lines[other] for other in group if self.lines[other][axis] == line[axis]]
        apart = [
            name
            for name in self.sheet.settings
            if _path(name) not in row.tuned and len({str(twin[name]) for twin in twins}) > 1
        ]
        value = line[axis] if _is_number(line[axis]) else str(line[axis])
        return (
            " ".join([str(value), *(f"{short_name(name)}={line[name]}" for name in apart)])
            if apart
            else value
        )

    def _baseline_level(self, rows: Sequence[Row], subset: str) -> float | None:
        baselines = {self.board.baselines[row].row for row in rows if row in self.board.baselines}
        return baselines.pop().mean(subset) if len(baselines) == 1 else None


def _path(column: str) -> str:
    return SHORT_NAMES.get(column, column)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _cut(shown: Sized, whole: Sized, what: str) -> str:
    return f" These are the first {len(shown)} of {len(whole):,} {what}." if len(shown) < len(whole) else ""

"""The figures that need only the records."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gcdbench.report.figures import Plot, cut_note, mark_choices, panels, wrapped
from gcdbench.results.leaderboard import Leaderboard, difference_column
from gcdbench.results.render.table import DisplayTable, is_missing
from gcdbench.results.rows import Row
from gcdbench.results.significance import ALPHA
from gcdbench.store.records import SUBSETS, RunRecord

_MOST_ROWS = 40


class Plots:
    def __init__(self, board: Leaderboard) -> None:
        self.board, self.sheet = board, DisplayTable.of(board.table, wide=True)
        self.lines = dict(zip(board.rows, self.sheet.lines, strict=True))

    def differences(self) -> Iterator[Plot]:
        rows = [row for row, line in self.lines.items() if not is_missing(line["delta"])]
        if not (shown := rows[:_MOST_ROWS]):
            return
        figure, (axes,) = panels(1, 3, 10, 1.1 + 0.36 * len(shown), sharey=True)
        for ax, subset in zip(axes, SUBSETS, strict=True):
            for place, row in enumerate(shown):
                line = self.lines[row]
                delta, low, high, p = (
                    line[difference_column(name, subset)]
                    for name in ("delta", "delta_low", "delta_high", "p_holm")
                )
                ax.plot([low, high], [place, place], color="C0")
                ax.plot(delta, place, "o", color="C0", markerfacecolor="C0" if p < ALPHA else "white")
            ax.axvline(0, color="grey", linewidth=0.8)
            ax.set(title=subset.title(), xlabel="points over the baseline", ylim=(len(shown) - 0.5, -0.5))
        self._name_rows(axes[0], shown, "delta")
        caption = (
            "Seed-paired means with their 95% intervals, which are not corrected for the number of rows. A "
            f"filled point is significant after Holm's correction.{cut_note(shown, rows, 'rows')}"
        )
        yield Plot("differences", "Differences from the baseline", caption, figure)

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
        caption = "A line for each seed. Losses do not compare across methods."
        caption += cut_note(shown, distinct, "trainings")
        yield Plot("curves", "Training curves", caption, figure)

    def spectra(self) -> Iterator[Plot]:
        rows = [row for row, line in self.lines.items() if not is_missing(line["entropy"])]
        if not (shown := rows[:_MOST_ROWS]):
            return
        figure, (axes,) = panels(1, 2, 9, 1.1 + 0.36 * len(shown), sharey=True)
        for ax, (name, title) in zip(
            axes, {"entropy": "von Neumann entropy", "log_rank": "log rank"}.items(), strict=True
        ):
            means, deviations = (
                [self.lines[row][column] for row in shown] for column in (name, f"{name}_sd")
            )
            ax.errorbar(means, range(len(shown)), xerr=deviations, fmt="o", capsize=2)
            ax.set(title=title, ylim=(len(shown) - 0.5, -0.5))
        self._name_rows(axes[0], shown, "entropy")
        caption = "Of the unit-length features. The rank counts the eigenvalues that hold 99% of their sum."
        caption += cut_note(shown, rows, "rows")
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

    def _name_rows(self, ax: Axes, rows: list[Row], column: str) -> None:
        ax.set_yticks(range(len(rows)), [wrapped(self.sheet.label(self.lines[row])) for row in rows])
        mark_choices(ax, {row: (self.lines[row][column], place) for place, row in enumerate(rows)})

"""A leaderboard as people read it: few columns, as plain text that each format escapes for itself."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from gcdbench.core.registry import KINDS
from gcdbench.core.settings import short_name, telling_apart
from gcdbench.results.leaderboard import difference_column
from gcdbench.results.rows import SHORT_NAMES
from gcdbench.results.significance import ALPHA, POWER
from gcdbench.store.records import SUBSETS

Line = Mapping[Any, Any]
_RECIPES = ("method.", "evaluator.", "estimator.", "training.")


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None
    """What it sorts by."""


class Column(NamedTuple):
    heading: str
    cell: Callable[[Line], Cell]
    is_number: bool = True


@dataclass(frozen=True)
class DisplayTable:
    shared: str
    """The settings that all rows have, which keeps the table narrow."""
    settings: list[str]
    """The table's columns that tell rows apart."""
    columns: list[Column]
    lines: list[Line]
    notes: list[str]

    @classmethod
    def of(cls, table: pd.DataFrame, *, wide: bool) -> "DisplayTable":
        """`wide` is for pages, which have more room than a terminal."""
        lines: list[Line] = list(table.to_dict("records"))
        measured = [line for line in lines if not is_published(line)]
        names = [
            name
            for name in itertools.takewhile(lambda name: name != "all", table.columns)
            if name != "origin"
        ]
        values = {name: {_setting(line, name) for line in measured} - {""} for name in names}
        always = {"method", "ffn", *(["backbone"] if len(measured) < len(lines) else [])}
        always |= set() if _all_chose(measured) else {"select"}
        shared = {name: min(seen) for name, seen in values.items() if len(seen) == 1 and name not in always}
        hidden = _of_recipes(measured, names)
        settings = [name for name in names if values[name] and name not in shared and name not in hidden]

        candidates = [*map(_setting_column, settings), *_measures(measured, wide)]
        columns = [column for column in candidates if any(column.cell(line).text for line in lines)]
        said = ", ".join(f"{name} {value}" for name, value in shared.items() if value != "given")
        return cls(
            said,
            [name for name in settings if name not in ("seeds", "select")],
            columns,
            lines,
            _notes(lines),
        )

    @property
    def cells(self) -> list[list[Cell]]:
        return [[column.cell(line) for column in self.columns] for line in self.lines]

    @cached_property
    def _telling(self) -> set[str]:
        """Without those that follow from the method, or that validation chose, if the rest suffice."""

        def distinct(names: set[str]) -> int:
            return len({tuple(str(line[name]) for name in names) for line in self.lines})

        apart = telling_apart(_dotted(self.lines, self.settings))
        names = {"method", *(name.removesuffix(".name") for name in apart)}
        fewer = names - _chosen(self.lines)
        return fewer if distinct(fewer) == distinct(names) else names

    def label(self, line: Line, without: Sequence[str] = ()) -> str:
        """A row's name in a figure."""
        telling = self._telling - {*without}
        names = [name for name in self.settings if name in telling and line[name] is not None]
        return " ".join(
            str(line[name]) if name in KINDS else f"{short_name(name)}={line[name]}" for name in names
        )


def is_published(line: Line) -> bool:
    return bool(line.get("origin") == "published")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _setting(line: Line, name: str) -> str:
    if name == "seeds" and not is_published(line) and line["seeds"] < line["seeds_asked"]:
        return f"{line['seeds']} of {line['seeds_asked']}"
    return "" if line[name] is None else str(line[name])


def _setting_column(name: str) -> Column:
    def cell(line: Line) -> Cell:
        mark = "published: " if name == "method" and is_published(line) else ""
        return Cell(mark + _setting(line, name), line[name] if isinstance(line[name], int | float) else None)

    return Column(short_name(name), cell, is_number=False)


def _dotted(lines: Sequence[Line], settings: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {f"{name}.name" if name in KINDS else name: line[name] for name in settings if line[name] is not None}
        for line in lines
    ]


def _chosen(lines: Sequence[Line]) -> set[str]:
    """Words among which are the settings that validation chose."""
    return {word for line in lines for word in (line["select"] or "").split()}


def _all_chose(lines: Sequence[Line]) -> bool:
    """Apart from the rows that have no such setting, as a frozen one has no rate."""
    chosen = _chosen(lines)
    columns = {name for line in lines for name in line if SHORT_NAMES.get(name, name) in chosen}
    return bool(columns) and all(
        line["select"] or all(line[name] is None for name in columns) for line in lines
    )


def _of_recipes(lines: Sequence[Line], settings: Sequence[str]) -> set[str]:
    """Settings that only follow from the method or the evaluator. The CSV has them."""
    kept = {*telling_apart(_dotted(lines, settings)), *_chosen(lines), "training.epochs", "estimator.name"}
    return {name for name in settings if name.startswith(_RECIPES)} - kept


def _measures(lines: Sequence[Line], wide: bool) -> list[Column]:
    columns = [_plain("Rank", "rank", "{}")] if wide else []
    columns += [_score(subset.title(), subset) for subset in SUBSETS]
    if any(line["num_classes"] != "given" for line in lines):
        columns += [_score("Classes", "class_count"), _score("Error %", "class_count_error")]
    columns += [_score(f"Held-out {subset.title()}", f"held_out_{subset}") for subset in SUBSETS]
    if len({line["baseline"] for line in lines} - {None}) > 1:
        columns.append(_text("Against", "baseline"))
    columns += [_difference("all"), _p_value("all")]
    if wide:
        columns += [_plain("Seeds needed", "seeds_needed", "{}")]
        columns += [make(subset) for subset in SUBSETS[1:] for make in (_difference, _p_value)]
        columns += [_plain("Entropy", "entropy", "{:.2f}"), _plain("Log rank", "log_rank", "{:.2f}")]
        columns += [
            _plain("Parameters", "trained_parameters", "{:,}"),
            _plain("Seconds", "seconds", "{:,.0f}"),
        ]
    published = [_plain("Gap", "gap", "{:+.1f}"), _text("Source", "source"), _text("Note", "note")]
    return [*columns, _text("warnings", "warnings"), *published]


def _text(heading: str, name: str) -> Column:
    return Column(heading, lambda line: Cell(line.get(name) or ""), is_number=False)


def _plain(heading: str, name: str, form: str) -> Column:
    return Column(
        heading,
        lambda line: Cell() if is_missing(value := line.get(name)) else Cell(form.format(value), value),
    )


def _score(heading: str, name: str) -> Column:
    def cell(line: Line) -> Cell:
        if not is_missing(quoted := line.get(f"published_{name}")):
            return Cell(f"({quoted:.1f})")
        if is_missing(mean := line.get(name)):
            return Cell()
        return Cell(
            f"{mean:.1f}" + ("" if is_missing(deviation := line[f"{name}_sd"]) else f" ± {deviation:.1f}"),
            mean,
        )

    return Column(heading, cell)


def _difference(subset: str) -> Column:
    def cell(line: Line) -> Cell:
        delta, low, high = (
            line[difference_column(name, subset)] for name in ("delta", "delta_low", "delta_high")
        )
        if is_missing(delta):
            return Cell()
        return Cell(f"{delta:+.1f}" + ("" if is_missing(low) else f" [{low:+.1f}, {high:+.1f}]"), delta)

    return Column(f"Δ {subset.title()}", cell)


def _p_value(subset: str) -> Column:
    def cell(line: Line) -> Cell:
        if is_missing(p := line[difference_column("p_holm", subset)]):
            return Cell()
        return Cell(("<0.001" if p < 0.001 else f"{p:.3f}") + ("*" if p < ALPHA else ""), p)

    return Column("p" if subset == "all" else f"p {subset.title()}", cell)


def _notes(lines: Sequence[Line]) -> list[str]:
    notes = []
    if baselines := {line["baseline"] for line in lines} - {None}:
        against = f"the row with {min(baselines)}" if len(baselines) == 1 else "a row's baseline"
        notes.append(f"Δ is the seed-paired difference from {against}.")
        if needed := sorted(line["seeds_needed"] for line in lines if line["seeds_needed"]):
            seeds = f"{needed[0]:,}" + (f" to {needed[-1]:,}" if needed[-1] > needed[0] else "")
            notes[-1] += (
                f" It has its 95% interval, and p is Holm-corrected over the table (* below {ALPHA})."
            )
            notes.append(
                f"At these spreads, finding a true gain of one point with {POWER:.0%} power takes about "
                f"{seeds} seeds."
            )
        else:
            notes[-1] += " An interval needs two shared seeds or more, with different results."
    if any(map(is_published, lines)):
        notes.append(
            "Scores in brackets are published, not measured, and are in no rank or mean. Gap is the "
            "measured All less theirs."
        )
    elif "origin" in lines[0]:
        notes.append("No published score is bundled for these datasets and methods.")
    return notes

"""A leaderboard as people read it: a few columns of plain text, which each format escapes for itself."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from gcdbench.results.continual import FORGETTING, subset_titles
from gcdbench.results.labels import short_name
from gcdbench.results.leaderboard import BUDGET, difference_column
from gcdbench.results.marks import letters, meaning
from gcdbench.results.render.numbers import FEWER_PAIRS, Line, difference_text, is_missing, p_text, score_text
from gcdbench.results.rows import PRECISION, column_of
from gcdbench.results.significance import ALPHA, POWER
from gcdbench.store.records import SUBSETS


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None
    """The value to sort by."""


class Column(NamedTuple):
    heading: str
    cell: Callable[[Line], Cell]
    is_number: bool = True


class Block(NamedTuple):
    """The rows of one protocol."""

    title: str
    lines: list[Line]


class DisplayTable:
    """Chooses the columns and writes the notes, for the table that `gcdbench.leaderboard` returns."""

    def __init__(self, table: pd.DataFrame) -> None:
        measured = [line for line in table.to_dict("records") if line.get("origin") != "published"]
        self.lines: list[Line] = list(_with_short_names(measured))
        self.blocks = [
            Block(f"{protocol}. Scored on {(lines := list(group))[0]['scored']}.", lines)
            for protocol, group in itertools.groupby(self.lines, key=lambda line: line["protocol"])
        ]
        self._is_pooled = any(line["unit"] not in (None, "seed") for line in self.lines)
        against = list(dict.fromkeys(line["baseline"] for line in self.lines if line["baseline"]))
        self._letters = dict(zip(against, letters(), strict=False))
        sources = dict.fromkeys(filter(None, map(_source, self.lines)))
        self._sources = {source: number for number, source in enumerate(sources, 1)}

        counts = Counter(name for line in self.lines for name in line["warnings"].split())
        self.warnings = {
            name: f"{name} ({self._how_many(count)}): {meaning(name)}"
            for name, count in sorted(counts.items())
        }
        """One line for each warning."""
        self.marked = [name for name in self.warnings if counts[name] < len(self.lines)]
        """The warnings that only some rows have, and that are therefore marked on those rows."""

        titles = table.attrs.get("titles") or subset_titles([False])
        seeds = {_seeds(line) for line in self.lines}
        self.name = Column("Method", lambda line: Cell(line["short_name"]), is_number=False)
        self.main = self._filled(
            _plain("Rank", "rank", "{}"),
            self.name,
            *[Column("Seeds", lambda line: Cell(_seeds(line), line["seeds"]))] * (len(seeds) > 1),
            *(_score(titles[subset], subset) for subset in SUBSETS),
            _difference("all"),
            _p_value("all"),
            *[Column("vs", self._letter, is_number=False)] * (len(against) > 1),
        )
        """The columns that every format shows."""
        self.further = self._filled(*self._further_columns())
        """The columns that are needed to read these rows fairly, such as the class count."""
        self.details = self._filled(*self._group_columns("known", "novel"), *_detail_columns(titles))
        """The columns that the terminal leaves out."""
        self.warning_column = Column("Warnings", self._own_warnings, is_number=False)

        evaluators = {line["evaluator"] for line in self.lines} - {"imported"}
        choices = {line["select"] for line in self.lines}
        starts = {line.get("ffn.init") for line in self.lines} - {None}
        shared = [("evaluator", evaluators), ("ffn.init", starts), ("seeds", seeds), ("select", choices)]
        self.shared = ", ".join(
            f"{name} {min(values)}" for name, values in shared if len(values) == 1 and None not in values
        )
        """The settings that all rows have."""

    @property
    def notes(self) -> list[str]:
        return [*self._difference_notes(), *self._unpaired_notes(), *self._published_notes()]

    def _filled(self, *columns: Column) -> list[Column]:
        return [column for column in columns if any(column.cell(line).text for line in self.lines)]

    def _how_many(self, count: int) -> str:
        return "all rows" if count == len(self.lines) > 1 else f"{count:,} row{'s' * (count > 1)}"

    def _letter(self, line: Line) -> Cell:
        return Cell(self._letters.get(line["baseline"], ""))

    def _own_warnings(self, line: Line) -> Cell:
        return Cell(", ".join(name for name in (line["warnings"] or "").split() if name in self.marked))

    def _further_columns(self) -> Iterator[Column]:
        yield _plain("Published", "published_all", "({:.1f})")
        yield _plain("Gap", "gap", "{:+z.1f}")
        yield Column(
            "Source", lambda line: Cell(f"[{self._sources[text]}]" if (text := _source(line)) else "")
        )
        if any(line["num_classes"] != "given" for line in self.lines):
            yield from (_score("Classes", "class_count"), _score("Error %", "class_count_error"))
        if FORGETTING in self.lines[0]:
            yield from (_score("Forgetting", FORGETTING), _difference(FORGETTING), _p_value(FORGETTING))
        yield from (_score(f"Held-out {subset.title()}", f"held_out_{subset}") for subset in SUBSETS)
        yield from self._group_columns("all")
        unequal = {path for line in self.lines for path in line["unequal"].split()}
        yield from (_plain(heading, path, "{}") for path, heading in BUDGET.items() if path in unequal)
        yield Column("Chosen", lambda line: Cell(_chosen_values(line)), is_number=False)

    def _group_columns(self, *subsets: str) -> Iterator[Column]:
        for name in self.lines[0]:
            group, _, subset = name.removeprefix("group/").rpartition("/")
            if name.startswith("group/") and subset in subsets:
                yield _score(f"{subset.title()} ({group})", name)

    def _difference_notes(self) -> Iterator[str]:
        if searches := dict.fromkeys(_search(line) for line in self.lines if _chosen_values(line)):
            yield f"Chosen is the value of {'; '.join(searches)}."
        if len(self._letters) == 1:
            yield f"Δ is the paired difference from the row with {min(self._letters)}."
        elif self._letters:
            baselines = "; ".join(f"({letter}) {text}" for text, letter in self._letters.items())
            yield f"Δ is the paired difference from the row with {baselines}."
        else:
            return
        if fewer := [line["name"] for line in self.lines if line["unpaired_runs"]]:
            yield f"For {_first_and_count(fewer)}, {FEWER_PAIRS}."
        tested = [line for line in self.lines if line["seeds_needed"]]
        units = dict.fromkeys(line["unit"] for line in tested or self.lines if line["unit"])
        unit = " or ".join("seed" if each == "seed" else f"value of {each}" for each in units)
        if not tested:
            yield "An interval needs two shared seeds or more, with different results."
            return
        yield (
            f"Δ has its 95% interval, and p is Holm-corrected over the table's {len(tested):,} "
            f"test{'s' * (len(tested) > 1)} (* below {ALPHA})."
        )
        if self._is_pooled:
            yield f"The unit of a test is one {unit}, averaged over each row's seeds."
        needed = sorted(line["seeds_needed"] for line in tested)
        count = f"{needed[0]:,}" + (f" to {needed[-1]:,}" if needed[-1] > needed[0] else "")
        yield (
            f"At these spreads, finding a true gain of one point with {POWER:.0%} power takes about {count} "
            f"{'such units' if self._is_pooled else 'seeds'}."
        )

    def _unpaired_notes(self) -> Iterator[str]:
        for reason in dict.fromkeys(line["unpaired"] for line in self.lines if line["unpaired"]):
            lines = [line for line in self.lines if line["unpaired"] == reason]
            advice = " Another --baseline KEY=VALUE can decide." if lines[0]["tied_baselines"] else ""
            yield f"No Δ for {_first_and_count([line['name'] for line in lines])}: {reason}.{advice}"
        if any(re.search(r"[ .]precision=", line["name"]) for line in self.lines):
            yield f"--pool {PRECISION} counts runs at different precisions as seeds of one row."

    def _published_notes(self) -> Iterator[str]:
        if self._sources:
            yield (
                "Scores in brackets are published, not measured, and are in no rank or mean. Gap is the "
                "measured All minus theirs."
            )
            yield from (f"[{number}] {source}." for source, number in self._sources.items())
        elif "published_source" in self.lines[0]:
            yield "No published score is bundled for these datasets and methods."


def _with_short_names(lines: Sequence[Line]) -> Iterator[Line]:
    """Shortens an add-on's row to `+ Name` where it stands under the row that it was added to."""
    above = None
    for line in lines:
        if line["addition"] and above == (line["protocol"], line["baseline_name"]):
            name = f"  {line['addition']}"
        else:
            name = line["name"]
            above = line["protocol"], name
        yield {**line, "short_name": name}


def _first_and_count(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def _source(line: Line) -> str:
    return "; ".join(filter(None, map(line.get, ("published_source", "published_note"))))


def _seeds(line: Line) -> str:
    return f"{line['seeds']}" + (f" of {line['seeds_asked']}" if line["seeds"] < line["seeds_asked"] else "")


def _search(line: Line) -> str:
    """Says what was searched and how, such as `lr (validation: best of 3)`."""
    paths = " / ".join(map(short_name, line["select_over"].split()))
    return f"{paths} ({line['select'].removesuffix(' in ' + line['select_over'])})"


def _chosen_values(line: Line) -> str:
    values = [
        str(value)
        for path in (line["select_over"] or "").split()
        if (value := line[column_of(path)]) is not None
    ]
    return values[0] if len(set(values)) == 1 else " / ".join(values)


def _detail_columns(titles: Mapping[str, str]) -> Iterator[Column]:
    yield from (make(subset, titles[subset]) for subset in SUBSETS[1:] for make in (_difference, _p_value))
    yield _plain("Seeds needed", "seeds_needed", "{}")
    yield from (_plain("Entropy", "entropy", "{:.2f}"), _plain("Log rank", "log_rank", "{:.2f}"))
    yield from (_plain("Parameters", "trained_parameters", "{:,}"), _plain("Seconds", "seconds", "{:,.0f}"))


def _plain(heading: str, name: str, form: str) -> Column:
    def cell(line: Line) -> Cell:
        value = line.get(name)
        return (
            Cell()
            if is_missing(value)
            else Cell(form.format(value), None if isinstance(value, str) else value)
        )

    return Column(heading, cell)


def _score(heading: str, name: str) -> Column:
    def cell(line: Line) -> Cell:
        return Cell(text, line[name]) if (text := score_text(line, name)) else Cell()

    return Column(heading, cell)


def _difference(subset: str, title: str = "") -> Column:
    def cell(line: Line) -> Cell:
        text = difference_text(line, subset)
        return Cell(text, line[difference_column("delta", subset)]) if text else Cell()

    return Column(f"Δ {title or subset.title()}", cell)


def _p_value(subset: str, title: str = "") -> Column:
    def cell(line: Line) -> Cell:
        return (
            Cell(text, line[difference_column("p_holm", subset)])
            if (text := p_text(line, subset))
            else Cell()
        )

    return Column("p" if subset == "all" else f"p {title or subset.title()}", cell)

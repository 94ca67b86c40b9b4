"""Chooses the lines and the datasets of a paper's table, and the one source of each score."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gcdbench.core import registry
from gcdbench.results.conditions import Conditions, as_text, parse_conditions, satisfies
from gcdbench.results.continual import is_continual
from gcdbench.results.headings import Heading
from gcdbench.results.labels import Label, natural_order, symbol
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.paper.ticks import PARTS_OF
from gcdbench.results.published import (
    components_of,
    folded,
    is_quotable,
    nearest_backbones,
    protocol_departures,
    title_of,
)
from gcdbench.results.rows import Row
from gcdbench.store.records import QuotedScore

_PLAIN = {"ffn.name": ("standard",), "addons": ("",)}
"""A line of `table.rows` has these, unless it says something about them."""
_SAME_TASK = {"image size", "views"}
"""Rows that depart from the papers only in these share a block with the published scores."""

Name = tuple[str, ...]
"""A base method and each addition to it."""


class Dataset(NamedTuple):
    """A group of columns."""

    title: str
    details: str
    heading: Heading
    rows: list[Row]


@dataclass
class Entry:
    """One line of the table."""

    name: Name
    label: Label
    place: int
    """Its position in `table.rows`, if there are any."""
    scores: dict[str, Row | QuotedScore] = field(default_factory=dict)
    """By the key of their dataset."""

    @property
    def rows(self) -> list[Row]:
        return [each for each in self.scores.values() if isinstance(each, Row)]


class _Choice(NamedTuple):
    """One of `table.rows`."""

    name: str
    conditions: Conditions
    source: str


class Contents:
    """What a leaderboard's `layout` asks for. With `published`, that includes quoted scores."""

    def __init__(self, board: Leaderboard, *, published: bool) -> None:
        self.board = board
        self.unmatched: list[str] = []
        """The rows and datasets that the config or the user's lists name, and that nothing fits."""
        self.datasets = dict(self._datasets())
        self._lines: defaultdict[str, dict[Name, Entry]] = defaultdict(dict)
        choices = [self._choice(*each) for each in board.layout.rows] or [_Choice("", {}, "")]
        self._add_measured(choices)
        if published:
            self._add_quoted(choices)
        self.blocks = {title: _in_order(list(lines.values())) for title, lines in self._lines.items()}
        self.entries = [entry for block in self.blocks.values() for entry in block]
        self.rows = list(dict.fromkeys(row for entry in self.entries for row in entry.rows))
        filled = {entry.place for entry in self.entries}
        self.unmatched += [
            choice.name or as_text(choice.conditions)
            for place, choice in enumerate(choices)
            if place not in filled
            and (published or not any(_fits(score, choice) for score in board.published.scores))
        ]

    def _datasets(self) -> Iterator[tuple[str, Dataset]]:
        found: dict[str, Dataset] = {}
        for protocol, heading in self.board.headings.items():
            if rows := list(filter(self.board.counts, self.board.groups[protocol])):
                own = Dataset(heading.dataset_title, heading.brackets().strip(), heading, [])
                found.setdefault(heading.data_title(), own).rows.extend(rows)
        for name, texts in self.board.layout.datasets or [("", [])]:
            conditions = parse_conditions(texts, self.board.rows, "table.datasets")
            fitting = {key: own for key, own in found.items() if satisfies(own.rows[0], conditions)}
            self.unmatched += [] if fitting else [name or as_text(conditions)]
            for key, own in fitting.items():
                details = key * (len(fitting) > 1)
                yield key, own._replace(title=name, details=details) if name else own

    def _choice(self, name: str, texts: Sequence[str]) -> _Choice:
        conditions = dict(parse_conditions(texts, self.board.rows, "table.rows"))
        (source,) = conditions.pop("source", [""])
        sections = {path.partition(".")[0] for path in conditions}
        plain = {path: own for path, own in _PLAIN.items() if path.partition(".")[0] not in sections}
        return _Choice(name, conditions | plain, str(source))

    def _add_measured(self, choices: Sequence[_Choice]) -> None:
        rows = list(dict.fromkeys(row for own in self.datasets.values() for row in own.rows))
        chosen = [
            [row for row in rows if satisfies(row, own.conditions) and not own.source] for own in choices
        ]
        labels = self.board.labels(list(dict.fromkeys(row for own in chosen for row in own)))
        for place, (choice, own) in enumerate(zip(choices, chosen, strict=True)):
            names = _names(choice.name, self.board.labels(own) if choice.name else labels)
            members = set(own)
            for protocol, heading in self.board.headings.items():
                for row in (row for row in self.board.groups[protocol] if row in members):
                    # A row without views is in several blocks, where another row may have its name.
                    for number in itertools.count(1):
                        name = _split(" + ".join(names[row]) + f" #{number}" * (number > 1))
                        entry = self._entry(heading.model_title(), Entry(name, labels[row], place))
                        if entry.scores.setdefault(heading.data_title(), row) is row:
                            break

    def _add_quoted(self, choices: Sequence[_Choice]) -> None:
        lists, columns = self.board.published, self._quoted_columns()
        unknown = {score.dataset for score in lists.own if folded(score.dataset) not in columns}
        self.unmatched += sorted(unknown - set(registry.names("dataset")))
        scores = [score for score in lists.scores if folded(score.dataset) in columns]
        rows = [row for lines in self._lines.values() for entry in lines.values() for row in entry.rows]
        known, own = {score.backbone for score in scores}, set(lists.own)
        nearest = {name for row in rows for name in nearest_backbones(row, known)} or known
        blocks = {name: self._block_for(name, set(columns.values())) for name in known}
        measured = {
            (title, column, components_of(row))
            for title, lines in self._lines.items()
            for entry in lines.values()
            for column, row in entry.scores.items()
        }
        # There are more published additions than a table holds, so by default only ours are quoted.
        additions = {("standard", ""), *(components_of(row)[1:] for row in rows)}
        for place, choice in enumerate(choices):
            for score in (score for score in scores if _fits(score, choice)):
                block, column = blocks[score.backbone], columns[folded(score.dataset)]
                is_wanted = choice.conditions or components_of(score)[1:] in additions
                is_near = score.backbone in nearest or "backbone.name" in choice.conditions
                is_measured = not choice.source and (block, column, components_of(score)) in measured
                if ((is_wanted and is_near) or score in own) and not is_measured:
                    label = _label(score)
                    usual = " + ".join(label.parts()) + f" ({choice.source})" * bool(choice.source)
                    entry = self._entry(block, Entry(_split(choice.name or usual), label, place))
                    entry.scores.setdefault(column, score)

    def _entry(self, block: str, new: Entry) -> Entry:
        return self._lines[block].setdefault(new.name, new)

    def _quoted_columns(self) -> dict[str, str]:
        """The key of the column for each name that a list can give a dataset. A standard split is first."""
        columns: dict[str, str] = {}
        for key, own in sorted(
            self.datasets.items(), key=lambda pair: "split" in protocol_departures(pair[1].rows[0], "")
        ):
            if is_quotable(own.rows[0]) and not is_continual(own.rows[0].settings):
                columns = dict.fromkeys(map(folded, (own.heading.dataset, own.title)), key) | columns
        return columns

    def _block_for(self, backbone: str, columns: set[str]) -> str:
        """Quoted scores join the measured block that is nearest to the papers, if that solves their task."""
        departures = {
            title: {
                part
                for entry in lines.values()
                for column, row in entry.scores.items()
                if isinstance(row, Row)
                for part in protocol_departures(row, backbone)
                if part != "split" or column in columns
            }
            for title, lines in self._lines.items()
        }
        fitting = [title for title, parts in departures.items() if parts <= _SAME_TASK]
        apart = f"{title_of('backbone', backbone)}, as published on the standard splits"
        return min(fitting, key=lambda title: len(departures[title]), default=apart)


def _fits(score: QuotedScore, choice: _Choice) -> bool:
    own = {f"{kind}.name": getattr(score, kind) for kind in ("method", "ffn", "backbone", "dataset")}
    own["addons"] = score.addons
    has_source = choice.source in ("", "published") or choice.source.casefold() in score.source.casefold()
    is_one_method = "method.name" in choice.conditions or not choice.name
    return (has_source and is_one_method) and all(
        path in own and folded(own[path]) in map(folded, values) for path, values in choice.conditions.items()
    )


def _label(score: QuotedScore) -> Label:
    addons = tuple(score.addons.split())
    components = [("method", score.method), ("ffn", score.ffn), *(("addon", name) for name in addons)]
    titles = {f"{kind} {name}": title_of(kind, name) for kind, name in components}
    return Label(score.method, score.ffn, addons, (), titles=titles)


def _split(name: str) -> Name:
    return tuple(name.split(" + "))


def _names(name: str, labels: dict[Row, Label]) -> dict[Row, Name]:
    """Where the user's name fits several rows, each gets what tells it from the others."""
    if not name:
        return {row: label.parts() for row, label in labels.items()}
    are_alike = len({(own.method, own.ffn, own.addons, own.remarks) for own in labels.values()}) == 1
    details = {
        row: ", ".join([*(f"{symbol(path)}={value}" for path, value in own.settings), own.note]).strip(", ")
        if are_alike
        else ", ".join(own.parts())
        for row, own in labels.items()
    }
    is_needed = len(set(details.values())) > 1
    return {row: _split(f"{name} ({own})" if is_needed and own else name) for row, own in details.items()}


def _in_order(entries: list[Entry]) -> list[Entry]:
    """After the user's order: quoted methods from the worst, `frozen`, and each addition under its base."""
    measured = {entry.name[0] for entry in entries if entry.rows}
    quoted = {
        entry.name[0]: statistics.fmean(getattr(score, "all", 0) for score in entry.scores.values())
        for entry in entries
        if entry.name[0] not in measured and len(entry.name) == 1
    }

    def place(entry: Entry) -> tuple[Any, ...]:
        base, *additions = entry.name
        return (
            entry.place,
            base in measured,
            quoted.get(base, 0),
            entry.label.method != "frozen",
            natural_order(base),
            len(PARTS_OF.get(entry.label.ffn, ())),  # ConGCD's ablations come before the full method
            len(additions),
            natural_order(additions),
        )

    return sorted(entries, key=place)

"""Reads lists of published scores: the bundled one, and those that a config gives under `published`."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from gcdbench.config.table import Table
from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute
from gcdbench.data.datasets.table_files import Column, NoHeaderError, read_table
from gcdbench.store.records import SUBSETS, QuotedScore, TableLayout

_REQUIRED = {
    "method": "method",
    "backbone": "backbone",
    "dataset": "dataset",
    "all": "all",
    "known": "known old",
    "novel": "novel new",
}
_OPTIONAL = {name: name for name in ("ffn", "addons", "source", "leak", "note")}
_OPTIONAL["cite"] = "cite citekey citation citationkey bibtex bibtexkey"
_NO_SCORE = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "nan", "null", "none")
_SCORE = re.compile(r"(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?)\s*%?\s*(?:(?:±|\+/?-)\s*[\d.,]+\s*%?)?")
"""No accuracy reaches 1,000, so a comma is always a decimal comma."""


def layout_of(table: Table, files: Sequence[str]) -> TableLayout | None:
    """Joins a config's `table` and the content of its `published` files, as a plan stores them."""
    lists = [(str(path), read_published(path)) for path in map(absolute, files)]
    for words in table.sources:
        sources = {score.source for own in (bundled_scores(), *dict(lists).values()) for score in own}
        if not any(words.casefold() in source.casefold() for source in sources):
            raise InputError(
                f"table.sources: no source has {words!r}. They are: {'; '.join(sorted(sources))}."
            )
    return TableLayout(**table._asdict(), published=lists) if any(table) or files else None


def users_scores(layout: TableLayout) -> list[QuotedScore]:
    """Reads each file again, so that an edit counts at once. On another machine, the plan's copy serves."""
    return [
        score
        for name, stored in layout.published
        for score in (read_published(Path(name)) if Path(name).is_file() else stored)
    ]


@cache
def bundled_scores() -> list[QuotedScore]:
    return read_published(Path(__file__).with_name("published.csv"))


def read_published(path: Path) -> list[QuotedScore]:
    """Reads a list. A line without scores may give a method's citation key alone."""
    if not path.is_file():
        raise InputError(f"published: {path} is not a file. Give a CSV file with published scores.")
    wanted = {role: Column("its heading", None, [usual]) for role, usual in _REQUIRED.items()}
    try:
        table = read_table(path, wanted)
    except NoHeaderError as error:
        found = ", ".join(map(repr, error.rows[0])) if error.rows else "none"
        raise InputError(
            f"published: {path} needs the columns {', '.join(_REQUIRED)}, with commas between them, and a "
            f"line for each method on each dataset. Its headings are: {found}."
        ) from None
    places = table.places | {
        role: Column("", None, [usual]).find(table.header) for role, usual in _OPTIONAL.items()
    }
    return [
        _score({role: " ".join(cells[own[0]].split()) for role, own in places.items() if own}, path, line)
        for line, cells in table.rows.items()
    ]


def _score(cells: dict[str, str], path: Path, line: int) -> QuotedScore:
    place, given = f"published: {path}, line {line}", {role: text for role, text in cells.items() if text}
    scores = {subset: _percent(cells[subset], f"{place}: {subset}") for subset in SUBSETS}
    only_cites = "cite" in given and not any(scores.values())
    for role in ("method",) if only_cites else ("method", "backbone", "dataset", "all"):
        if not (given | scores).get(role):
            raise InputError(f"{place}: {role} is empty. Fill it in, or delete the line.")
    if not only_cites and max(filter(None, scores.values())) <= 1:
        raise InputError(f"{place}: {cells['all']} looks like a fraction. Give accuracies in percent.")
    if not re.fullmatch(r"[\w:./+,-]*", cite := cells.get("cite", "").replace(", ", ",")):
        raise InputError(f"{place}: {cite!r} is not a citation key. Give the key alone, such as vaze2022gcd.")
    return QuotedScore.model_validate({"source": path.name} | given | scores | {"cite": cite})


def _percent(text: str, place: str) -> float | None:
    if text.lower() in _NO_SCORE:
        return None
    if not (found := _SCORE.fullmatch(text.lower())) or (value := float(found[1].replace(",", "."))) > 100:
        raise InputError(f"{place} is {text!r}. Give an accuracy in percent, such as 61.5.")
    return value

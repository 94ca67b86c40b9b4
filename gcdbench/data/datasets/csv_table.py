"""A list of image paths and labels, as spreadsheets and people write it. Every cell is text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gcdbench.core.errors import InputError
from gcdbench.core.files import csv_text
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.own import by_name, class_name
from gcdbench.data.datasets.typed_paths import locate

_HEADINGS = {
    "path": {
        "filepath",
        "file",
        "filename",
        "image",
        "imagepath",
        "imagefile",
        "imagename",
        "img",
        "imgpath",
    },
    "label": {"class", "classname", "category", "labelname"},
}
_SEPARATORS = ",;\t|"
_MOST_ROWS_ABOVE_THE_HEADER = 50


class Row(NamedTuple):
    line: int
    path: str
    label: str


def read_csv(table: Path, *, labelled: bool) -> Listing:
    rows = list(_rows(table, ("path", "label") if labelled else ("path",)))
    if not rows:
        raise InputError(f"{table} lists no image under its header. Add one row for each.")
    _require_plain_labels(table, rows)
    pictures, first = locate([row.path for row in rows], table.parent), dict[str, int]()
    for index, (row, picture) in enumerate(zip(rows, pictures, strict=True)):
        earlier = rows[first.setdefault(str(picture.source), index)]
        if earlier.label != row.label:
            raise InputError(
                f"{table}, lines {earlier.line} and {row.line}: {row.path} has the labels {earlier.label!r} "
                f"and {row.label!r}. Keep one."
            )
    return by_name(pictures, [row.label for row in rows]).only(list(first.values()))


def _rows(table: Path, wanted: Sequence[str]) -> Iterator[Row]:
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(table.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    header, columns, records = _find_header(table, text, wanted)
    for line, cells in records:
        if not any(cells) or cells == header or _is_remark(cells[0]):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{table}, line {line}: {len(cells)} cells under {len(header)} headings. Put double quotes "
                "around a cell that holds the separator."
            )
        path, *label = (csv_text(cells[column]) if column < len(cells) else "" for column in columns)
        if not path or "\n" in path:
            raise InputError(f"{table}, line {line}: expected one path, got {path[:60]!r}. Mend the row.")
        yield Row(line, path, class_name("".join(label)))


def _is_remark(cell: str) -> bool:
    """A comment, or the fence around a table that was copied from Markdown."""
    return cell.startswith(("# ", "```")) and not Path(cell).suffix


Records = Iterator[tuple[int, list[str]]]


def _find_header(table: Path, text: str, wanted: Sequence[str]) -> tuple[list[str], list[int], Records]:
    """The separator is the one under which some early row names the columns."""
    # The most frequent goes first, in case one heading alone is wanted.
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        records = _records(table, text, separator)
        for line, cells in itertools.islice(records, _MOST_ROWS_ABOVE_THE_HEADER):
            matches = [_columns_for(name, cells) for name in wanted]
            if not all(matches):
                continue
            for name, found in zip(wanted, matches, strict=True):
                if len(found) > 1:
                    raise InputError(
                        f"{table}, line {line}: the {name} could be in {cells[found[0]]!r} or "
                        f"{cells[found[1]]!r}. Name just one column `{name}`."
                    )
            return cells, [found[0] for found in matches], records
    start = text.strip().partition("\n")[0][:60]
    raise InputError(
        f"{table} has no header with {' and '.join(f'`{name}`' for name in wanted)}: it starts with "
        f"{start!r}. Add the line `{','.join(wanted)}` above the rows, and save it as CSV in UTF-8."
    )


def _records(table: Path, text: str, separator: str) -> Records:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip(" \t\n\xa0\ufeff\u200b\x1a\0") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{table}, line {line}: {error}. Check its quotes, and save it as CSV.") from None


def _columns_for(name: str, cells: Sequence[str]) -> list[int]:
    headings = [re.sub(r"[\W_]", "", cell.casefold()).removesuffix("s") for cell in cells]
    aliases = {alias.removesuffix("s") for alias in _HEADINGS[name]}
    exact = [column for column, heading in enumerate(headings) if heading == name]
    return exact or [column for column, heading in enumerate(headings) if heading in aliases]


def _require_plain_labels(table: Path, rows: Sequence[Row]) -> None:
    """Refuse labels that may or may not be meant as classes of their own."""
    spellings: dict[str, Row] = {}
    for row in rows:
        if "\n" in row.label:
            raise InputError(
                f"{table}, line {row.line}: the label runs over several lines. Check its quotes."
            )
        first = spellings.setdefault(" ".join(row.label.casefold().split()), row)
        if first.label != row.label:
            raise InputError(
                f"{table}, lines {first.line} and {row.line}: the labels {first.label!r} and {row.label!r} "
                "differ only in case or spacing. Spell them alike, or give two classes clearly different "
                "names."
            )
    if "-1" in spellings and "" not in spellings:
        raise InputError(
            f"{table}, line {spellings['-1'].line}: the label -1 may be a class, or mean no label. Leave the "
            "cell empty for no label, or rename the class."
        )

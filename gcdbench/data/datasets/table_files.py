"""Reads a CSV, JSON Lines or Excel file as text, and finds its columns. Labels and predictions share this."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from gcdbench.core.errors import InputError
from gcdbench.core.files import csv_text
from gcdbench.data.datasets.own import letters_of
from gcdbench.data.folders import names_an_image

_JSON_LINES, _WORKBOOKS = (".jsonl", ".ndjson"), (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", *_JSON_LINES, *_WORKBOOKS)
_READ, _RIVALS = ["utf_8", "utf_16", "cp1252"], ["cp1251", "gb18030", "cp932", "cp949"]
"""Almost any bytes are valid Windows-1252, so that reading is certain only if it beats its rivals."""
NO_SPACES = "Spaces do not separate columns, so put a comma or a tab between them."
_MOST_ROWS_ABOVE_THE_HEADER = 50
_MOST_HEADINGS_SHOWN = 30
_MOST_CELLS = 10_000_000


class NotATableError(InputError):
    """A file cannot be read as a table of images: it is in another format, or lacks the columns."""


class NoHeaderError(NotATableError):
    """No row of a table names the wanted columns. `rows` are its first ones, from the likeliest header."""

    def __init__(self, message: str, rows: Sequence[list[str]] = ()) -> None:
        super().__init__(message)
        self.rows = rows


class Column(NamedTuple):
    """Says how to find a column of a table."""

    setting: str
    """The setting or option with which the user can name it."""
    named: Sequence[str] | None
    """The headings that the user gave."""
    usual: Sequence[str] = ()
    """Otherwise, groups of headings in lower case. A later group counts only if no earlier one is there."""

    def find(self, header: Sequence[str]) -> list[int]:
        """Returns the position of every heading that fits."""
        if self.named:
            matches = [
                [place for place, cell in enumerate(header) if cell == name]
                or [place for place, cell in enumerate(header) if cell.casefold() == name.casefold()]
                for name in self.named
            ]
            return [place for each in matches for place in each] if all(matches) else []
        headings = [letters_of(cell).removesuffix("s") for cell in header]
        for group in self.usual:
            aliases = {alias.removesuffix("s") for alias in group.split()}
            if found := [place for place, heading in enumerate(headings) if heading in aliases]:
                return found
        return []


class TextTable(NamedTuple):
    """A table whose cells are all text."""

    form: str
    """How the file was read, such as "CSV in utf-8"."""
    header: list[str]
    rows: dict[int, list[str]]
    """The cells of each row under the header, by its line number."""
    places: dict[str, list[int]]
    """The position of each wanted column. One-hot labels have several."""

    def column(self, place: int) -> list[str]:
        return [cells[place] for cells in self.rows.values()]


_Rows = dict[int, list[str]]
"""The cells of each row, by its line number."""


def read_table(
    path: Path, wanted: Mapping[str, Column], encoding: str | None = None, encoding_setting: str = ""
) -> TextTable:
    """Reads the table under the first row that has a heading for every wanted column.

    Args:
        path: The file. Any suffix but those of JSON Lines and Excel means CSV.
        wanted: The columns, by their role.
        encoding: The text's encoding, if the user gave one.
        encoding_setting: The setting with which they can give it, if there is one.
    """
    if path.suffix.lower() in _WORKBOOKS:
        sheets = _workbook(path)
    else:
        text, used = _decode(path, encoding, encoding_setting)
        text = text.replace("\0", "")  # a writer that was interrupted can leave such padding
        if path.suffix.lower() in _JSON_LINES:
            sheets = {f"JSON Lines in {used}": _json_lines(path, text)}
        else:
            sheets = {f"CSV in {used}": _csv(path, text)}
    for form, rows in sheets.items():
        for line, header in islice(rows.items(), _MOST_ROWS_ABOVE_THE_HEADER):
            places = {role: column.find(header) for role, column in wanted.items()}
            if not all(places.values()):
                continue
            for role, found in places.items():
                if len(found) > len(wanted[role].named or [role]):
                    raise InputError(
                        f"{path}, line {line}: the {role} could be in {header[found[0]]!r} or "
                        f"{header[found[1]]!r}. Set {wanted[role].setting} to a heading that only one "
                        "column has."
                    )
            return TextTable(form, header, _rows_under(path, rows, line), places)
    raise _no_header(path, sheets, wanted)


def _decode(path: Path, encoding: str | None, setting: str) -> tuple[str, str]:
    from charset_normalizer import from_bytes

    fix = (
        f"Set {setting} to the one that it was saved in, such as cp1252 or gbk, or save"
        if setting
        else "Save"
    )
    if encoding:
        try:
            return path.read_bytes().decode(encoding), encoding
        except UnicodeError as error:
            raise InputError(f"{path} is not in {encoding} ({error}). {fix} it as UTF-8.") from None
    # No threshold of noise applies, since a table of paths and symbols is not prose.
    matches = from_bytes(
        path.read_bytes(), cp_isolation=_READ + _RIVALS, threshold=inf, preemptive_behaviour=False
    )
    best = min(matches, key=lambda m: (m.encoding[:3] != "utf", m.chaos, m.encoding in _READ), default=None)
    if best is None or best.encoding not in _READ:
        raise InputError(f"{path} is not in UTF-8, and its encoding is uncertain. {fix} it as UTF-8.")
    return str(best), best.encoding.replace("_", "-")


def _csv(path: Path, text: str) -> _Rows:
    import pandas as pd

    lines = io.StringIO(text, newline=None).readlines() or [""]
    # pandas would take the separator from the first line alone, which may be a title.
    separator = max("\t;|,", key=lambda each: sum(each in line for line in lines))
    widths = [line.count(separator) + 1 for line in lines]
    try:
        frame = pd.read_csv(
            io.StringIO("".join(lines)),
            sep=separator,
            names=range(max(widths)),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        raise InputError(f"{path} cannot be read as CSV ({str(error).strip()}). Check its quotes.") from None
    rows = _as_rows(frame.to_numpy())
    for cells, width in zip(rows.values(), widths, strict=False):
        while len(cells) > width and not cells[-1]:  # pandas pads short rows, which would widen the header
            cells.pop()
    return rows


def _json_lines(path: Path, text: str) -> _Rows:
    import pandas as pd

    try:
        frame = pd.read_json(
            io.StringIO(text.removeprefix("\ufeff"), newline=None),
            lines=True,
            dtype=False,
            precise_float=True,
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} cannot be read as JSON Lines ({error}). Put one object on each line, such as "
            '{"path": "a.jpg", "label": "wren"}.'
        ) from None
    return _as_rows([frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy()], start=0)


def _workbook(path: Path) -> dict[str, _Rows]:
    """pandas' own reader would turn merged cells and errors such as #N/A into empty labels."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    except Exception as error:  # openpyxl raises many kinds for a damaged file
        raise NotATableError(
            f"{path} cannot be read as an Excel workbook ({error}). Save it again, or export it as CSV."
        ) from None
    found = {}
    for sheet in sheets:
        if sheet.max_row * sheet.max_column > _MOST_CELLS:
            raise InputError(
                f"{path}: the sheet {sheet.title!r} spans {sheet.dimensions}, which is over the limit of "
                f"{_MOST_CELLS:,} cells. Delete its empty rows and columns, or export it as CSV."
            )
        found[f"the sheet {sheet.title!r}"] = rows = _as_rows(sheet.values)
        for area in sheet.merged_cells.ranges:  # a label that is merged down is stored only in its first row
            for line in range(area.min_row, area.max_row + 1):
                rows[line][area.min_col - 1] = rows[area.min_row][area.min_col - 1]
    return found


def _as_rows(rows: Iterable[Iterable[Any]], start: int = 1) -> _Rows:
    return {
        line: [csv_text(_as_text(value).strip(" \t\n\xa0\ufeff\u200b\x1a\0")) for value in values]
        for line, values in enumerate(rows, start)
    }


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))  # several labels are then refused, and one is read
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # JSON can spell half of a character, which could not be written to a file later.
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def _rows_under(path: Path, rows: _Rows, header_line: int) -> _Rows:
    """Leaves out empty rows, repeated headers, comments and the fence around a table from Markdown."""
    header, kept = rows[header_line], {}
    for line, cells in rows.items():
        is_comment = cells[0].startswith(("# ", "```")) and not Path(cells[0]).suffix
        if line <= header_line or not any(cells) or cells == header or is_comment:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} headings. Put double quotes "
                "around a cell that holds the separator."
            )
        kept[line] = cells + [""] * (len(header) - len(cells))
    return kept


def _no_header(path: Path, sheets: Mapping[str, _Rows], wanted: Mapping[str, Column]) -> NoHeaderError:
    """Shows the row that is most likely the header, with the settings that would make it understood."""
    starts = {form: list(islice(rows.values(), _MOST_ROWS_ABOVE_THE_HEADER)) for form, rows in sheets.items()}
    candidates = [(form, rows[row:]) for form, rows in starts.items() for row in range(len(rows))]
    form, rows = max(candidates, key=lambda each: sum(map(bool, each[1][0])), default=("", [[]]))
    header, first_line = rows[0], ",".join(wanted)
    if not any(header):
        return NoHeaderError(f"{path} is empty. Give it the header `{first_line}`, and a row for each image.")
    spaces = f" {NO_SPACES}" * (len(header) == 1 and " " in header[0])
    if any(map(names_an_image, header)):
        return NoHeaderError(
            f"{path} is a plain list with no header, with lines such as {' '.join(header)[:80]!r}. Add a "
            f"first line that names its columns, such as `{first_line}`.{spaces}"
        )
    missing = {role: column for role, column in wanted.items() if not column.find(header)}
    lacks = " and no ".join(
        f"column {', '.join(map(repr, column.named))}" if column.named else f"{role} column"
        for role, column in missing.items()
    )
    shown = ", ".join(repr(cell[:40]) for cell in header[:_MOST_HEADINGS_SHOWN])
    settings = " and ".join(column.setting for column in missing.values())
    return NoHeaderError(
        f"{path}, read as {form}, has no {lacks} in its header: {shown}. Set {settings} to the heading to "
        f"use. If there is no header, add the line `{first_line}`.{spaces}",
        rows,
    )

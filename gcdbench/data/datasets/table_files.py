"""Reads CSV, JSON Lines and Excel files into rows of text cells."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gcdbench.core.errors import InputError

Records = Iterator[tuple[int, list[str]]]
"""Each row's line number and its cells."""

_JSON_LINES, _WORKBOOKS = (".jsonl", ".ndjson"), (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", *_JSON_LINES, *_WORKBOOKS)
_SEPARATORS = ",;\t|"
_MOST_CELLS = 10_000_000


class NotATableError(InputError):
    """A file cannot be read as a table of images: it is in another format, or lacks the columns."""


class Reading(NamedTuple):
    """One way to divide a file into rows: by one separator, or from one sheet."""

    form: str
    """How the file was read, such as "CSV in utf-8"."""
    records: Records
    guessed_encoding: str = ""
    """The encoding, unless it is Unicode or the user named it."""


def readings(path: Path, encoding: str | None) -> list[Reading]:
    """Returns the ways to read a file, the likeliest first."""
    if path.suffix.lower() in _WORKBOOKS:
        return _sheets(path)
    text, used = _text(path, encoding)
    guessed = "" if encoding or re.match("utf|ascii", used) else used
    if path.suffix.lower() in _JSON_LINES:
        return [Reading(f"JSON Lines in {used}", _json_records(path, text), guessed)]
    separators = sorted(_SEPARATORS, key=text.count, reverse=True)
    return [Reading(f"CSV in {used}", _csv_records(path, text, each), guessed) for each in separators]


def _text(path: Path, encoding: str | None) -> tuple[str, str]:
    from bs4.dammit import UnicodeDammit

    if not encoding:
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
        return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    try:
        return path.read_bytes().decode(encoding).removeprefix("\ufeff"), encoding
    except UnicodeError as error:
        raise InputError(
            f"dataset.encoding: {path} is not in {encoding} ({error}). Give the encoding that it was saved "
            "in, or save it as UTF-8."
        ) from None


def _csv_records(path: Path, text: str, separator: str) -> Records:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, _as_cells(cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotes, and save it as CSV.") from None


def _json_records(path: Path, text: str) -> Records:
    """The keys of all objects together form the header."""
    objects = {}
    for line, content in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            objects[line] = json.loads(content.strip() or "{}", parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            objects[line] = None
        if not isinstance(objects[line], dict):
            raise InputError(
                f"{path}, line {line}: expected one JSON object, such as "
                f'{{"path": "a.jpg", "label": "wren"}}, got {content.strip()[:60]!r}.'
            )
    keys = list(dict.fromkeys(key for each in objects.values() for key in each))
    yield 1, _as_cells(keys)
    for line, each in objects.items():
        yield line, _as_cells(map(each.get, keys))


def _sheets(path: Path) -> list[Reading]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    except Exception as error:  # openpyxl raises many kinds for a damaged file
        raise NotATableError(
            f"{path} cannot be read as an Excel workbook ({error}). Save it again, or export it as CSV."
        ) from None
    return [Reading(f"the sheet {sheet.title!r}", _sheet_records(path, sheet)) for sheet in sheets]


def _sheet_records(path: Path, sheet: Any) -> Records:
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise InputError(
            f"{path}: the sheet {sheet.title!r} spans {sheet.dimensions}, which is over the limit of "
            f"{_MOST_CELLS:,} cells. Delete its empty rows and columns, or export it as CSV."
        )
    rows = list(map(_as_cells, sheet.values))
    # A label that was merged down over several rows is stored only in the first.
    for area in sheet.merged_cells.ranges:
        for row in rows[area.min_row : area.max_row]:
            row[area.min_col - 1] = rows[area.min_row - 1][area.min_col - 1]
    yield from enumerate(rows, start=1)


def _as_cells(values: Iterable[Any]) -> list[str]:
    return [_as_text(value).strip(" \t\n\xa0\ufeff\u200b\x1a\0") for value in values]


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))  # several labels are then refused, and one is read
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # JSON can spell half of a character, which could not be written to a file later.
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()

"""Reads a table of image paths and labels, as spreadsheets and people write it. Every cell is text."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.files import csv_text
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.own import OwnParams, by_name, class_name, letters_of, require_distinct_names
from gcdbench.data.datasets.table_files import NotATableError, Reading, readings
from gcdbench.data.datasets.typed_paths import locate, same_file_key
from gcdbench.data.images import Picture

# For each role, the headings that can have it. Those of a later group count only if no earlier one is there.
_HEADINGS = {
    "path": (
        "path",
        "filepath file filename image imagepath imagefile imagename img imgpath",
        "id imageid imgid imgname fname",
    ),
    "label": ("label", "class classname category labelname", "labelid classid categoryid target"),
}
_MOST_ROWS_ABOVE_THE_HEADER = 50
_MOST_HEADINGS_SHOWN = 30
_ONE_HOT = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}

_Wanted = Mapping[str, Sequence[str] | None]
"""For each role of a column, the headings that the user set, or None for the usual ones."""


class _Row(NamedTuple):
    line: int
    path: str
    label: str
    truth: str


class _Header(NamedTuple):
    reading: Reading
    cells: list[str]
    columns: dict[str, list[int]]
    """The position of each role's column. One-hot labels have several."""


def read_table(table: Path, params: OwnParams, *, labelled: bool = True) -> Listing:
    """Lists the images of a CSV, JSON Lines or Excel file. Without `labelled`, only the paths are read."""
    wanted: dict[str, Sequence[str] | None] = {"path": [params.path_column] if params.path_column else None}
    if labelled:
        wanted["label"] = params.label_column or None
        wanted |= {"truth": [params.truth_column]} if params.truth_column else {}
    header = _find_header(table, params.encoding, wanted)
    rows = list(_rows(table, header))
    if not rows:
        raise NotATableError(f"{table} lists no image under its header. Add one row for each.")
    warnings = _check_encoding(table, header.reading, rows)
    pictures, where = locate([row.path for row in rows], table, params.image_folder, header.reading.form)
    kept = _first_mentions(table, rows, pictures, params)
    listing = _with_classes(table, [rows[each] for each in kept], [pictures[each] for each in kept], params)

    columns = ", ".join(
        f"the {role}s from {', '.join(repr(header.cells[column]) for column in found)}"
        for role, found in header.columns.items()
    ).replace("the truths from", "the true classes from")
    notes = [f"Read {table} as {header.reading.form}, with {columns}. The images are in {where}."]
    if repeats := len(rows) - len(kept):
        notes.append(f"Rows that repeat an earlier row's image, and were skipped: {repeats:,}.")
    return replace(listing, notes=[*notes, *listing.notes], warnings={**listing.warnings, **warnings})


def _with_classes(
    table: Path, rows: Sequence[_Row], pictures: Sequence[Picture], params: OwnParams
) -> Listing:
    def place(position: int) -> str:
        return f"{table}, line {rows[position].line}"

    listing = by_name(pictures, [row.label for row in rows], params, place)
    if params.truth_column:
        labels = [class_name(row.label, params) for row in rows]
        for position, (row, label) in enumerate(zip(rows, labels, strict=True)):
            if not (truth := class_name(row.truth, params)) or label not in ("", truth):
                raise InputError(
                    f"{place(position)}: the label is {row.label!r}, and the true class is {row.truth!r}. "
                    "Every image needs a true class, and a label must be that class or empty."
                )
        listing = by_name(pictures, [row.truth for row in rows], params, place)
        listing = replace(listing, labelled=list(map(bool, labels)))
    require_distinct_names(listing, place)
    return listing


def _first_mentions(
    table: Path, rows: Sequence[_Row], pictures: Sequence[Picture], params: OwnParams
) -> list[int]:
    """Returns the first row of each file. Later rows must give that file the same label."""
    first: dict[object, int] = {}
    conflicts, key = [], same_file_key()
    for position, (row, picture) in enumerate(zip(rows, pictures, strict=True)):
        earlier = rows[first.setdefault(key(picture), position)]
        for before, now in ((earlier.label, row.label), (earlier.truth, row.truth)):
            if before != now and class_name(before, params) != class_name(now, params):
                conflicts.append(
                    f"lines {earlier.line} and {row.line}: {row.path} has the labels {before!r} and {now!r}"
                )
    if conflicts:
        raise InputError(f"{table} gives an image two labels. Keep one:\n{first_few(conflicts)}")
    return list(first.values())


def _rows(table: Path, header: _Header) -> Iterator[_Row]:
    width = len(header.cells)
    for line, cells in header.reading.records:
        if not any(cells) or cells == header.cells or _is_comment(cells[0]):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{table}, line {line}: {len(cells)} cells under {width} headings. Put double quotes around "
                "a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        found = {
            role: [csv_text(cells[each]) for each in columns] for role, columns in header.columns.items()
        }
        (path,), labels, (truth,) = found["path"], found.get("label", [""]), found.get("truth", [""])
        if not path or "\n" in path or "\0" in path:
            raise InputError(f"{table}, line {line}: expected one path, got {path[:60]!r}. Fix the row.")
        if len(labels) > 1:
            names = [header.cells[column] for column in header.columns["label"]]
            labels = [_one_hot_label(names, labels, f"{table}, line {line}")]
        if "\n" in labels[0] + truth:
            raise InputError(
                f"{table}, line {line}: the label runs over several lines, or lists several classes. Give "
                "one class, and check the quotes."
            )
        yield _Row(line, path, labels[0], truth)


def _one_hot_label(names: Sequence[str], cells: Sequence[str], place: str) -> str:
    marks = [_ONE_HOT.get(cell.casefold()) for cell in cells]
    if None in marks or marks.count(True) > 1:
        raise InputError(
            f"{place}: the one-hot columns of dataset.label_column hold {', '.join(cells)[:80]}. Each must "
            "be 0 or 1, with at most one 1."
        )
    return names[marks.index(True)] if True in marks else ""


def _is_comment(cell: str) -> bool:
    """Also matches the fence around a table that was copied from Markdown."""
    return cell.startswith(("# ", "```")) and not Path(cell).suffix


def _find_header(table: Path, encoding: str | None, wanted: _Wanted) -> _Header:
    """Finds the separator or sheet with which an early row names all the wanted columns."""
    seen: list[tuple[Reading, list[list[str]]]] = []
    for reading in readings(table, encoding):
        seen.append((reading, []))
        for line, cells in itertools.islice(reading.records, _MOST_ROWS_ABOVE_THE_HEADER):
            seen[-1][1].append(cells)
            columns = {role: _columns_for(role, names, cells) for role, names in wanted.items()}
            if not all(columns.values()):
                continue
            for role, found in columns.items():
                if len(found) > len(wanted[role] or [role]):
                    raise InputError(
                        f"{table}, line {line}: the {role} could be in {cells[found[0]]!r} or "
                        f"{cells[found[1]]!r}. Set dataset.{role}_column to a heading that only one "
                        "column has."
                    )
            return _Header(reading, cells, columns)
    reading, start = max(seen, key=lambda each: max(map(_filled, each[1]), default=0))
    raise NotATableError(f"{table}, read as {reading.form}, {_explain_header(start, wanted)}")


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _columns_for(role: str, names: Sequence[str] | None, cells: Sequence[str]) -> list[int]:
    if names:
        matches = [
            [column for column, cell in enumerate(cells) if cell == name]
            or [column for column, cell in enumerate(cells) if cell.casefold() == name.casefold()]
            for name in names
        ]
        return list(itertools.chain(*matches)) if all(matches) else []
    headings = [letters_of(cell).removesuffix("s") for cell in cells]
    for group in _HEADINGS[role]:
        aliases = {alias.removesuffix("s") for alias in group.split()}
        if found := [column for column, heading in enumerate(headings) if heading in aliases]:
            return found
    return []


def _explain_header(start: Sequence[list[str]], wanted: _Wanted) -> str:
    """Shows the row that is most likely the header, with the settings that would make it understood."""
    if not any(map(any, start)):
        return "is empty. Give it the header `path,label`, and one row for each image."
    header, *rows = start[max(range(len(start)), key=lambda row: _filled(start[row])) :]
    missing = [role for role, names in wanted.items() if not _columns_for(role, names, header)]
    shown = ", ".join(repr(cell[:40]) for cell in header[:_MOST_HEADINGS_SHOWN])
    lacks = " and no ".join(
        f"column {', '.join(map(repr, names))}" if (names := wanted[role]) else f"{role} column"
        for role in missing
    )
    found = f"has no {lacks} in its header: {shown}{', ...' * (len(header) > _MOST_HEADINGS_SHOWN)}."
    one_hot = [
        heading
        for column, heading in enumerate(header)
        if rows and all(cell.casefold() in _ONE_HOT for row in rows for cell in row[column : column + 1])
    ]
    if "label" in missing and _filled(one_hot) > 1:
        listed = json.dumps(list(filter(None, one_hot)), ensure_ascii=False)
        return f"{found} The labels look one-hot. If they are, set dataset.label_column to {listed}."
    settings = " and ".join(f"dataset.{role}_column" for role in missing)
    return (
        f"{found} Set {settings} to the heading to use. If there is no header, add the line "
        f"`{','.join(wanted)}`. If the text is garbled, set dataset.encoding."
    )


def _check_encoding(table: Path, reading: Reading, rows: Sequence[_Row]) -> dict[str, str]:
    """Almost any bytes are valid Windows-1252, so decoding them without an error proves nothing."""
    if not (encoding := reading.guessed_encoding):
        return {}
    advice = (
        "Set dataset.encoding to the encoding that it was saved in, such as cp1252, cp1251, gbk or "
        "shift_jis, or save it as UTF-8."
    )
    for row in rows:
        # No Western word has three accented letters in a row, but other scripts come out as just that.
        if encoding == "cp1252" and re.search(r"[^\x00-\x7f]{3}", row.label):
            raise InputError(
                f"{table}, line {row.line}: the file is not in UTF-8, and in {encoding} the label reads "
                f"{row.label!r}. {advice}"
            )
    examples = [text for row in rows for text in (row.label, row.truth) if not text.isascii()]
    if not examples:
        return {}
    return {
        "encoding": f"{table.name} is not in UTF-8, and was read as {encoding}, in which a label reads "
        f"{examples[0]!r}. Other encodings would give other names. {advice}"
    }

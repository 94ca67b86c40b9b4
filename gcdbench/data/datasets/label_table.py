"""Reads a table of image paths and labels, as spreadsheets and people write it. Every cell is text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.own import (
    SKIP_CONFLICTS,
    OwnParams,
    by_name,
    class_name,
    group_name,
    plain_number,
    require_distinct_names,
)
from gcdbench.data.datasets.table_files import Column, NoHeaderError, NotATableError, TextTable, read_table
from gcdbench.data.datasets.typed_paths import locate, same_file_key
from gcdbench.data.images import Picture

PATH_HEADINGS = (
    "path",
    "filepath file filename image imagepath imagefile imagename img imgpath",
    "id imageid imgid imgname fname",
)
LABEL_HEADINGS = ("label", "class classname category labelname", "labelid classid categoryid target")
_CONTENTS = {"path": "paths", "label": "labels", "truth": "true classes", "group": "groups"}
_ONE_HOT = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}


class _Row(NamedTuple):
    line: int
    path: str
    label: str
    truth: str
    group: str


def read_labels(file: Path, params: OwnParams, *, labelled: bool = True) -> Listing:
    """Lists the images of a CSV, JSON Lines or Excel file. Without `labelled`, only the paths are read."""
    path_column = [params.path_column] if params.path_column else None
    wanted = {"path": Column("dataset.path_column", path_column, PATH_HEADINGS)}
    if labelled:
        wanted["label"] = Column("dataset.label_column", params.label_column, LABEL_HEADINGS)
    if labelled and params.truth_column:
        wanted["truth"] = Column("dataset.truth_column", [params.truth_column])
    if labelled and params.group_column:
        wanted["group"] = Column("dataset.group_column", [params.group_column])
    try:
        table = read_table(file, wanted, params.encoding, "dataset.encoding")
    except NoHeaderError as error:
        raise NotATableError(f"{error}{_one_hot_advice(error.rows) * labelled}") from None
    if not (rows := list(_rows(file, table, params))):
        raise NotATableError(f"{file} lists no image under its header. Add one row for each.")
    pictures, where = locate([row.path for row in rows], file, params.image_folder, table.form)
    kept = _first_mentions(file, rows, pictures, params)
    listing = _with_classes(file, list(kept), list(kept.values()), params)
    if "group" in wanted:
        listing = replace(listing, groups=_groups(file, table, list(kept)))

    columns = ", ".join(
        f"the {_CONTENTS[role]} from {', '.join(repr(table.header[place]) for place in places)}"
        for role, places in table.places.items()
    )
    notes = [f"Read {file} as {table.form}, with {columns}. The images are in {where}."]
    if repeats := len(rows) - len(kept):
        notes.append(f"Rows that repeat an earlier row's image, and were skipped: {repeats:,}.")
    return replace(listing, notes=[*notes, *listing.notes])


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


def _groups(file: Path, table: TextTable, rows: Sequence[_Row]) -> list[str]:
    if table.places["group"] in (table.places["label"], table.places.get("truth")):
        raise InputError(
            "dataset.group_column: that column holds the classes, which training must not see. Each run's "
            "classes.csv has the accuracy by class."
        )
    spellings: dict[str, str] = {}
    for row in rows:
        if not row.group or "\n" in row.group:
            raise InputError(
                f"{file}, line {row.line}: expected one group, got {row.group[:60]!r}. Fix the row."
            )
        if (first := spellings.setdefault(" ".join(row.group.casefold().split()), row.group)) != row.group:
            raise InputError(
                f"{file}, line {row.line}: the groups {first!r} and {row.group!r} differ only in case or "
                "spacing. Spell them alike."
            )
    return [row.group for row in rows]


def _first_mentions(
    table: Path, rows: Sequence[_Row], pictures: Sequence[Picture], params: OwnParams
) -> dict[_Row, Picture]:
    """Returns the first row of each file. Later rows must give that file the same label.

    Under `skip_conflicts` one that does not is kept too, so that the split finds the image and leaves it out.
    """
    first: dict[object, tuple[_Row, Picture]] = {}
    kept, conflicts, key = {}, [], same_file_key()
    for row, picture in zip(rows, pictures, strict=True):
        earlier, own = first.setdefault(key(picture), (row, picture))
        found = [
            f"lines {earlier.line} and {row.line}: {row.path} has the labels {before!r} and {now!r}"
            for before, now in ((earlier.label, row.label), (earlier.truth, row.truth))
            if before != now and class_name(before, params) != class_name(now, params)
        ]
        if earlier.group != row.group:
            raise InputError(
                f"{table}, lines {earlier.line} and {row.line}: {row.path} has the groups {earlier.group!r} "
                f"and {row.group!r}. Keep one."
            )
        conflicts += found
        if found or row is earlier:
            kept[row] = own
    if conflicts and not params.skip_conflicts:
        raise InputError(f"{table} gives an image two labels. {SKIP_CONFLICTS}:\n{first_few(conflicts)}")
    return kept


def _rows(file: Path, table: TextTable, params: OwnParams) -> Iterator[_Row]:
    for line, cells in table.rows.items():
        found = {role: [cells[place] for place in places] for role, places in table.places.items()}
        (path,), labels, (truth,) = found["path"], found.get("label", [""]), found.get("truth", [""])
        if not path or "\n" in path or "\0" in path:
            raise InputError(f"{file}, line {line}: expected one path, got {path[:60]!r}. Fix the row.")
        if len(labels) > 1:
            names = [table.header[place] for place in table.places["label"]]
            labels = [_one_hot_label(names, labels, f"{file}, line {line}")]
        if "\n" in labels[0] + truth:
            raise InputError(
                f"{file}, line {line}: the label runs over several lines, or lists several classes. Give "
                "one class, and check the quotes."
            )
        label, truth = map(plain_number if params.numeric_labels else str, (labels[0], truth))
        yield _Row(line, path, label, truth, group_name(found.get("group", [""])[0], params))


def _one_hot_label(names: Sequence[str], cells: Sequence[str], place: str) -> str:
    marks = [_ONE_HOT.get(cell.casefold()) for cell in cells]
    if None in marks or marks.count(True) > 1:
        raise InputError(
            f"{place}: the one-hot columns of dataset.label_column hold {', '.join(cells)[:80]}. Each must "
            "be 0 or 1, with at most one 1."
        )
    return names[marks.index(True)] if True in marks else ""


def _one_hot_advice(rows: Sequence[list[str]]) -> str:
    """`rows` are the start of a table whose columns were not found."""
    marked = [
        heading
        for place, heading in enumerate(rows[0] if len(rows) > 1 else ())
        if heading and all(cell.casefold() in _ONE_HOT for row in rows[1:] for cell in row[place : place + 1])
    ]
    listed = json.dumps(marked, ensure_ascii=False)
    return f" If the labels are one-hot, set dataset.label_column to {listed}." * (len(marked) > 1)

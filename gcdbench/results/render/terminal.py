"""Lays a leaderboard out as lines of text that fit a terminal.

Rich's own tables take seconds for a large grid, and cut cells short to make them fit.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

from gcdbench.core.files import printable
from gcdbench.results.paper.table import PaperTable
from gcdbench.results.render.numbers import Line
from gcdbench.results.render.table import Cell, Column, DisplayTable

_GAP = 2
_NARROWEST_NAME, _COMFORTABLE_NAME = 12, 24


def as_lines(display: DisplayTable, width: int) -> Iterator[tuple[str, bool]]:
    """Yields each line, and whether it is a heading. Columns that do not fit go into a further table."""
    marks = {name: f"!{number}" for number, name in enumerate(display.marked, 1)}

    def marked_name(line: Line) -> Cell:
        own = [marks[name] for name in (line["warnings"] or "").split() if name in marks]
        return Cell(" ".join([line["short_name"], *own]))

    name = display.name._replace(cell=marked_name)
    main = [name if column is display.name else column for column in display.main]
    main = [column._replace(heading="#") if column.heading == "Rank" else column for column in main]
    widths = {
        column: max(
            map(cell_len, [column.heading, *(printable(column.cell(line).text) for line in display.lines)])
        )
        for column in [*main, *display.further]
    }

    def room_for_name(columns: Sequence[Column]) -> int:
        return width - sum(widths[column] + _GAP for column in columns if column is not name)

    tables = [main]
    for column in display.further:
        if room_for_name([*tables[-1], column]) < min(widths[name], _COMFORTABLE_NAME):
            tables.append([name])
        tables[-1].append(column)

    yield from ((line, False) for line in _wrapped(display.shared, width))
    for block in display.blocks:
        yield "", False
        yield from ((line, False) for line in _wrapped(block.title, width))
        for columns in tables:
            own = widths | {name: max(_NARROWEST_NAME, min(widths[name], room_for_name(columns)))}
            layout = [(own[column], column.is_number) for column in columns]
            yield from [("", False)] * (columns is not main)
            yield from ((line, True) for line in _row([column.heading for column in columns], layout))
            yield "─" * (sum(own[column] + _GAP for column in columns) - _GAP), False
            for line in block.lines:
                yield from (
                    (text, False) for text in _row([each.cell(line).text for each in columns], layout)
                )
    warnings = [f"{marks.get(key, '!')} {text}" for key, text in display.warnings.items()]
    for note in ["", *display.notes, *warnings] if display.notes or warnings else ():
        yield from ((line, False) for line in _wrapped(note, width) or [""])


def paper_as_lines(table: PaperTable, width: int) -> Iterator[tuple[str, bool]]:
    """As `as_lines`, for a paper's table. Datasets that do not fit go into a further table."""
    headings = [*table.lead, *(each for group in table.groups for each in group.headings)]
    blocks = {title: [list(map(str, line)) for line in block] for title, block in table.blocks.items()}
    columns = zip(headings, *(line for block in blocks.values() for line in block), strict=True)
    widths = [min(max(cell_len(printable(text)) for text in column), width // 2) for column in columns]

    def span(places: Iterable[int]) -> int:
        return sum(widths[place] + _GAP for place in places) - _GAP

    lead, parts = range(len(table.lead)), list[list[tuple[str, range]]]()
    for name, own in table.groups:
        start = parts[-1][-1][1].stop if parts else len(lead)
        places = range(start, start + len(own))
        if len(own) == 1:  # its title would otherwise be broken within a word
            widths[start] = max(widths[start], min(cell_len(str(name)), width // 4))
        if not parts or span([*lead, *range(parts[-1][0][1].start, places.stop)]) > width:
            parts.append([])
        parts[-1].append((str(name), places))
    for part in parts:
        shown = [*lead, *(place for _, places in part for place in places)]
        layout = [(widths[place], place > 0) for place in shown]
        spans = [(span(places), False) for places in (lead, *(places for _, places in part))]
        yield "", False
        yield from ((line, True) for line in _row(["", *(title for title, _ in part)], spans))
        yield from ((line, True) for line in _row([headings[place] for place in shown], layout))
        for title, block in blocks.items():
            yield "─" * span(shown), False
            yield from ((line, True) for line in _wrapped(title, width))
            for cells in block:
                yield from ((line, False) for line in _row([cells[place] for place in shown], layout))
    yield "", False
    yield from ((line, False) for note in table.plain_notes() for line in _wrapped(note, width))


def _row(texts: Sequence[str], layout: Sequence[tuple[int, bool]]) -> Iterator[str]:
    """`layout` has each column's width, and whether it holds numbers. A long name takes several lines."""
    cells = [_wrapped(text, width, at_hyphens=True) for text, (width, _) in zip(texts, layout, strict=True)]
    for place in range(max(1, *map(len, cells))):
        padded = []
        for (width, is_number), lines in zip(layout, cells, strict=True):
            text = lines[place] if place < len(lines) else ""
            gap = " " * (width - cell_len(text))
            padded.append(gap + text if is_number else text + gap)
        yield (" " * _GAP).join(padded).rstrip()


def _wrapped(text: str, width: int, *, at_hyphens: bool = False) -> list[str]:
    if cell_len(text := printable(text)) <= width:
        return [text] if text else []
    lines = textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=at_hyphens)
    return [piece for line in lines for piece in chop_cells(line, width)]  # some characters are two wide

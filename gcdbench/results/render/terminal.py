"""Lays a leaderboard out as lines of text that fit a terminal.

Rich's own tables take seconds for a large grid, and cut cells short to make them fit.
"""

import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from gcdbench.core.files import printable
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
            yield from [("", False)] * (columns is not main)
            yield from ((line, True) for line in _row(columns, [column.heading for column in columns], own))
            yield "─" * (sum(own[column] + _GAP for column in columns) - _GAP), False
            for line in block.lines:
                yield from (
                    (text, False) for text in _row(columns, [each.cell(line).text for each in columns], own)
                )
    warnings = [f"{marks.get(key, '!')} {text}" for key, text in display.warnings.items()]
    for note in ["", *display.notes, *warnings] if display.notes or warnings else ():
        yield from ((line, False) for line in _wrapped(note, width) or [""])


def _row(columns: Sequence[Column], texts: Sequence[str], widths: dict[Column, int]) -> Iterator[str]:
    """A long name continues on the next line."""
    cells = [
        _wrapped(text, widths[column], at_hyphens=True) for column, text in zip(columns, texts, strict=True)
    ]
    for place in range(max(1, *map(len, cells))):
        padded = []
        for column, lines in zip(columns, cells, strict=True):
            text = lines[place] if place < len(lines) else ""
            gap = " " * (widths[column] - cell_len(text))
            padded.append(gap + text if column.is_number else text + gap)
        yield (" " * _GAP).join(padded).rstrip()


def _wrapped(text: str, width: int, *, at_hyphens: bool = False) -> list[str]:
    if cell_len(text := printable(text)) <= width:
        return [text] if text else []
    lines = textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=at_hyphens)
    return [piece for line in lines for piece in chop_cells(line, width)]  # some characters are two wide

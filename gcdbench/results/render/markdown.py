"""Writes a leaderboard as Markdown, with one table for each protocol, and a paper's table."""

import html
import re
from collections.abc import Iterable

from gcdbench.core.files import printable
from gcdbench.results.paper.table import PaperTable, Text
from gcdbench.results.render.table import DisplayTable

_SCORES = "Accuracy in percent, as the mean ± the sample standard deviation over seeds."


def as_markdown(display: DisplayTable) -> str:
    columns = [
        *display.main,
        *display.further,
        *[display.warning_column] * bool(display.marked),
        *display.details,
    ]
    paragraphs = [_escaped(display.shared)]
    for block in display.blocks:
        table = [
            _line(_escaped(column.heading) for column in columns),
            _line("--:" if column.is_number else "---" for column in columns),
            *(_line(_escaped(column.cell(line).text) for column in columns) for line in block.lines),
        ]
        paragraphs += [f"**{_escaped(block.title)}**", "\n".join(table)]
    paragraphs += [" ".join([_SCORES, *map(_escaped, display.notes)])]
    paragraphs += ["\n".join(f"- {_escaped(warning)}" for warning in display.warnings.values())]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def paper_as_markdown(table: PaperTable) -> str:
    headings = [
        *table.lead,
        *(each for title, (first, *others) in table.groups for each in (f"{title} {first}", *others)),
    ]
    lines = [_line(map(_escaped, headings)), _line(["---", *["--:"] * (len(headings) - 1)])]
    for title, block in table.blocks.items():
        lines += [_line([f"*{_escaped(title)}*", *[""] * (len(headings) - 1)])]
        lines += [_line(map(_cell, line)) for line in block]
    return "\n".join(lines) + f"\n\n{_escaped(' '.join(table.plain_notes()))}\n"


def _cell(cell: Text) -> str:
    return f"**{_escaped(str(cell))}**" if cell.is_bold else _escaped(str(cell))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    """Uses entities for the signs that a backslash does not escape in every dialect."""
    plain = html.escape(printable(text).strip(), quote=False)
    return re.sub(
        r"[~$]", lambda found: f"&#{ord(found[0])};", re.sub(r"([\\`*_|]|\](?=[(\[]))", r"\\\1", plain)
    )

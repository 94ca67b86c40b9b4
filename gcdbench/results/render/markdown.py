"""A leaderboard as a Markdown table."""

import html
import re
from collections.abc import Iterable

from gcdbench.results.render.table import DisplayTable

_RANKS = "Means ± sample deviations over seeds. The rank starts again with each protocol."


def as_markdown(sheet: DisplayTable) -> str:
    table = [
        _line(_escaped(column.heading) for column in sheet.columns),
        _line("--:" if column.is_number else "---" for column in sheet.columns),
        *(_line(_escaped(cell.text) for cell in cells) for cells in sheet.cells),
    ]
    notes = [_RANKS, *map(_escaped, sheet.notes)]
    return "\n\n".join([_escaped(sheet.shared), "\n".join(table), *notes]).lstrip() + "\n"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    """As entities where a backslash would not do in every dialect."""
    plain = html.escape(" ".join(text.split()), quote=False)
    return re.sub(
        r"[~$]", lambda found: f"&#{ord(found[0])};", re.sub(r"([\\`*_|]|\](?=[(\[]))", r"\\\1", plain)
    )

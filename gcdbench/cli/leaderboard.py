"""Prints a leaderboard, and the warnings of its runs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from gcdbench.cli.output import console, say, warn
from gcdbench.data.report import DATA_WARNINGS
from gcdbench.store.records import RunRecord

if TYPE_CHECKING:
    import pandas as pd

_LEAST_WIDTH = 100


def show_leaderboard(leaderboard: "pd.DataFrame") -> None:
    from gcdbench.results.render.table import DisplayTable
    from gcdbench.results.render.terminal import as_lines, paper_as_lines

    width = max(_LEAST_WIDTH, console.width)
    lines = [*as_lines(DisplayTable(leaderboard), width)]
    lines += paper_as_lines(paper, width) if (paper := leaderboard.attrs.get("paper")) else ()
    say("")
    for is_heading, group in itertools.groupby(lines, key=lambda line: line[1]):
        text = "\n".join(line for line, _ in group)
        text = text.replace("─", "-") if console.options.ascii_only else text
        console.print(text, style="bold" if is_heading else None, soft_wrap=True)
    for path in leaderboard.attrs["damaged"]:
        warn(f"{path} is damaged, and was left out. The grid that made it will rebuild it.")


def show_run_warnings(records: Iterable[RunRecord], labels: Mapping[str, str]) -> None:
    """Prints each kind of warning once. Those about the data are left out, as the plan has shown them."""
    kinds = defaultdict(list)
    for record in records:
        for name in sorted(record.warnings.keys() - set(DATA_WARNINGS)):
            kinds[name].append(record)
    for name, (first, *others) in kinds.items():
        more = f" and {len(others):,} more run{'s' * (len(others) > 1)}" if others else ""
        warn(f"{labels[first.hash]}{more}: {first.warnings[name]}")

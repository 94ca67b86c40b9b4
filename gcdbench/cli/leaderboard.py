"""Prints a leaderboard in the terminal."""

from typing import TYPE_CHECKING

from rich.cells import cell_len

from gcdbench.cli.output import console, say, warn

if TYPE_CHECKING:
    import pandas as pd


def show_leaderboard(leaderboard: "pd.DataFrame") -> None:
    from gcdbench.results.render.table import DisplayTable

    sheet = DisplayTable.of(leaderboard, wide=False)
    # Laid out here, since rich's tables take seconds for a large grid, and cut cells short to fit.
    columns = []
    for column, cells in zip(sheet.columns, zip(*sheet.cells, strict=True), strict=True):
        texts = [column.heading, *(" ".join(cell.text.split()) for cell in cells)]
        width = max(map(cell_len, texts))
        padded = [(" " * (width - cell_len(text)), text) for text in texts]
        columns.append([gap + text if column.is_number else text + gap for gap, text in padded])
    heading, *rows = map("  ".join, zip(*columns, strict=True))
    say(f"\n{sheet.shared}")
    console.print(heading, style="bold", soft_wrap=True)
    rule = ("-" if console.options.ascii_only else "─") * cell_len(heading)
    say("\n".join([rule, *map(str.rstrip, rows), "", *sheet.notes]))
    for path in leaderboard.attrs["damaged"]:
        warn(f"{path} is damaged, and was left out. The grid that made it will rebuild it.")

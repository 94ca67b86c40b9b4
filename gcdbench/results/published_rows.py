"""Sets published scores below the measured rows of a leaderboard's CSV."""

from typing import Any

import pandas as pd

from gcdbench.results.leaderboard import Leaderboard
from gcdbench.store.records import SUBSETS


def with_published(board: Leaderboard) -> pd.DataFrame:
    """Adds each published score below its measured row, in columns that no mean of `all` can include."""

    lines: list[dict[Any, Any]] = []
    scored = dict.fromkeys(f"published_{subset}" for subset in SUBSETS)
    for row, measured in zip(board.rows, board.table.to_dict("records"), strict=True):
        lines.append({"origin": "measured"} | measured)
        names = {
            name: measured[name] for name in ("dataset", "method", "ffn", "addons", "protocol", "format")
        }
        for each in board.published.beside(row):
            values = {subset: getattr(each.score, subset) for subset in SUBSETS} | dict(each.more)
            scores = {f"published_{name}": value for name, value in values.items()}
            about = {"backbone": each.score.backbone, "source": each.score.source, "note": each.note}
            lines.append({"origin": "published", "gap": each.gap} | names | scores | about)
            scored |= dict.fromkeys(scores)

    numbers = [*scored, "gap"]
    columns = ["origin", *board.table.columns, *numbers, "source", "note"]
    table = pd.DataFrame([dict.fromkeys(columns) | line for line in lines], dtype=object)
    table = table.astype(dict.fromkeys([*board.table.select_dtypes(float).columns, *numbers], float))
    table.attrs = board.table.attrs
    return table

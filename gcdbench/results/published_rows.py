"""Sets published scores below a leaderboard's measured rows."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.published import published_for
from gcdbench.store.records import SUBSETS


def with_published(board: Leaderboard) -> pd.DataFrame:
    """Adds each published score below its measured row, in columns that no mean of `all` can include."""

    def lines() -> Iterator[dict[Any, Any]]:
        for row, measured in zip(board.rows, board.table.to_dict("records"), strict=True):
            yield {"origin": "measured"} | measured
            for each in published_for(row):
                names = {
                    name: measured[name]
                    for name in ("dataset", "method", "ffn", "addons", "protocol", "format")
                }
                scores = {f"published_{subset}": score for subset, score in each.scores.items()}
                yield (
                    names
                    | scores
                    | {
                        "origin": "published",
                        "backbone": each.backbone,
                        "gap": each.gap,
                        "source": each.source,
                        "note": each.note,
                    }
                )

    numbers = [*(f"published_{subset}" for subset in SUBSETS), "gap"]
    columns = ["origin", *board.table.columns, *numbers, "source", "note"]
    table = pd.DataFrame([dict.fromkeys(columns) | line for line in lines()], dtype=object)
    table = table.astype(dict.fromkeys([*board.table.select_dtypes(float).columns, *numbers], float))
    table.attrs = board.table.attrs
    return table

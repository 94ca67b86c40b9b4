"""Says in a few sentences what a grid found. The report begins with them."""

from collections.abc import Iterator, Sequence

from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.marks import has_own_warning
from gcdbench.results.render.numbers import difference_text, is_significant, score_text
from gcdbench.results.rows import Row

_MOST_NAMED = 3


def findings(board: Leaderboard) -> Iterator[str]:
    ranked = {row for row in board.rows if board.lines[row]["rank"]}
    protocols = [protocol for protocol, rows in board.groups.items() if any(row in ranked for row in rows)]
    for protocol in protocols[:_MOST_NAMED]:
        best = max(ranked.intersection(board.groups[protocol]), key=lambda row: (row.mean("all"), row.key))
        where = f"On {board.headings[protocol]}, the" if len(protocols) > 1 else "The"
        line = board.lines[best]
        caveat = f", which is marked {', '.join(best.warnings)}" * has_own_warning(best.warnings)
        yield f"{where} highest ranked mean All is {score_text(line, 'all')}, by {line['name']}{caveat}."
    if len(protocols) > _MOST_NAMED:
        yield f"The leaderboard has {len(protocols) - _MOST_NAMED:,} more protocols."

    compared = [row for row in board.rows if board.lines[row]["delta"] is not None]
    tested = [row for row in compared if board.lines[row]["p_holm"] is not None]
    significant = [row for row in tested if is_significant(board.lines[row], "all")]
    gains, losses = ([row for row in significant if sign * board.lines[row]["delta"] > 0] for sign in (1, -1))
    if significant:
        yield from _differences(board, gains, "above", len(tested))
        yield from _differences(board, losses, "below", len(tested))
    elif tested:
        yield (
            f"No difference from a baseline is significant, of {len(tested):,} tested. That does not show "
            "that the rows are equal."
        )
    elif compared:
        yield "No difference from a baseline could be tested: a test needs two shared seeds or more."


def _differences(board: Leaderboard, rows: Sequence[Row], side: str, tests: int) -> Iterator[str]:
    if not rows:
        yield f"No row is significantly {side} its baseline."
        return
    lines = sorted((board.lines[row] for row in rows), key=lambda line: -abs(line["delta"]))
    named = [f"{each['name']}, {difference_text(each, 'all')} from {each['baseline_name']}" for each in lines]
    more = [f"and {len(named) - _MOST_NAMED:,} more"] * (len(named) > _MOST_NAMED)
    verb = "is significantly {} its baseline" if len(rows) == 1 else "are significantly {} their baselines"
    listed = "; ".join(named[:_MOST_NAMED] + more)
    yield f"{len(rows):,} of {tests:,} tested rows {verb.format(side)}: {listed}."

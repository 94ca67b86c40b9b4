"""Tables and messages. Nothing is read as markup, so users' text stays text."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from gcdbench.grid.ledger import Outcome
from gcdbench.plans import Plan
from gcdbench.records import SUBSETS, OutputFolder
from gcdbench.registry import KINDS
from gcdbench.settings import short_name, telling_apart

if TYPE_CHECKING:
    import pandas as pd

DATA_WARNINGS = ("non-reference", "left-out")
"""The plan gives these once for all runs."""

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


def complain(heading: str, message: str, colour: str = "red") -> None:
    _errors.print(Text.assemble((f"{heading}: ", f"bold {colour}"), message), soft_wrap=True)


def warn(message: str) -> None:
    complain("Warning", message, "yellow")


def show_runs(plan: Plan) -> None:
    runs = [f"{run.hash}  {'done   ' if run.done else 'missing'}  {run.label}" for run in plan.runs]
    shared = [f"{task.key[:16]}  shared   {task.label}" for task in plan.tasks if task.kind != "training"]
    say("\n".join(runs + shared))


def show_plan(plan: Plan) -> None:
    done, tasks = sum(run.done for run in plan.runs), Counter(task.kind for task in plan.tasks)
    runs = counted(len(plan.runs), "validation run" if plan.runs[0].spec.validation else "run")
    say(f"{runs}: {done} done, {len(plan.runs) - done:,} to run.")
    if plan.later_runs:
        say(f"Then the winners train on the whole split: about {counted(plan.later_runs, 'run')}.")
    if plan.cache_bytes or tasks["primitives"]:
        say(
            f"Shared stages to make: {counted(tasks['bank'], 'token bank view')} and "
            f"{counted(tasks['primitives'], 'primitive model')}, "
            f"{decimal(plan.cache_bytes)} in {plan.tasks[0].cache}"
        )
    for warning in plan.warnings:
        warn(warning)


def show_outcome(outcome: Outcome, labels: Mapping[str, str], folder: Path) -> None:
    if outcome.leaderboard is not None:
        show_leaderboard(outcome.leaderboard)
        say(f"Wrote {OutputFolder(folder).leaderboard}")
    for record in outcome.records:
        for name, warning in record.warnings.items():
            if name not in DATA_WARNINGS:
                warn(f"{labels[record.hash]}: {warning}")
    for label, cause in outcome.failures.items():
        complain("Failed", f"{label}: {cause}")
    if outcome.failures:
        say("Failed runs are in no mean. The same command tries them again.")


def show_leaderboard(leaderboard: "pd.DataFrame") -> None:
    """Settings that all rows share go above the table, which keeps it narrow."""
    rows: list[dict[Any, Any]] = leaderboard.to_dict("records")
    for row in rows:
        if row["seeds"] < row["seeds_asked"]:
            row["seeds"] = f"{row['seeds']} of {row['seeds_asked']}"
    settings = list(itertools.takewhile(lambda name: name != "all", leaderboard.columns))
    values = {name: {str(row[name]) for row in rows if row[name] is not None} for name in settings}
    shared = {
        name: min(seen)
        for name, seen in values.items()
        if len(seen) == 1 and name not in ("method", "ffn", "select")
    }
    hidden = _of_recipes(rows, settings)
    shown = [name for name in settings if values[name] and name not in shared and name not in hidden]
    shown += ["warnings"] if any(row["warnings"] for row in rows) else []

    measures = {"all": "All", "known": "Known", "novel": "Novel"}
    if any(row["num_classes"] != "given" for row in rows):
        measures |= {"class_count": "Classes", "class_count_error": "Error %"}
    measures |= {
        f"held_out_{name}": f"Held-out {measures[name]}" for name in SUBSETS if "held_out_all" in rows[0]
    }

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for name in shown:
        table.add_column(short_name(name))
    for heading in measures.values():
        table.add_column(heading, justify="right")
    for row in rows:
        scores = (_score(row[name], row[f"{name}_sd"]) for name in measures)
        table.add_row(*("" if row[name] is None else str(row[name]) for name in shown), *scores)
    say("\n" + ", ".join(f"{name} {value}" for name, value in shared.items() if value != "given"))
    # A long line is better than a name or a score cut short.
    table.width = console.measure(table, options=console.options.update(max_width=10_000)).maximum
    console.print(table, crop=False, width=None if table.width <= console.width else table.width)
    say("")
    for path in leaderboard.attrs["damaged"]:
        warn(f"{path} is damaged, and was left out. The grid that made it will rebuild it.")


def _of_recipes(rows: Sequence[Mapping[str, Any]], settings: Sequence[str]) -> set[str]:
    """Settings that only follow from the method or the evaluator. The CSV has them."""
    dotted = [
        {f"{name}.name" if name in KINDS else name: row[name] for name in settings if row[name] is not None}
        for row in rows
    ]
    sections = ("method.", "evaluator.", "estimator.", "training.")
    chosen = {word for row in rows for word in (row["select"] or "").split()}
    kept = {*telling_apart(dotted), *chosen, "training.epochs", "estimator.name"}
    return {name for name in settings if name.startswith(sections)} - kept


def _score(mean: float, deviation: float) -> str:
    if math.isnan(mean):
        return ""
    return f"{mean:.1f}" if math.isnan(deviation) else f"{mean:.1f} ± {deviation:.1f}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"

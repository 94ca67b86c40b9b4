"""Prints messages, plans and outcomes. Nothing is read as markup, so users' text stays text."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from gcdbench import cli
from gcdbench.core.files import printable
from gcdbench.grid.plan import Plan
from gcdbench.grid.tracker import Outcome
from gcdbench.store.records import OutputFolder

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str) -> None:
    console.print(printable(message, keep="\n"), soft_wrap=True)


def complain(heading: str, message: str, colour: str = "red") -> None:
    text = Text.assemble((f"{heading}: ", f"bold {colour}"), printable(message, keep="\n"))
    _errors.print(text, soft_wrap=True)


def warn(message: str) -> None:
    complain("Warning", message, "yellow")


def show_runs(plan: Plan) -> None:
    runs = [
        f"{run.hash}  {('kept   ' if run.kept else 'done   ') if run.done else 'missing'}  {run.label}"
        for run in plan.runs
    ]
    shared = [f"{task.key[:16]}  shared   {task.label}" for task in plan.tasks if task.shared]
    say("\n".join(runs + shared))


def show_plan(plan: Plan) -> None:
    for note in plan.notes:
        say(note)
    done = sum(run.done for run in plan.runs)
    runs = counted(len(plan.runs), "validation run" if plan.runs[0].spec.validation else "run")
    say("\n".join(plan.searches) or f"{runs}: {done} done, {len(plan.runs) - done:,} to run.")
    if plan.later_runs:
        say(f"Then the winners train on the whole split: about {counted(plan.later_runs, 'run')}.")
    if shared := Counter(task.kind for task in plan.tasks if task.shared):
        kinds = ", ".join(f"{kind}: {count:,}" for kind, count in shared.items())
        say(f"Shared stages to make ({kinds}): {decimal(plan.cache_bytes)} in {plan.tasks[0].cache}")
    if plan.card_bytes:
        say(f"Token banks to make on the GPU, with no file: {decimal(plan.card_bytes)}")
    if sizes := plan.group_sizes:
        say(f"Training together: {sum(sizes):,} in {counted(len(sizes), 'group')} of up to {max(sizes)}.")
    if plan.tasks:
        trials = len({task.group or task.key for task in plan.tasks})
        at_once = plan.trials_at_once if plan.searches else min(plan.trials_at_once, trials)
        say(f"Results to keep: about {decimal(plan.output_bytes)} in {plan.out}")
        say(
            f"Device: {plan.device}, in {plan.precision}, with {counted(plan.threads, 'thread')} for each "
            f"trial and {counted(at_once, 'trial')} at once."
        )
    for warning in plan.warnings:
        warn(warning)


def show_outcome(outcome: Outcome, labels: Mapping[str, str], folder: Path) -> None:
    if outcome.leaderboard is not None:
        cli.leaderboard.show_leaderboard(outcome.leaderboard)
        say(f"Wrote {OutputFolder(folder).leaderboard}")
    cli.leaderboard.show_run_warnings(outcome.records, labels)
    for label, cause in outcome.failures.items():
        complain("Failed", f"{label}: {cause}")
    if outcome.failures:
        say("Failed runs are left out of every mean. The same command tries them again.")


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"

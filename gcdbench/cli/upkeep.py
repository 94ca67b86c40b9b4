"""Prints the output of the commands `status` and `cache`."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich.filesize import decimal

from gcdbench.cli.output import counted, say
from gcdbench.core.files import cache_folder
from gcdbench.results.status import RunStatus, State
from gcdbench.store.cache import CacheEntry


def show_status(runs: Sequence[RunStatus]) -> None:
    states, counts = get_args(State), Counter(run.state for run in runs)
    for run in sorted(runs, key=lambda run: states.index(run.state)):
        detail = (f": {run.detail}" if run.detail else "") + (f" See {run.log}" if run.log else "")
        say(f"{run.hash}  {run.state:7}  {run.label}{detail}")
    say(f"{counted(len(runs), 'run')}: {', '.join(f'{counts[state]} {state}' for state in states)}.")


def show_cache(entries: Sequence[CacheEntry]) -> None:
    for entry in entries:
        used = "in use" if entry.in_use else f"{entry.last_used:%Y-%m-%d %H:%M}"
        say(f"{entry.folder.name}  {decimal(entry.size):>9}  {used:16}  {entry.about}")
    say(_total(entries))


def show_pruned(freed: int, left: Sequence[CacheEntry]) -> None:
    say(f"Freed {decimal(freed)}. Left: {_total(left)}")
    if in_use := sum(entry.in_use for entry in left):
        say(f"A running command is using {in_use} of them.")
    elif left and not freed:
        say("To remove entries, give their keys, --older-than DAYS or --all.")


def _total(entries: Sequence[CacheEntry]) -> str:
    size = decimal(sum(entry.size for entry in entries))
    return f"{counted(len(entries), 'entry', 'entries')}, {size} in {cache_folder()}"

"""Reading output folders, and looking after the cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gcdbench import caches
from gcdbench.caches import CacheEntry
from gcdbench.errors import InputError
from gcdbench.files import absolute, output_file
from gcdbench.records import OutputFolder
from gcdbench.results.status import RunStatus, read_status

if TYPE_CHECKING:
    import pandas as pd


def status(out: str | Path) -> list[RunStatus]:
    """Every run that was asked of an output folder: done, running, failed or missing."""
    return read_status(absolute(out))


def leaderboard(*folders: str | Path, out: str | Path | None = None) -> "pd.DataFrame":
    """One row a configuration over the records of some output folders, also written as CSV to `out`.

    Damaged records are left out, and listed in the table's `attrs["damaged"]`.
    """
    from gcdbench.results.leaderboard import read_leaderboard, write_csv

    if (table := read_leaderboard(_with_records(folders))) is None:
        raise InputError("Every record is damaged. Call the grid again, which will rebuild them.")
    if out is not None:
        write_csv(table, output_file(out, "leaderboard.csv"))
    return table


def load_results(*folders: str | Path) -> "pd.DataFrame":
    """One row a run, with its dotted settings and its scores. `run` is its folder, for `load_model`."""
    from gcdbench.results.runs import Runs

    runs = Runs.read(_with_records(folders))
    table = runs.table()
    table.attrs["damaged"] = runs.damaged
    return table


def list_cache() -> list[CacheEntry]:
    """The token banks and primitive models in the cache, the least recently used first."""
    return caches.entries()


def prune_cache(*keys: str, older_than: float | None = None) -> int:
    """Remove the named entries, those unused for so many days and all set aside. Gives the bytes freed."""
    return caches.prune(keys, older_than)


def _with_records(folders: Sequence[str | Path]) -> list[Path]:
    if not folders:
        raise InputError("Give at least one output folder.")
    for folder in map(absolute, folders):
        if not OutputFolder(folder).records():
            state = "holds no finished run" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}. Give a folder that `gcdbench grid --out` wrote.")
    return list(map(absolute, folders))

"""Reading output folders, and looking after the cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute, output_file, require_writable, write_text
from gcdbench.core.plugins.loading import Plugins, load_plugins
from gcdbench.results.status import RunStatus, read_status
from gcdbench.store import cache as caches
from gcdbench.store.cache import CacheEntry
from gcdbench.store.records import OutputFolder

if TYPE_CHECKING:
    import pandas as pd

    from gcdbench.results.leaderboard import Leaderboard


@dataclass(frozen=True)
class Report:
    page: Path
    figures: Path
    omitted: str
    """Why the run's network could not be analysed, if it could not."""


def status(out: str | Path) -> list[RunStatus]:
    """Every run that was asked of an output folder: done, running, failed or missing."""
    return read_status(absolute(out))


def leaderboard(
    *folders: str | Path, out: str | Path | None = None, baseline: Iterable[str] = (), published: bool = False
) -> "pd.DataFrame":
    """One row a configuration over the records of some output folders.

    It is also written to `out`: as Markdown if that ends in .md, as LaTeX if in .tex, and otherwise as CSV.
    `baseline` has `KEY=VALUE` conditions. Damaged records are left out, and listed in `attrs["damaged"]`.
    """
    from gcdbench.results.leaderboard import write_csv
    from gcdbench.results.published import with_published
    from gcdbench.results.render.latex import as_latex
    from gcdbench.results.render.markdown import as_markdown
    from gcdbench.results.render.table import DisplayTable

    file = None if out is None else output_file(out, "leaderboard.csv", suffixes=[".md", ".tex"])
    board = _board(folders, baseline)
    table = with_published(board) if published else board.table
    if file and file.suffix.lower() in (".md", ".markdown"):
        write_text(file, as_markdown(DisplayTable.of(table, wide=True)))
    elif file and file.suffix.lower() == ".tex":
        write_text(file, as_latex(board, published=published))
    elif file:
        write_csv(table, file)
    return table


def write_report(
    folder: str | Path,
    *,
    baseline: Iterable[str] = (),
    published: bool = False,
    run: str | Path | None = None,
    analyses: bool = True,
    figures: str = "png",
    plugins: Plugins = (),
) -> Report:
    """Write `report.html` into an output folder, and its figures into `figures/` there, as `png` or `pdf`.

    `run` is the hash of the run whose network is analysed, which needs its images and weights.
    """
    if (suffix := figures.lower().lstrip(".")) not in ("png", "pdf"):
        raise InputError(f"--figures: expected png or pdf, got {figures!r}.")
    board, out = _board([folder], baseline), OutputFolder(absolute(folder))
    require_writable(out.figures, "the report", "Copy the folder to where you can write.")
    load_plugins(plugins)
    from gcdbench.report import page

    omitted = page.write_report(
        out,
        board,
        published=published,
        run=None if run is None else str(run),
        analyses=analyses,
        suffix=suffix,
    )
    return Report(out.report, out.figures, omitted)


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


def _board(folders: Sequence[str | Path], baseline: Iterable[str]) -> "Leaderboard":
    from gcdbench.results.leaderboard import Leaderboard
    from gcdbench.results.runs import Runs

    if not (runs := Runs.read(_with_records(folders))).records:
        raise InputError("Every record is damaged. Call the grid again, which will rebuild them.")
    return Leaderboard(runs, baseline)


def _with_records(folders: Sequence[str | Path]) -> list[Path]:
    if not folders:
        raise InputError("Give at least one output folder.")
    for folder in map(absolute, folders):
        if not OutputFolder(folder).records():
            state = "holds no finished run" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}. Give a folder that `gcdbench grid --out` wrote.")
    return list(map(absolute, folders))

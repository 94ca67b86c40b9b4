"""Reads output folders into tables and reports, and manages the cache."""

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

    from gcdbench.results.runs import Runs

_FORMATS = (".md", ".markdown", ".tex")


@dataclass(frozen=True)
class Report:
    """The files that `write_report` wrote.

    Attributes:
        page: The HTML file.
        figures: The folder with a file for each figure.
        omitted: The reason why the run's network could not be analysed. Empty if it was.
    """

    page: Path
    figures: Path
    omitted: str


def status(out: str | Path) -> list[RunStatus]:
    """Lists every run that was requested in an output folder.

    Args:
        out: The output folder.

    Returns:
        Each run with its state: done, running, failed or missing.
    """
    return read_status(absolute(out))


def leaderboard(
    *folders: str | Path,
    out: str | Path | None = None,
    baseline: Iterable[str] = (),
    published: bool = False,
    where: Iterable[str] = (),
    pool: Iterable[str] = (),
    include_replaced: bool = False,
    differences: bool = False,
    ticks: bool = False,
    deviations: bool = True,
    stages: bool = False,
) -> "pd.DataFrame":
    """Builds a leaderboard from the runs in some output folders.

    Args:
        *folders: The output folders. A run that several of them hold counts once.
        out: A file to write the leaderboard to, as `.csv`, `.md` or `.tex`.
        baseline: `KEY=VALUE` conditions that choose the row that each row is compared with. If a key is
            repeated, each row is compared with the value that fits it.
        published: Whether to add published scores below the measured ones.
        where: `KEY=VALUE` conditions that the rows must meet. Repeat a key to allow several values.
        pool: The settings to average over, such as `dataset.split_seed`.
        include_replaced: Whether rows that newer work replaced are still ranked, compared and put into LaTeX.
        differences: Whether LaTeX shows each row's difference from its baseline, with a significance mark.
        ticks: Whether LaTeX shows the components of an ablation as columns of ticks and crosses.
        deviations: Whether LaTeX shows the standard deviations.
        stages: Whether Markdown and LaTeX show every stage of the continual rows, as the CSV always does.

    Returns:
        One row for each configuration, with the columns of `leaderboard.csv`. Damaged records are left out,
        and listed in `attrs["damaged"]`.

    Examples:
        >>> import gcdbench
        >>> table = gcdbench.leaderboard("results/quickstart", out="table.tex")  # doctest: +SKIP
        >>> table[["name", "all", "delta", "p_holm"]]  # doctest: +SKIP
    """
    from gcdbench.results.leaderboard import Leaderboard, write_csv
    from gcdbench.results.published_rows import with_published
    from gcdbench.results.render.latex import Style, as_latex
    from gcdbench.results.render.markdown import as_markdown
    from gcdbench.results.render.stages import stages_as_latex
    from gcdbench.results.render.table import DisplayTable

    stored = [part for folder in folders for part in OutputFolder(absolute(folder)).stored_results()]
    file = None if out is None else output_file(out, "leaderboard.csv", suffixes=_FORMATS, inputs=stored)
    suffix, style = file.suffix.lower() if file else "", Style(differences, ticks, deviations)
    if style != Style() and suffix != ".tex":
        raise InputError("--differences, --ticks and --no-deviations are for LaTeX. Add --out table.tex.")
    board = Leaderboard(_runs(folders), baseline, where=where, pool=pool, include_replaced=include_replaced)
    table = with_published(board) if published else board.table
    if stages and not any(row.records and row.records[0].stages for row in filter(board.counts, board.rows)):
        raise InputError("--stages: none of these rows is a finished continual run. Leave it out.")
    table.attrs["stages"] = stages
    if file and suffix == ".tex" and stages:
        if style != Style():
            raise InputError("--stages: its LaTeX has no differences, ticks or deviations. Leave those out.")
        write_text(file, stages_as_latex(board, published=published))
    elif file and suffix == ".tex":
        if not any(map(board.counts, board.rows)):
            raise InputError(
                "Newer work has replaced all of these rows. Add --include-replaced to show them."
            )
        write_text(file, as_latex(board, style, published=published))
    elif file and suffix in _FORMATS:
        write_text(file, as_markdown(DisplayTable(table)))
    elif file:
        write_csv(table, file)
    return table


def write_report(
    folder: str | Path,
    *,
    baseline: Iterable[str] = (),
    published: bool = False,
    where: Iterable[str] = (),
    pool: Iterable[str] = (),
    include_replaced: bool = False,
    run: str | Path | None = None,
    analyses: bool = True,
    figures: str = "png",
    plugins: Plugins = (),
) -> Report:
    """Writes `report.html` into an output folder, and each of its figures into `figures/` there.

    Args:
        folder: The output folder.
        baseline: As for `leaderboard`.
        published: As for `leaderboard`.
        where: As for `leaderboard`.
        pool: As for `leaderboard`.
        include_replaced: As for `leaderboard`.
        run: The hash of the run to show in detail. The default is the first seed of a ConGCD row, if any.
        analyses: Whether to run that run's network on a few images, which needs its weights and the dataset.
        figures: The format of the figures' files: `png` or `pdf`.
        plugins: Python files or modules that register the run's components.

    Returns:
        The paths that were written.
    """
    from gcdbench.results.leaderboard import Leaderboard

    if (suffix := figures.lower().lstrip(".")) not in ("png", "pdf"):
        raise InputError(f"--figures: expected png or pdf, got {figures!r}.")
    board = Leaderboard(_runs([folder]), baseline, where=where, pool=pool, include_replaced=include_replaced)
    out = OutputFolder(absolute(folder))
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
    """Reads the finished runs in some output folders, for an analysis of your own.

    Args:
        *folders: The output folders.

    Returns:
        One row for each run, with its dotted settings and its scores. The column `run` has the run's folder,
        which `load_model` takes.
    """
    from gcdbench.results.runs import Runs

    runs = Runs.read(_with_records(folders))
    table = runs.table()
    table.attrs["damaged"] = runs.damaged
    return table


def list_cache() -> list[CacheEntry]:
    """Lists the token banks and other shared stages in the cache.

    Returns:
        The entries, the least recently used first.
    """
    return caches.entries()


def prune_cache(*keys: str, older_than: float | None = None) -> int:
    """Deletes entries from the cache, and damaged files. It keeps entries that a running command uses.

    Args:
        *keys: The keys of the entries to delete.
        older_than: Also deletes the entries that have been unused for this many days.

    Returns:
        The number of bytes that were freed.
    """
    return caches.prune(keys, older_than)


def _runs(folders: Sequence[str | Path]) -> "Runs":
    from gcdbench.results.runs import Runs

    if not (runs := Runs.read(_with_records(folders))).records:
        raise InputError("Every record is damaged. Call the grid again, which will rebuild them.")
    return runs


def _with_records(folders: Sequence[str | Path]) -> list[Path]:
    if not folders:
        raise InputError("Give at least one output folder.")
    for folder in map(absolute, folders):
        if not OutputFolder(folder).records():
            state = "holds no finished run" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}. Give a folder that `gcdbench grid --out` wrote.")
    return list(map(absolute, folders))

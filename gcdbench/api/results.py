"""Reads output folders into tables and reports, and manages the cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute, output_file, require_writable, write_text
from gcdbench.core.plugins.loading import Plugins, load_plugins
from gcdbench.results.status import RunStatus, read_status
from gcdbench.store import cache as caches
from gcdbench.store.cache import CacheEntry
from gcdbench.store.records import OutputFolder, TableLayout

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
        advice: Which plugins to give, if their runs had to be passed over for the analyses.
    """

    page: Path
    figures: Path
    omitted: str
    advice: str = ""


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
    config: str | Path | Mapping[str, Any] | None = None,
    stages: bool = False,
) -> "pd.DataFrame":
    """Builds a leaderboard from the runs in some output folders.

    Args:
        *folders: The output folders. A run that several of them hold counts once.
        out: A file to write the leaderboard to, as `.csv`, `.md` or `.tex`.
        baseline: `KEY=VALUE` conditions that choose the row that each row is compared with. If a key is
            repeated, each row is compared with the value that fits it.
        published: Whether to add a paper's table with published scores. The returned table then has each
            row's published scores below it.
        where: `KEY=VALUE` conditions that the rows must meet. Repeat a key to allow several values.
        pool: The settings to average over, such as `dataset.split_seed`.
        include_replaced: Whether rows that newer work replaced are still ranked, compared and put into LaTeX.
        differences: Whether a paper's table has the differences from the baselines, with significance marks.
        ticks: Whether it shows the components of an ablation as columns of ticks and crosses.
        deviations: Whether it shows the standard deviations.
        config: A config whose `table` and `published` shape it, in place of those that were run last.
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
    from gcdbench.results.paper.cells import Style, paper_table
    from gcdbench.results.paper.stages import stages_table
    from gcdbench.results.paper.table import PaperTable
    from gcdbench.results.published_rows import with_published
    from gcdbench.results.render.latex import as_latex
    from gcdbench.results.render.markdown import as_markdown, paper_as_markdown
    from gcdbench.results.render.table import DisplayTable

    runs = _runs(folders, config)
    stored = [part for folder in folders for part in OutputFolder(absolute(folder)).stored_results()]
    stored += [Path(name) for name, _ in runs.layout.published]
    file = None if out is None else output_file(out, "leaderboard.csv", suffixes=_FORMATS, inputs=stored)
    suffix, style = file.suffix.lower() if file else "", Style(differences, ticks, deviations)
    board = Leaderboard(runs, baseline, where=where, pool=pool, include_replaced=include_replaced)
    table = with_published(board) if published else board.table
    if stages and not any(row.records and row.records[0].stages for row in filter(board.counts, board.rows)):
        raise InputError("--stages: none of these rows is a finished continual run. Leave it out.")
    if stages and style != Style():
        raise InputError("--stages: its table has no differences, ticks or deviations. Leave those out.")
    paper: PaperTable | None
    if stages:
        paper = stages_table(board, published=published)
    else:
        paper = paper_table(board, style, published=published, always=suffix == ".tex")
    table.attrs["paper"] = paper
    if file and paper and suffix == ".tex":
        write_text(file, as_latex(paper))
    elif file and suffix in _FORMATS:
        write_text(
            file, (f"{paper_as_markdown(paper)}\n" if paper else "") + as_markdown(DisplayTable(table))
        )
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
        run: The hash of the run to show in detail. By default it is one of a plugin, or else of a variant.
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

    omitted, advice = page.write_report(
        out,
        board,
        published=published,
        run=None if run is None else str(run),
        analyses=analyses,
        suffix=suffix,
    )
    return Report(out.report, out.figures, omitted, advice)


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


def _runs(folders: Sequence[str | Path], config: str | Path | Mapping[str, Any] | None = None) -> "Runs":
    from gcdbench.config.layers import read_layers
    from gcdbench.config.table import read_table_keys
    from gcdbench.results.published_lists import layout_of
    from gcdbench.results.runs import Runs

    if not (runs := Runs.read(_with_records(folders))).records:
        raise InputError("Every record is damaged. Call the grid again, which will rebuild them.")
    if config is not None:
        values = (pair for layer in read_layers(config) for pair in layer.values.items())
        runs.layout = layout_of(*read_table_keys(values)) or TableLayout()
    return runs


def _with_records(folders: Sequence[str | Path]) -> list[Path]:
    if not folders:
        raise InputError("Give at least one output folder.")
    for folder in map(absolute, folders):
        if not OutputFolder(folder).records():
            state = "holds no finished run" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}. Give a folder that `gcdbench grid --out` wrote.")
    return list(map(absolute, folders))

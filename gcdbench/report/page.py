"""Puts `report.html` together."""

import itertools
import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from gcdbench.core import registry
from gcdbench.core.errors import DamagedError, InputError, TrainingError, did_you_mean
from gcdbench.core.files import printable, write_text
from gcdbench.report.classes import ClassResults
from gcdbench.report.continual import stage_plots
from gcdbench.report.figures import Plot, drawing
from gcdbench.report.findings import findings
from gcdbench.report.plots import Plots
from gcdbench.report.searches import search_plots
from gcdbench.report.sweeps import Sweeps
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.paper.cells import Style, paper_table
from gcdbench.results.render.table import DisplayTable
from gcdbench.results.rows import Row
from gcdbench.results.status import read_status
from gcdbench.store.records import OutputFolder, RunRecord


def write_report(
    folder: OutputFolder, board: Leaderboard, *, published: bool, run: str | None, analyses: bool, suffix: str
) -> tuple[str, str]:
    """Writes the page and its figures. Returns the `omitted` and the `advice` of a `gcdbench.Report`."""
    plots, (row, record) = Plots(board), _chosen(board, run, needs_code=analyses)
    absent = sorted({name for own in board.rows for name in _absent_plugins(own)})
    advice = f"To analyse {', '.join(absent)} beside its baseline, give its file as --plugin."
    advice *= bool(absent and analyses and not run and not _plugins(row))
    omitted, sweeps, paper = "", Sweeps(plots), paper_table(board, Style(), published=published)
    try:
        classes = ClassResults.read(record, board.runs.folders[record.hash])
    except DamagedError:
        classes = None

    def saved(*found: Iterable[Plot]) -> list[dict[str, Any]]:
        return [
            {"title": plot.title, "caption": plot.caption, "picture": plot.save(folder.figures, suffix)}
            for plot in itertools.chain(*found)
        ]

    with drawing():
        overview = saved(
            stage_plots(plots),
            plots.differences(),
            sweeps.axes(),
            sweeps.heat_maps(),
            search_plots(folder, plots),
            plots.curves(),
            plots.spectra(),
        )
        inside = saved(classes.plots() if classes else (), plots.scheduler(record))
        try:
            inside += saved(_analyses(board, plots, row, record)) if analyses else []
        except (InputError, TrainingError) as error:
            if run and not record.imported:
                raise
            omitted = str(error)

    display = DisplayTable(board.table)
    keys = {id(line): each.key for line, each in zip(display.lines, board.rows, strict=True)}
    template = files("gcdbench.report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_printable)
    page = environment.from_string(template).render(
        title=folder.root.name,
        findings=list(findings(board)),
        display=display,
        main=[*display.main, *display.further, *[display.warning_column] * bool(display.marked)],
        paper=paper,
        key_of=lambda line: keys[id(line)],
        overview=overview,
        inside=inside,
        classes=classes and classes.classes.to_dict("records"),
        run={
            "label": f"{plots.name(row)}, seed {record.identity['seed']}",
            "hash": record.hash,
            "omitted": omitted,
            "advice": advice,
        },
        unfinished=[each for each in read_status(folder.root) if each.state != "done"],
        specs=[(each, plots.labels[each], _spec(each)) for each in board.rows],
    )
    write_text(folder.report, page)
    return omitted, advice


def _printable(value: Any) -> Any:
    return printable(value, keep="\n") if type(value) is str else value


def _chosen(board: Leaderboard, run: str | None, *, needs_code: bool) -> tuple[Row, RunRecord]:
    """By default takes the first seed, never the best one, of the first row that has the most to show."""
    if not (finished := [row for row in board.rows if row.records]):
        raise InputError("None of these rows has a finished run. Give another --where.")
    if run is None:
        row = max(
            finished,
            key=lambda row: (
                not row.replaced,
                not row.is_imported,
                not (needs_code and _absent_plugins(row)),
                bool(_plugins(row)),
                "ffn.primitives.epochs" in row.settings,
                "ffn.M" in row.settings,
                "ffn.eta" in row.settings,
                row in board.baselines and board.baselines[row].row.trains,
                row.trains,
            ),
        )
        return row, row.records[0]
    wanted = Path(run).parent.name if Path(run).name == "record.json" else Path(run).name
    found = [(row, record) for row in finished for record in row.records if record.hash.startswith(wanted)]
    if len(found) != 1:
        hint = did_you_mean(wanted, board.runs.records)
        raise InputError(
            f"--run: {len(found)} finished runs match '{run}'.{hint} `gcdbench status` lists their hashes."
        )
    return found[0]


def _plugins(row: Row) -> list[str]:
    """The user's own components in a row's network, as `KIND NAME`."""
    names = (name for record in row.records[:1] for name in record.code)
    return [name for name in names if name.startswith(("method ", "addon ", "ffn "))]


def _absent_plugins(row: Row) -> list[str]:
    return [own for own in _plugins(row) if own.split()[1] not in registry.names(own.split()[0])]


def _rival(board: Leaderboard, row: Row) -> Row | None:
    """The row to draw beside one: its baseline, or for a new method the best other row of its protocol."""
    if row in board.baselines:
        return board.baselines[row].row
    others = (own for own in board.rows if board.home[own] == board.home[row] and own.records)
    built_in = (own for own in others if not (_plugins(own) or own.is_imported))
    return next(built_in, None) if _plugins(row) else None


def _analyses(board: Leaderboard, plots: Plots, row: Row, record: RunRecord) -> Iterable[Plot]:
    if record.imported:
        raise InputError("The run was imported, so its network is not here.")
    shown = {row: record}
    if (baseline := _rival(board, row)) and not baseline.is_imported:
        data = [record.fingerprints[name] for name in ("data", "split")]
        on_the_split = [
            each
            for each in baseline.records
            if [each.fingerprints[name] for name in ("data", "split")] == data
        ]
        if on_the_split:
            shown[baseline] = min(
                on_the_split, key=lambda each: each.identity["seed"] != record.identity["seed"]
            )
    for each in shown.values():
        training = OutputFolder(board.runs.folders[each.hash].parents[1]).training(each.training)
        if not (training / "weights.safetensors").exists():
            reason = (
                "as training.keep_weights was false"
                if training.exists()
                else f"{training.name} in trainings/"
            )
            raise InputError(f"The folder has the run's record, but not its weights ({reason}).")
    from gcdbench.report.analyses import analyse

    return analyse({plots.name(own): board.runs.folders[each.hash] for own, each in shown.items()})


def _spec(row: Row) -> str:
    spec = row.records[0].spec if row.records else row.settings
    shown = {
        name: value for name, value in spec.items() if name not in ("seed", "titles") and value is not None
    }
    return json.dumps(shown, indent=1, ensure_ascii=False)

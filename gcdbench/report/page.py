"""Puts `report.html` together."""

import itertools
import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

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
from gcdbench.results.published_rows import with_published
from gcdbench.results.render.table import DisplayTable, is_published
from gcdbench.results.rows import Row
from gcdbench.results.status import read_status
from gcdbench.store.records import OutputFolder, RunRecord


def write_report(
    folder: OutputFolder, board: Leaderboard, *, published: bool, run: str | None, analyses: bool, suffix: str
) -> str:
    """Writes the page and its figures. Returns the reason if the run's network could not be analysed."""
    plots, (row, record) = Plots(board), _chosen(board, run)
    omitted, sweeps = "", Sweeps(plots)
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

    display = DisplayTable(with_published(board) if published else board.table)
    keys = {id(line): each.key for line, each in zip(display.measured, board.rows, strict=True)}
    template = files("gcdbench.report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_printable)
    page = environment.from_string(template).render(
        title=folder.root.name,
        findings=list(findings(board)),
        display=display,
        main=[*display.main, *display.further, *[display.warning_column] * bool(display.marked)],
        is_published=is_published,
        key_of=lambda line: keys[id(line)],
        overview=overview,
        inside=inside,
        classes=classes and classes.classes.to_dict("records"),
        run={
            "label": f"{plots.name(row)}, seed {record.identity['seed']}",
            "hash": record.hash,
            "omitted": omitted,
        },
        unfinished=[each for each in read_status(folder.root) if each.state != "done"],
        specs=[(each, plots.labels[each], _spec(each)) for each in board.rows],
    )
    write_text(folder.report, page)
    return omitted


def _printable(value: Any) -> Any:
    return printable(value, keep="\n") if type(value) is str else value


def _chosen(board: Leaderboard, run: str | None) -> tuple[Row, RunRecord]:
    """By default takes the first seed, never the best one, of the first row that has the most to show."""
    if not (finished := [row for row in board.rows if row.records]):
        raise InputError("None of these rows has a finished run. Give another --where.")
    if run is None:
        row = max(
            finished,
            key=lambda row: (
                not row.replaced,
                "ffn.primitives.epochs" in row.settings,
                "ffn.M" in row.settings,
                "ffn.eta" in row.settings,
                row.trains,
                not row.is_imported,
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


def _analyses(board: Leaderboard, plots: Plots, row: Row, record: RunRecord) -> Iterable[Plot]:
    if record.imported:
        raise InputError("The run was imported, so its network is not here.")
    shown = {row: record}
    if (baseline := board.baselines.get(row)) and not baseline.row.is_imported:
        data = [record.fingerprints[name] for name in ("data", "split")]
        on_the_split = [
            each
            for each in baseline.row.records
            if [each.fingerprints[name] for name in ("data", "split")] == data
        ]
        if on_the_split:
            shown[baseline.row] = min(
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

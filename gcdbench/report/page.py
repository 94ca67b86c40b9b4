"""Puts `report.html` together."""

import itertools
import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from gcdbench.core.errors import InputError, TrainingError, did_you_mean
from gcdbench.core.files import write_text
from gcdbench.report.figures import Plot, drawing
from gcdbench.report.plots import Plots
from gcdbench.report.sweeps import Sweeps
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.published import published_for
from gcdbench.results.rows import Row
from gcdbench.results.status import read_status
from gcdbench.store.records import OutputFolder, RunRecord


def write_report(
    folder: OutputFolder, board: Leaderboard, *, published: bool, run: str | None, analyses: bool, suffix: str
) -> str:
    """Gives the reason, if the run's network could not be analysed."""
    plots, (row, record) = Plots(board), _chosen(board, run)
    label, omitted = f"{plots.sheet.label(plots.lines[row])}, seed {record.identity['seed']}", ""

    def stored(found: Iterable[Plot]) -> list[dict[str, Any]]:
        return [
            plot._asdict() | {"picture": plot.stored(folder.figures, suffix), "figure": None}
            for plot in found
        ]

    sweeps = Sweeps(plots)
    with drawing():
        overview = stored(
            itertools.chain(
                plots.differences(), sweeps.axes(), sweeps.heat_maps(), plots.curves(), plots.spectra()
            )
        )
        inside = stored(plots.scheduler(record))
        try:
            inside += stored(_analyses(board, plots, row, record)) if analyses else []
        except (InputError, TrainingError) as error:
            if run:
                raise
            omitted = str(error)

    sheet = plots.sheet
    template = files("gcdbench.report").joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=folder.root.name,
        sheet=sheet,
        lines=[
            (each, cells, published_for(each) if published else [])
            for each, cells in zip(board.rows, sheet.cells, strict=True)
        ],
        published=published,
        protocols=len({each.protocol for each in board.rows}),
        overview=overview,
        inside=inside,
        run={"label": label, "hash": record.hash, "omitted": omitted},
        unfinished=[each for each in read_status(folder.root) if each.state != "done"],
        specs=[(each, plots.sheet.label(plots.lines[each]), _spec(each)) for each in board.rows],
    )
    write_text(folder.report, page)
    return omitted


def _chosen(board: Leaderboard, run: str | None) -> tuple[Row, RunRecord]:
    """By default the first seed of the first row with most to show. Never the best seed."""
    if run is None:
        row = max(
            board.rows,
            key=lambda row: (
                row.records[0].hash not in board.runs.outdated,
                "ffn.primitives.epochs" in row.settings,
                "ffn.M" in row.settings,
                "ffn.eta" in row.settings,
                row.trains,
            ),
        )
        return row, row.records[0]
    wanted = Path(run).parent.name if Path(run).name == "record.json" else Path(run).name
    found = [(row, record) for row in board.rows for record in row.records if record.hash.startswith(wanted)]
    if len(found) != 1:
        hint = did_you_mean(wanted, board.runs.records)
        raise InputError(
            f"--run: {len(found)} finished runs match '{run}'.{hint} `gcdbench status` lists their hashes."
        )
    return found[0]


def _analyses(board: Leaderboard, plots: Plots, row: Row, record: RunRecord) -> Iterable[Plot]:
    shown = {row: record}
    if baseline := board.baselines.get(row):
        same_seed = [
            each for each in baseline.row.records if each.identity["seed"] == record.identity["seed"]
        ]
        shown[baseline.row] = (same_seed or baseline.row.records)[0]
    for each in shown.values():
        if not (
            weights := OutputFolder(board.runs.folders[each.hash].parents[1]).training_record(each.training)
        ).exists():
            raise InputError(
                f"The folder has the run's record, but not its weights ({weights.parent.name} in trainings/)."
            )
    from gcdbench.report.analyses import analyse

    return analyse(
        {plots.sheet.label(plots.lines[own]): board.runs.folders[each.hash] for own, each in shown.items()}
    )


def _spec(row: Row) -> str:
    spec = {
        name: value for name, value in row.records[0].spec.items() if name != "seed" and value is not None
    }
    return json.dumps(spec, indent=1, ensure_ascii=False)

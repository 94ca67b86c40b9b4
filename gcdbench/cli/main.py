"""The `gcdbench` command. Exit status: 0 done, 1 some runs failed, 2 bad input."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from gcdbench import api
from gcdbench.cli import findings, output
from gcdbench.cli.progress import ProgressDisplay
from gcdbench.errors import InputError, TrainingError

app = typer.Typer(
    help="A benchmark harness for Generalized Category Discovery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Config = Annotated[
    str, typer.Argument(help="A YAML file, or the name of a bundled config such as quickstart.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/CONFIG")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Cpus = Annotated[int | None, typer.Option(help="Threads for each run.", show_default="by the machine's size")]


@app.command()
def grid(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    cpus_per_trial: Cpus = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would run, and stop.")] = False,
) -> None:
    """Run what is missing of a grid on Ray Tune, and write DIR/leaderboard.csv."""
    if dry_run:
        plan = api.plan(config, _folder(config, out), overrides=overrides or ())
        output.show_runs(plan)
        output.show_plan(plan)
    else:
        _execute(api.run_grid, config, out, overrides, cpus_per_trial)


@app.command()
def run(config: Config, out: Out = None, overrides: Overrides = None, cpus_per_trial: Cpus = None) -> None:
    """The same as grid, in this process and without Ray, for debugging."""
    _execute(api.run, config, out, overrides, cpus_per_trial)


@app.command()
def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Output folders of grids.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as CSV.")] = None,
) -> None:
    """Show the runs of some output folders, one row a configuration."""
    output.show_leaderboard(api.leaderboard(*folders, out=out))
    if out:
        output.say(f"Wrote {out}")


@app.command()
def data(
    name: Annotated[str, typer.Argument(help="A dataset, such as cub.")],
    root: Annotated[Path | None, typer.Option(metavar="DIR", help="Where it is, or is to go.")] = None,
    overrides: Overrides = None,
    download: Annotated[bool, typer.Option(help="Download what is public, if DIR lacks it.")] = True,
) -> None:
    """Download a dataset where that is possible, check the copy and show its split."""
    with _working() as display:
        report = api.prepare_data(name, root, overrides=overrides or (), download=download, _watcher=display)
    findings.show_data(name, report)


@app.command()
def discover(
    images: Annotated[
        Path, typer.Argument(help="A folder of class folders and `unlabelled`, a CSV or an .npz.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/IMAGES")
    ] = None,
    classes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Known and novel classes together.", show_default="estimated"),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Find the categories in your own images, and write DIR/assignments.csv and DIR/gallery.html."""
    folder = _folder(str(images.absolute()), out)
    with _working() as display:
        found = api.discover(images, folder, classes=classes, overrides=overrides or (), _watcher=display)
    findings.show_discovery(found, folder)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `discover` wrote, or a run as DIR/runs/HASH.")],
    images: Annotated[Path, typer.Argument(help="An image, a folder of images, a CSV or an .npz.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV to write.")] = Path("predictions.csv"),
    weights: Annotated[
        Path | None, typer.Option(help="The run's backbone weights, if they have moved.")
    ] = None,
) -> None:
    """Assign new images to the categories of a finished run."""
    with _working() as display:
        found = api.predict(run, images, out, weights=weights, _watcher=display)
    findings.show_prediction(found, out)


@app.command("list")
def list_components(
    kind: Annotated[str | None, typer.Argument(help="One kind, such as ffn, to see its parameters.")] = None,
) -> None:
    """Show the datasets, backbones, methods, FFN variants, evaluators, estimators and augmentations."""
    output.show_components(api.list_components(kind), with_parameters=kind is not None)


def _folder(config: str, out: Path | None) -> Path:
    return out or Path("results") / Path(config).stem


@contextmanager
def _working() -> Iterator[ProgressDisplay]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ProgressDisplay() as display:
            yield display
    except KeyboardInterrupt:
        output.complain("Stopped", "finished runs are kept. Call the same command again to go on.")
        raise typer.Exit(130) from None


def _execute(
    function: Callable[..., api.Outcome],
    config: str,
    out: Path | None,
    overrides: list[str] | None,
    cpus: int | None,
) -> None:
    folder = _folder(config, out)
    with _working() as display:
        outcome = function(config, folder, overrides=overrides or (), cpus_per_trial=cpus, _watcher=display)
    output.show_outcome(outcome, display.labels, folder)
    if outcome.failures:
        raise typer.Exit(1)


def main() -> None:
    # Page faults on fresh tensors take a tenth of a CPU step without huge pages. Trials inherit this.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the table's characters
    try:
        app(prog_name="gcdbench")
    except (InputError, OSError) as error:
        output.complain("Error", str(error))
        sys.exit(2)
    except TrainingError as error:
        output.complain("Failed", str(error))
        sys.exit(1)

"""The `gcdbench` command. Exit status: 0 done, 1 some runs failed, 2 bad input."""

import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gcdbench import api
from gcdbench.cli import output
from gcdbench.cli.progress import ProgressDisplay
from gcdbench.errors import InputError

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


@app.command("list")
def list_components(
    kind: Annotated[str | None, typer.Argument(help="One kind, such as ffn, to see its parameters.")] = None,
) -> None:
    """Show the datasets, backbones, methods, FFN variants, evaluators, estimators and augmentations."""
    output.show_components(api.list_components(kind), with_parameters=kind is not None)


def _folder(config: str, out: Path | None) -> Path:
    return out or Path("results") / Path(config).stem


def _execute(
    function: Callable[..., api.Outcome],
    config: str,
    out: Path | None,
    overrides: list[str] | None,
    cpus: int | None,
) -> None:
    folder = _folder(config, out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ProgressDisplay() as display:
            outcome = function(
                config, folder, overrides=overrides or (), cpus_per_trial=cpus, _watcher=display
            )
    except KeyboardInterrupt:
        output.complain("Stopped", "finished runs are kept. Call the same command again to go on.")
        raise typer.Exit(130) from None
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

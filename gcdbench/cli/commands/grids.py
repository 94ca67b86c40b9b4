"""The commands that run grids."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Config, Cpus, Gpus, Out, Overrides, Plugins, app, output_folder


@app.command()
def grid(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join a running Ray cluster. `auto` finds it.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would run, and stop.")] = False,
) -> None:
    """Run what is missing of a grid on Ray Tune, and write DIR/leaderboard.csv."""
    if dry_run:
        if address is not None:
            cli.output.warn("A dry run plans for this machine. On the cluster, `precision: auto` may differ.")
            cpus_per_trial = gpus_per_trial = None
        plan = gcdbench.plan(
            config,
            output_folder(config, out),
            overrides=overrides or (),
            plugins=plugins or (),
            cpus_per_trial=cpus_per_trial,
            gpus_per_trial=gpus_per_trial,
        )
        cli.output.show_runs(plan)
        cli.output.show_plan(plan)
    else:
        _execute(
            partial(gcdbench.run_grid, address=address),
            config,
            out,
            overrides,
            plugins,
            cpus_per_trial,
            gpus_per_trial,
        )


@app.command()
def run(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
) -> None:
    """The same as grid, in this process and without Ray, for debugging."""
    _execute(gcdbench.run, config, out, overrides, plugins, cpus_per_trial, gpus_per_trial)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
) -> None:
    """Show the done, running, failed and missing runs."""
    cli.upkeep.show_status(gcdbench.status(folder))


def _execute(
    function: Callable[..., "gcdbench.Outcome"],
    config: str,
    out: Path | None,
    overrides: list[str] | None,
    plugins: list[str] | None,
    cpus: float | None,
    gpus: float | None,
) -> None:
    folder = output_folder(config, out)
    with cli.progress.ProgressDisplay() as display:
        outcome = function(
            config,
            folder,
            overrides=overrides or (),
            plugins=plugins or (),
            cpus_per_trial=cpus,
            gpus_per_trial=gpus,
            _watcher=display,
        )
    cli.output.show_outcome(outcome, display.labels, folder)
    if outcome.failures:
        raise typer.Exit(1)

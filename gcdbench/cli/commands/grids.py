"""The commands that run grids."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Config, Cpus, Gpus, Out, Overrides, Plugins, app, output_folder

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the runs, their disk space and the device, and run nothing.")
]

Together = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="The most runs that train together, sharing their frozen blocks. With 1, each trains alone.",
        show_default="as many as fit",
    ),
]

KeepResults = Annotated[
    bool,
    typer.Option(
        "--keep-results",
        help="Take finished runs with the same settings and data as done, although their code has changed.",
    ),
]


@app.command()
def grid(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
    together: Together = None,
    keep_results: KeepResults = False,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join a running Ray cluster. `auto` finds it.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Run the missing runs of a grid in parallel on Ray Tune, and write DIR/leaderboard.csv."""
    if dry_run and address is not None:
        cli.output.warn("A dry run plans for this machine. On the cluster, `precision: auto` may differ.")
        cpus_per_trial = gpus_per_trial = None
    folder, options = (
        output_folder(config, out),
        _options(overrides, plugins, cpus_per_trial, gpus_per_trial, together, keep_results),
    )
    if dry_run:
        _show(gcdbench.plan(config, folder, **options))
    else:
        _execute(partial(gcdbench.run_grid, config, folder, address=address, **options), folder)


@app.command()
def run(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
    together: Together = None,
    keep_results: KeepResults = False,
    dry_run: DryRun = False,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", "-x", help="Stop at the first failure.")] = False,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="Stop at the first failure, and open the debugger there.")
    ] = False,
) -> None:
    """Run the same runs as `grid`, but in this process and without Ray, which is easier to debug."""
    folder, options = (
        output_folder(config, out),
        _options(overrides, plugins, cpus_per_trial, gpus_per_trial, together, keep_results),
    )
    if dry_run:
        _show(gcdbench.plan(config, folder, _in_parallel=False, **options))
    else:
        _execute(partial(gcdbench.run, config, folder, fail_fast=fail_fast, pdb=pdb, **options), folder)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
) -> None:
    """Show the done, running, failed and missing runs."""
    cli.upkeep.show_status(gcdbench.status(folder))


def _options(
    overrides: list[str] | None,
    plugins: list[str] | None,
    cpus: float | None,
    gpus: float | None,
    together: int | None,
    keep_results: bool,
) -> dict[str, Any]:
    return {
        "overrides": overrides or (),
        "plugins": plugins or (),
        "cpus_per_trial": cpus,
        "gpus_per_trial": gpus,
        "together": together,
        "keep_results": keep_results,
    }


def _show(plan: "gcdbench.Plan") -> None:
    if not plan.searches:
        cli.output.show_runs(plan)
    cli.output.show_plan(plan)


def _execute(function: Callable[..., "gcdbench.Outcome"], folder: Path) -> None:
    with cli.progress.ProgressDisplay() as display:
        outcome = function(_watcher=display)
    cli.output.show_outcome(outcome, display.labels, folder)
    if outcome.failures:
        raise typer.Exit(1)

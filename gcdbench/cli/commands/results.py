"""The commands that make tables and reports."""

from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Baseline, Plugins, Published, app


@app.command()
def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Output folders of grids.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it, as .csv, .md or .tex.")
    ] = None,
    baseline: Baseline = None,
    published: Published = False,
) -> None:
    """Show the runs of some output folders, one row a configuration, with differences from a baseline."""
    cli.leaderboard.show_leaderboard(
        gcdbench.leaderboard(*folders, out=out, baseline=baseline or (), published=published)
    )
    if out:
        cli.output.say(f"Wrote {out}")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
    baseline: Baseline = None,
    published: Published = False,
    run: Annotated[
        str | None, typer.Option(metavar="HASH", help="The run to look inside.", show_default="a ConGCD run")
    ] = None,
    analyses: Annotated[
        bool, typer.Option(help="Run its network on some of its images, and show those.")
    ] = True,
    figures: Annotated[str, typer.Option(metavar="png|pdf", help="The format of DIR/figures/.")] = "png",
    plugins: Plugins = None,
) -> None:
    """Write DIR/report.html, one page with the leaderboard, the differences and the paper's figures."""
    written = gcdbench.write_report(
        folder,
        baseline=baseline or (),
        published=published,
        run=run,
        analyses=analyses,
        figures=figures,
        plugins=plugins or (),
    )
    if written.omitted:
        cli.output.warn(f"no network was analysed. {written.omitted}")
    cli.output.say(f"Wrote {folder / written.page.name}, and its figures to {folder / written.figures.name}")

"""The commands that make tables and reports, and that score other programs' work."""

from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Config, Out, Overrides, Plugins, Published, app, output_folder

Baseline = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Compare each row with the nearest row that has this value. May be repeated.",
        show_default="the row's base method, or frozen",
    ),
]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Show only the rows with this value. May be repeated."),
]
Pool = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY", help="Average over this axis too, such as dataset.split_seed. May be repeated."
    ),
]
IncludeReplaced = Annotated[
    bool, typer.Option("--include-replaced", help="Also rank and compare the rows that newer work replaced.")
]


@app.command()
def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The output folders of grids.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the table to a .csv, .md or .tex file.")
    ] = None,
    baseline: Baseline = None,
    where: Where = None,
    pool: Pool = None,
    published: Published = False,
    include_replaced: IncludeReplaced = False,
    differences: Annotated[
        bool,
        typer.Option("--differences", help="Add the differences to a paper's table, with their marks."),
    ] = False,
    ticks: Annotated[
        bool, typer.Option("--ticks", help="Show an ablation's components there as ticks and crosses.")
    ] = False,
    deviations: Annotated[bool, typer.Option(help="Show the standard deviations there.")] = True,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Take `table` and `published` from this config.",
            show_default="the one that was run last",
        ),
    ] = None,
    stages: Annotated[bool, typer.Option("--stages", help="Show every stage of the continual rows.")] = False,
) -> None:
    """Rank the configurations in some output folders, and compare each with its baseline."""
    table = gcdbench.leaderboard(
        *folders,
        out=out,
        baseline=baseline or (),
        published=published,
        where=where or (),
        pool=pool or (),
        include_replaced=include_replaced,
        differences=differences,
        ticks=ticks,
        deviations=deviations,
        config=config,
        stages=stages,
    )
    cli.leaderboard.show_leaderboard(table)
    if out:
        cli.output.say(f"Wrote {out}")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
    baseline: Baseline = None,
    where: Where = None,
    pool: Pool = None,
    published: Published = False,
    include_replaced: IncludeReplaced = False,
    run: Annotated[
        str | None,
        typer.Option(
            metavar="HASH",
            help="The run to show in detail.",
            show_default="a run of a plugin, or else of a variant",
        ),
    ] = None,
    analyses: Annotated[
        bool, typer.Option(help="Run that run's network on a few images, and include those images.")
    ] = True,
    figures: Annotated[str, typer.Option(metavar="png|pdf", help="The format of DIR/figures/.")] = "png",
    plugins: Plugins = None,
) -> None:
    """Write DIR/report.html, one page with the findings, the leaderboard and figures."""
    written = gcdbench.write_report(
        folder,
        baseline=baseline or (),
        published=published,
        where=where or (),
        pool=pool or (),
        include_replaced=include_replaced,
        run=run,
        analyses=analyses,
        figures=figures,
        plugins=plugins or (),
    )
    if written.omitted:
        cli.output.warn(f"no network was analysed. {written.omitted}")
    if written.advice:
        cli.output.warn(written.advice)
    cli.output.say(f"Wrote {folder / written.page.name}, and its figures to {folder / written.figures.name}")


@app.command()
def score(
    config: Config,
    file: Annotated[
        Path,
        typer.Argument(help="A CSV with the columns image and cluster, or an .npz with images and features."),
    ],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The name of the row.")],
    out: Out = None,
    seed: Annotated[
        int | None,
        typer.Option(help="The seed that this file counts as.", show_default="the config's first"),
    ] = None,
    images: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A CSV whose column image names the rows of an .npy file."),
    ] = None,
    image_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The heading of the images' names.", show_default="image"),
    ] = None,
    cluster_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The heading of the clusters.", show_default="cluster")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite an earlier import with the same name and seed.")
    ] = False,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Score another program's clusters or features on a config's split, and add them to DIR's leaderboard."""
    folder = output_folder(config, out)
    outcome = gcdbench.score(
        config,
        file,
        name=name,
        out=folder,
        seed=seed,
        images=images,
        image_column=image_column,
        cluster_column=cluster_column,
        replace=replace,
        overrides=overrides or (),
        plugins=plugins or (),
    )
    cli.output.show_outcome(outcome, {record.hash: name for record in outcome.records}, folder)

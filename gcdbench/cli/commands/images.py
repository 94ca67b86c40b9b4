"""The commands for datasets, pretrained weights and users' own images."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Overrides, Plugins, app, output_folder
from gcdbench.core.errors import InputError


@app.command()
def data(
    name: Annotated[str, typer.Argument(help="A dataset such as cub, or a config whose dataset is meant.")],
    root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The dataset's folder or table. Downloads go there.")
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    download: Annotated[bool, typer.Option(help="Download the public files that DIR lacks.")] = True,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the split to a CSV file, for another program.")
    ] = None,
) -> None:
    """Download a dataset where that is possible, check the copy and show its split."""
    with (
        _as_typed({"dataset.root": "--root", "--out": "--export"}),
        cli.progress.ProgressDisplay() as display,
    ):
        report = gcdbench.prepare_data(
            name,
            root,
            overrides=overrides or (),
            plugins=plugins or (),
            download=download,
            export=export,
            _watcher=display,
        )
    cli.findings.show_data(name, report, export)


@app.command()
def weights(
    name: Annotated[str, typer.Argument(help="A backbone such as dinov2-vitb14, or a config.")],
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Download and check pretrained weights without training, such as on a login node."""
    cli.findings.show_weights(
        gcdbench.prepare_weights(name, overrides=overrides or (), plugins=plugins or ())
    )


@app.command()
def discover(
    images: Annotated[
        Path,
        typer.Argument(help="A folder of class folders and `unlabelled`, a table of labels or an .npz file."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/IMAGES")
    ] = None,
    classes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The number of known and novel classes together.",
            show_default="estimated",
        ),
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Find the categories in your own images, and write DIR/assignments.csv and DIR/gallery.html."""
    folder = output_folder(str(images.absolute()), out)
    with (
        _as_typed({"dataset.root": "IMAGES", "num_classes": "--classes"}),
        cli.progress.ProgressDisplay() as display,
    ):
        found = gcdbench.discover(
            images,
            folder,
            classes=classes,
            overrides=overrides or (),
            plugins=plugins or (),
            _watcher=display,
        )
    cli.findings.show_discovery(found, folder)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `discover` wrote, or a run as DIR/runs/HASH.")],
    images: Annotated[Path, typer.Argument(help="An image, a folder of images, a table or an .npz file.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV to write.")] = Path("predictions.csv"),
    weights: Annotated[
        Path | None, typer.Option(help="The run's backbone weights, if they have moved.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Say how to read a table, such as dataset.encoding=gbk."
        ),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Assign new images to the categories of a finished run."""
    with (
        _as_typed({"dataset.root": "IMAGES", "backbone.weights": "--weights"}),
        cli.progress.ProgressDisplay() as display,
    ):
        found = gcdbench.predict(
            run,
            images,
            out,
            weights=weights,
            overrides=overrides or (),
            plugins=plugins or (),
            _watcher=display,
        )
    cli.findings.show_prediction(found, out)


@contextmanager
def _as_typed(arguments: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name the argument that the user typed, in place of the setting that it stands for."""
    try:
        yield
    except InputError as error:
        raise error.naming(arguments) from None

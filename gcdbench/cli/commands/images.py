"""The commands that work on datasets and on users' own images."""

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
    name: Annotated[str, typer.Argument(help="A dataset, such as cub.")],
    root: Annotated[Path | None, typer.Option(metavar="DIR", help="Where it is, or is to go.")] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    download: Annotated[bool, typer.Option(help="Download what is public, if DIR lacks it.")] = True,
) -> None:
    """Download a dataset where that is possible, check the copy and show its split."""
    with _as_typed({"dataset.root": "--root"}), cli.progress.ProgressDisplay() as display:
        report = gcdbench.prepare_data(
            name, root, overrides=overrides or (), plugins=plugins or (), download=download, _watcher=display
        )
    cli.findings.show_data(name, report)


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
    images: Annotated[Path, typer.Argument(help="An image, a folder of images, a CSV or an .npz.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV to write.")] = Path("predictions.csv"),
    weights: Annotated[
        Path | None, typer.Option(help="The run's backbone weights, if they have moved.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Assign new images to the categories of a finished run."""
    with (
        _as_typed({"dataset.root": "IMAGES", "backbone.weights": "--weights"}),
        cli.progress.ProgressDisplay() as display,
    ):
        found = gcdbench.predict(run, images, out, weights=weights, plugins=plugins or (), _watcher=display)
    cli.findings.show_prediction(found, out)


@contextmanager
def _as_typed(arguments: Mapping[str, str]) -> Iterator[None]:
    """In a command without a config, an error names the argument that stands for the setting."""
    try:
        yield
    except InputError as error:
        setting, colon, rest = str(error).partition(": ")
        raise InputError(arguments.get(setting, setting) + colon + rest) from None

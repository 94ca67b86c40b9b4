"""The application, and the options that several commands share."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="A benchmark harness for Generalized Category Discovery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gcdbench {version('gcdbench')}")
        raise typer.Exit


@app.callback()
def _common_options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


Config = Annotated[
    str, typer.Argument(help="A YAML file, or the name of a bundled config such as quickstart.")
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The folder for the records, weights and leaderboard.",
        show_default="results/CONFIG",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting of the config. May be repeated."),
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="A Python file or module that registers components. May be repeated."
    ),
]
Baseline = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="The setting that marks the baseline rows, which the others are compared with. May be repeated.",
        show_default="ffn=standard",
    ),
]
Published = Annotated[bool, typer.Option("--published", help="Add a paper's table with published scores.")]
Cpus = Annotated[
    float | None,
    typer.Option(
        help="The number of CPU cores for each run, such as 4 or 0.5.",
        show_default="chosen from the cores and memory",
    ),
]
Gpus = Annotated[
    float | None,
    typer.Option(help="The fraction of a GPU for each run, from 0 to 1.", show_default="1 if there is one"),
]


def output_folder(config: str, out: Path | None) -> Path:
    """Returns the folder given with `--out`, or `results/` plus the config's name or the record's hash."""
    path = Path(config)
    return out or Path("results") / (path.resolve().parent.name if path.name == "record.json" else path.stem)

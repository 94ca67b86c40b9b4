"""The application, and the options that several commands share."""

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

Config = Annotated[
    str, typer.Argument(help="A YAML file, or the name of a bundled config such as quickstart.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/CONFIG")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="A Python file or module with components. May be repeated."
    ),
]
Baseline = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="What rows are compared with. May be repeated.", show_default="ffn=standard"
    ),
]
Published = Annotated[bool, typer.Option("--published", help="Show published scores beside measured ones.")]
Cpus = Annotated[
    float | None,
    typer.Option(help="CPUs for each run, such as 4 or 0.5.", show_default="by cores and memory"),
]
Gpus = Annotated[
    float | None, typer.Option(help="A run's share of a GPU, from 0 to 1.", show_default="1 if there is one")
]


def output_folder(config: str, out: Path | None) -> Path:
    return out or Path("results") / Path(config).stem

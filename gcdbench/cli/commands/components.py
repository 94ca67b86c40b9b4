"""The commands that list, create and check components."""

import json
from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import Overrides, Plugins, app
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest


@app.command("list")
def list_components(
    what: Annotated[
        str | None,
        typer.Argument(help="A kind such as method, or a section such as training, to list its settings."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """List the methods, add-ons and all other components, or the settings of one part of a config."""
    sections = gcdbench.list_settings()
    if what in sections:
        cli.components.show_settings(sections[what])
        return
    try:
        kind = None if what is None else registry.kind_named(what)
    except InputError:
        choices = suggest(what, [*registry.ALL_KINDS, *sections])
        raise InputError(f"There is no kind of component or section {what!r}. {choices}") from None
    cli.components.show_list(
        gcdbench.list_components(kind, plugins=plugins or ()), with_parameters=what is not None
    )
    if what is None:
        print(f"For settings, give one of these kinds, or a section: {', '.join(sections)}.")


@app.command()
def new(
    kind: Annotated[str, typer.Argument(help="The kind of component, such as method or addon.")],
    name: Annotated[str, typer.Argument(help="The name that configs will use.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the two files.")] = Path(),
) -> None:
    """Write NAME.py, a small working component, and NAME.yaml, which compares it with a baseline."""
    cli.components.show_new(*gcdbench.new_component(kind, name, out))


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="The component's name, such as simgcd.")],
    plugins: Plugins = None,
    kind: Annotated[str | None, typer.Option(help="Its kind, if several kinds use that name.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check that a component fits the harness, on tiny made-up data."""
    results = gcdbench.check(name, kind=kind, plugins=plugins or (), overrides=overrides or ())
    cli.components.show_checks(results)
    if any(result.state == "failed" for result in results):
        raise typer.Exit(1)


@app.command()
def schema(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write it to this file instead of printing it.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Print the JSON Schema of a config, with which an editor completes and checks YAML."""
    content = gcdbench.config_schema(plugins=plugins or (), out=out)
    print(f"Wrote {out}" if out else json.dumps(content, indent=1))

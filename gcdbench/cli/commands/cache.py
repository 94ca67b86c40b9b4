"""The commands that list and prune the cache."""

from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.cli.commands.app import app

cache = typer.Typer(help="List or prune the cache of token banks and other shared stages.")
app.add_typer(cache, name="cache")


@cache.callback(invoke_without_command=True)
def _cache(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        list_cache()


@cache.command("list")
def list_cache() -> None:
    """Show each entry with its size and its last use."""
    cli.upkeep.show_cache(gcdbench.list_cache())


@cache.command()
def prune(
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="Entries to remove.")] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Remove entries unused for this many days.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
) -> None:
    """Remove entries, and damaged or half-written files. Entries that are in use are kept."""
    cli.upkeep.show_pruned(
        gcdbench.prune_cache(*keys or (), older_than=0 if everything else older_than), gcdbench.list_cache()
    )

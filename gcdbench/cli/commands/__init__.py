"""Every command with its options. Importing a module adds its commands, in the order of `--help`."""

# isort: skip_file
from gcdbench.cli.commands import grids, results, images, components, cache
from gcdbench.cli.commands.app import app

__all__ = ["app", "cache", "components", "grids", "images", "results"]

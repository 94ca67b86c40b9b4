"""Puts the work of other programs on a leaderboard."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from gcdbench.api.grids import Config, make_specs
from gcdbench.config.grid import GridSpec
from gcdbench.config.sections import refuse_sections
from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute, require_no_overwrite, require_writable
from gcdbench.core.plugins.loading import Plugins
from gcdbench.grid.tracker import Outcome
from gcdbench.store.records import OutputFolder


def score(
    config: Config,
    file: str | Path,
    *,
    name: str,
    out: str | Path,
    seed: int | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    cluster_column: str | None = None,
    replace: bool = False,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
) -> Outcome:
    """Scores another program's clusters or features on a config's split, and adds them to a leaderboard.

    Rows are matched by image name. The new leaderboard row is marked as imported.

    Args:
        config: The config that gives the split, the backbone to rank with, and the evaluators for features.
        file: A CSV file with the columns `image` and `cluster`; or an `.npz` file with `features` of shape
            `(N, D)` and `images` of shape `(N,)`; or an `.npy` file of features.
        name: The name of the row.
        out: The output folder to add the run to.
        seed: The seed that this file counts as. The default is the config's first seed.
        images: A CSV file whose column `image` names the rows of an array of features.
        image_column: The heading of the images' names, if it is not a usual one or several fit.
        cluster_column: The heading of the clusters, likewise.
        replace: Whether to overwrite an earlier import of another file with the same name and seed.
        overrides: Changes to the config, as `KEY=VALUE`.
        plugins: Python files or modules that register components.

    Returns:
        The new records, and the leaderboard of the whole folder.

    Raises:
        InputError: If the file lacks a prediction for a scored image, has the labels of another split, or
            repeats the predictions of another seed.
    """
    folder, path, image_list = (
        OutputFolder(absolute(out)),
        absolute(file),
        absolute(images) if images else None,
    )
    if not name.strip():
        raise InputError("--name is empty. Give the name that the row should have.")
    if seed is not None and seed < 0:
        raise InputError(f"--seed: expected a whole number from 0, got {seed}.")
    inputs = [each for each in (path, image_list) if each]
    if absent := [each for each in inputs if not each.is_file()]:
        raise InputError(f"{absent[0]} is not a file. Give a CSV file of clusters, or an array of features.")
    require_writable(folder.root, "results", "Choose another --out.")
    require_no_overwrite(folder.leaderboard, inputs)
    if isinstance(config, str | Path | Mapping):
        grid = GridSpec.load(config, overrides, plugins)
        refuse_sections(grid, "score", "search", "select", "held_out", "continual")
        specs = grid.runs()
    else:
        specs = make_specs(config, overrides=overrides, plugins=plugins)
    from gcdbench.engine.imported import import_runs
    from gcdbench.engine.predictions import read_predictions
    from gcdbench.results.leaderboard import update_csv
    from gcdbench.results.plans import plans_of

    own_seed = specs[0].seed if seed is None else seed
    read = partial(
        read_predictions,
        path,
        image_list=image_list,
        image_column=image_column,
        cluster_column=cluster_column,
    )
    after = max((plan.order for plan in plans_of(folder)), default=0)
    records = import_runs(specs, path, read, name.strip(), own_seed, folder, replace=replace, after=after)
    return Outcome(records, {}, update_csv(folder))

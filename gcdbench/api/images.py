"""The public functions for datasets, pretrained weights, users' own images and trained models."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.api.grids import execute, make_specs
from gcdbench.api.watcher import Watcher
from gcdbench.config.reading import bundled_configs, parse_overrides
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.core.files import absolute, output_file, require_no_overwrite
from gcdbench.core.plugins.loading import Plugins, load_plugins
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.grid.plan import Plan
from gcdbench.store.records import RunRecord

if TYPE_CHECKING:
    import pandas as pd

    from gcdbench.discovery.trained import TrainedModel


def prepare_data(
    name: str | Path,
    root: str | Path | None = None,
    *,
    overrides: Iterable[str] = (),
    download: bool = True,
    export: str | Path | None = None,
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> DataReport:
    """Downloads a dataset if it is public and missing, checks every image, and describes the split.

    Args:
        name: A dataset's name, such as `cub`, or a config whose dataset is meant.
        root: The dataset's folder or table. A download goes there too.
        overrides: Settings of the dataset, such as `split_seed=1`. With a config they are keys of that
            config, such as `dataset.split_seed=1`.
        download: Whether to download what is missing.
        export: A CSV file to write the split to, with the columns `image`, `path`, `label` and `truth`.
        plugins: Python files or modules that register components.

    Returns:
        The sizes of the split, and what was noticed about the copy.

    Raises:
        InputError: If the dataset is missing, or cannot be read.

    Examples:
        >>> report = prepare_data("digits")
        >>> report.labelled, report.unlabelled
        (450, 1347)
    """
    file = None if export is None else output_file(export, "split.csv")
    load_plugins(plugins)
    from gcdbench.data.folders import SPLIT_COLUMNS, has_columns
    from gcdbench.data.split import load_split
    from gcdbench.data.survey import export_split, fetch, survey

    params = _dataset_named(name, root, overrides)
    dataset = registry.build("dataset", params)
    if file:  # An earlier export may be replaced even inside the dataset's folder.
        is_earlier = file.is_file() and has_columns(file, SPLIT_COLUMNS)
        inputs = [each for each in params.locations() if each.is_file() or not is_earlier]
        require_no_overwrite(file, [*inputs, name])
    if download:
        fetch(dataset, (_watcher or Watcher()).advanced)
    split = load_split(dataset)
    report = survey(dataset, split)
    if file:
        export_split(split, file)
    return report


def prepare_weights(
    name: str | Path, *, overrides: Iterable[str] = (), plugins: Plugins = ()
) -> dict[str, list[Path]]:
    """Downloads and checks pretrained weights without training, such as on a cluster's login node.

    Args:
        name: A backbone's name, such as `dinov2-vitb14`, or a config, all of whose backbones are meant.
        overrides: Settings of the backbone, such as `model=vit_small_patch16_224`. With a config they are
            keys of that config, such as `backbone=dino-vitb16`.
        plugins: Python files or modules that register components.

    Returns:
        The files of the weights, by the name of the backbone.

    Raises:
        InputError: If the weights cannot be downloaded, or do not fit the backbone.
    """
    load_plugins(plugins)
    if _is_config(name, "backbone"):
        wanted = {repr(spec.backbone): spec.backbone for spec in make_specs(name, overrides=overrides)}
    else:
        wanted = {"": component_spec("backbone", _settings("backbone", overrides) | {"name": name})}
    files: dict[str, list[Path]] = {}
    for params in wanted.values():
        backbone = registry.build("backbone", params)
        backbone.prepare(download=True)
        files[params.name] = list(dict.fromkeys([*files.get(params.name, []), *backbone.files()]))
    return files


def discover(
    images: str | Path,
    out: str | Path,
    *,
    classes: int | None = None,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> Findings:
    """Finds the known and the novel categories in your own images.

    Args:
        images: A folder with one folder for each class and one named `unlabelled`, a table of paths and
            labels, or an .npz file.
        out: The output folder. It gets `assignments.csv` and `gallery.html`.
        classes: The number of known and novel classes together. By default it is estimated.
        overrides: Changes to the run's settings, such as `training.epochs=5` or `dataset.encoding=gbk`.
        plugins: Python files or modules that register components.

    Returns:
        The category of every image.

    Raises:
        InputError: If the images or their labels cannot be understood.
        TrainingError: If training fails.
    """
    load_plugins(plugins)
    from gcdbench.discovery import jobs

    def finish(plan: Plan) -> RunRecord:
        outcome = execute(plan, _watcher)
        if outcome.failures:
            raise TrainingError(next(iter(outcome.failures.values())))
        return outcome.records[0]

    return jobs.discover(absolute(images), absolute(out), classes, overrides, finish)


def predict(
    run: str | Path,
    images: str | Path,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> Findings:
    """Assigns new images to the categories of a finished run.

    Args:
        run: The folder that `discover` wrote, or a run's folder `DIR/runs/HASH`.
        images: An image, a folder of images, a table of paths, or an .npz file.
        out: A CSV file to write the categories to.
        weights: The backbone's weights, if they have moved since the run.
        overrides: Settings for reading a table, such as `dataset.path_column=photo`.
        plugins: The plugins that the run used.

    Returns:
        The category of every image.

    Raises:
        InputError: If the run is incomplete, or no image can be read.
    """
    file = None if out is None else output_file(out, "predictions.csv")
    load_plugins(plugins)
    from gcdbench.discovery import jobs

    def progress(share: float, /, **details: Any) -> None:
        (_watcher or Watcher()).advanced("Images", share, 1)

    backbone, settings = absolute(weights) if weights else None, _settings("dataset", overrides)
    return jobs.predict(absolute(run), absolute(images), file, backbone, settings, progress)


def load_model(
    run: str | Path, *, weights: str | Path | None = None, plugins: Plugins = ()
) -> "TrainedModel":
    """Loads the network of a finished run.

    Args:
        run: The folder that `discover` wrote, or a run's folder `DIR/runs/HASH`.
        weights: The backbone's weights, if they have moved since the run.
        plugins: The plugins that the run used.

    Returns:
        A torch module in evaluation mode.

    Raises:
        InputError: If the run is incomplete, or kept no weights.
    """
    load_plugins(plugins)
    from gcdbench.discovery.predictor import Predictor
    from gcdbench.discovery.trained import TrainedModel

    predictor = Predictor(absolute(run), absolute(weights) if weights else None)
    predictor.require_backbone()
    return TrainedModel(predictor.model(), predictor.spec, predictor.record)


def load_features(run: str | Path, output: str = "features") -> "pd.DataFrame":
    """Reads what a finished run computed for its own images. It needs neither the dataset nor any plugin.

    Args:
        run: The folder that `discover` wrote, or a run's folder `DIR/runs/HASH`.
        output: One of the method's outputs, such as `features`, `logits` or `projections`.

    Returns:
        A row for the centre crop of each image, indexed by its name, in the order of `assignments.csv`.

    Raises:
        InputError: If the run is incomplete, or has no such output.
    """
    from gcdbench.discovery.stored import stored_output

    return stored_output(absolute(run), output)


def _dataset_named(name: str | Path, root: str | Path | None, overrides: Iterable[str]) -> ComponentSpec:
    located = {} if root is None else {"root": root}
    if not _is_config(name, "dataset"):
        values = _settings("dataset", overrides) | located | {"name": name}
        if "root" not in values and "root" in registry.get("dataset", str(name)).Params.model_fields:
            raise InputError(f"--root: say where {name} is, or is to go, such as --root data/{name}.")
        return component_spec("dataset", values)
    specs = make_specs(name, overrides=overrides)
    first, *others = {repr(spec.dataset): spec.dataset for spec in specs}.values()
    if others:
        raise InputError(
            f"{name} has {len(others) + 1} datasets or splits. Choose one with --set, such as "
            "--set dataset.split_seed=0, or give the dataset's name."
        )
    return component_spec("dataset", first.model_dump() | located)


def _is_config(name: str | Path, kind: str) -> bool:
    """Any other word is taken for a component's name, so that a misspelt one gets the right suggestion."""
    return name not in registry.names(kind) and (
        name in bundled_configs() or Path(name).suffix.lower() in (".yaml", ".yml", ".json")
    )


def _settings(kind: str, overrides: Iterable[str]) -> dict[str, Any]:
    return {key.removeprefix(f"{kind}."): value for key, value in parse_overrides(overrides)}

"""Datasets, users' own images, and trained models."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.config.reading import parse_override
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.core.files import absolute, output_file
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.grid.plan import Plan
from gcdbench.store.records import RunRecord

if TYPE_CHECKING:
    from gcdbench.discovery.trained import TrainedModel


from gcdbench.api.grids import execute
from gcdbench.api.watcher import Watcher
from gcdbench.core.plugins.loading import Plugins, load_plugins


def prepare_data(
    name: str,
    root: str | Path | None = None,
    *,
    overrides: Iterable[str] = (),
    download: bool = True,
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> DataReport:
    """Download a dataset if it is public and `root` lacks it, check every image, and describe the split."""
    load_plugins(plugins)
    from gcdbench.data.survey import fetch, survey

    settings = {key.removeprefix("dataset."): value for key, value in map(parse_override, overrides)}
    if root is None and "root" in registry.get("dataset", name).Params.model_fields:
        raise InputError(f"--root: say where {name} is, or is to go, such as --root data/{name}.")
    located = {} if root is None else {"root": root}
    dataset = registry.build("dataset", component_spec("dataset", settings | located | {"name": name}))
    if download:
        fetch(dataset, (_watcher or Watcher()).advanced)
    return survey(dataset)


def discover(
    images: str | Path,
    out: str | Path,
    *,
    classes: int | None = None,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> Findings:
    """Find the categories in a folder or table, and write `assignments.csv` and `gallery.html` to `out`.

    `classes` counts known and novel ones together. Without it the count is estimated.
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
    plugins: Plugins = (),
    _watcher: Watcher | None = None,
) -> Findings:
    """Assign images to the categories of a finished run, or of `discover`'s folder, and write a CSV to `out`.

    `weights` is the run's backbone, if that is not where it was.
    """
    file = None if out is None else output_file(out, "predictions.csv")
    load_plugins(plugins)
    from gcdbench.discovery import jobs

    def progress(share: float, /, **details: Any) -> None:
        (_watcher or Watcher()).advanced("Images", share, 1)

    return jobs.predict(
        absolute(run), absolute(images), file, absolute(weights) if weights else None, progress
    )


def load_model(
    run: str | Path, *, weights: str | Path | None = None, plugins: Plugins = ()
) -> "TrainedModel":
    """The network of a finished run, as a torch module. The arguments are those of `predict`."""
    load_plugins(plugins)
    from gcdbench.discovery.predictor import Predictor
    from gcdbench.discovery.trained import TrainedModel

    predictor = Predictor(absolute(run), absolute(weights) if weights else None)
    predictor.require_backbone()
    return TrainedModel(predictor.model(), predictor.spec, predictor.record)

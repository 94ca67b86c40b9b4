"""The public functions. Each command is a thin call of one, and each imports only what it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench import caches, registry
from gcdbench.caches import CacheEntry
from gcdbench.config.grid import GridSpec
from gcdbench.config.reading import parse_override
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.errors import InputError, TrainingError
from gcdbench.files import absolute, output_file, require_writable
from gcdbench.grid.ledger import Ledger, Outcome
from gcdbench.plans import Plan
from gcdbench.recipes import component_spec
from gcdbench.records import OutputFolder, RunRecord
from gcdbench.resources import Node, Resources
from gcdbench.results.status import RunStatus, read_status
from gcdbench.spec import RunSpec
from gcdbench.tasks import Event

if TYPE_CHECKING:
    import pandas as pd


Config = str | Path | Mapping[str, Any]
"""A YAML file, the name of a bundled config, or the same settings as a mapping."""


@dataclass(frozen=True)
class ComponentInfo:
    kind: str
    name: str
    description: str
    citation: str
    parameters: Mapping[str, tuple[Any, str]]
    """Each one's default (`...` if it is required) and description, by dotted name."""


class Watcher:
    """Told how a grid goes. Not public."""

    def planned(self, plan: Plan) -> None:
        pass

    def happened(self, event: Event) -> None:
        pass

    def advanced(self, work: str, done: float, total: float | None) -> None:
        """Of work outside a grid, such as a download."""


def plan(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
) -> Plan:
    """Validate a config and find what `out` lacks of it on this machine. Downloads and runs nothing."""
    specs = GridSpec.load(config, overrides).runs()
    return _plan_here(specs, absolute(out), cpus_per_trial, gpus_per_trial, fetch=False)[0]


def run_grid(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
    _watcher: Watcher | None = None,
) -> Outcome:
    """Run what `out` lacks of a config on Ray Tune, and write `out/leaderboard.csv`.

    Ray is a private, local one, unless `address` names a running cluster. `callbacks` are Ray Tune's.
    """
    specs, folder = GridSpec.load(config, overrides).runs(), absolute(out)
    from gcdbench.engine.planning import make_plan
    from gcdbench.grid.callbacks import require_portable
    from gcdbench.grid.session import ray_session

    require_portable(callbacks)
    if address is None:
        local, node = _plan_here(specs, folder, cpus_per_trial, gpus_per_trial, fetch=True)

        def on_a_private_ray(emit: Callable[[Event], None]) -> None:
            with ray_session(folder, node) as session:
                session.execute(local, callbacks, emit)

        return _execute(local, _watcher, on_a_private_ray)

    require_writable(folder, "results", "Choose another --out.")
    with ray_session(folder, address) as cluster:
        resources = Resources(cluster.nodes(), cpus_per_trial, gpus_per_trial)
        shared = make_plan(specs, folder, resources, fetch=True)
        if shared.tasks:
            cluster.require_visible(shared, resources.fitting)
        return _execute(shared, _watcher, partial(cluster.execute, shared, callbacks))


def run(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    _watcher: Watcher | None = None,
) -> Outcome:
    """The same as `run_grid`, one run after another in this process."""
    specs = GridSpec.load(config, overrides).runs()
    return _execute(_plan_here(specs, absolute(out), cpus_per_trial, gpus_per_trial, fetch=True)[0], _watcher)


def status(out: str | Path) -> list[RunStatus]:
    """Every run that was asked of an output folder: done, running, failed or missing."""
    return read_status(absolute(out))


def leaderboard(*folders: str | Path, out: str | Path | None = None) -> "pd.DataFrame":
    """One row a configuration over the records of some output folders, also written as CSV to `out`.

    Damaged records are left out, and listed in the table's `attrs["damaged"]`.
    """
    from gcdbench.results.leaderboard import read_leaderboard, write_csv

    if not folders:
        raise InputError("Give at least one output folder.")
    for folder in map(absolute, folders):
        if not OutputFolder(folder).records():
            state = "holds no finished run" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}. Give a folder that `gcdbench grid --out` wrote.")
    if (table := read_leaderboard(map(absolute, folders))) is None:
        raise InputError("Every record is damaged. Call the grid again, which will rebuild them.")
    if out is not None:
        write_csv(table, output_file(out, "leaderboard.csv"))
    return table


def list_cache() -> list[CacheEntry]:
    """The token banks and primitive models in the cache, the least recently used first."""
    return caches.entries()


def prune_cache(*keys: str, older_than: float | None = None) -> int:
    """Remove the named entries, those unused for so many days and all set aside. Gives the bytes freed."""
    return caches.prune(keys, older_than)


def prepare_data(
    name: str,
    root: str | Path | None = None,
    *,
    overrides: Iterable[str] = (),
    download: bool = True,
    _watcher: Watcher | None = None,
) -> DataReport:
    """Download a dataset if it is public and `root` lacks it, check every image, and describe the split."""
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
    _watcher: Watcher | None = None,
) -> Findings:
    """Find the categories in a folder or table, and write `assignments.csv` and `gallery.html` to `out`.

    `classes` counts known and novel ones together. Without it the count is estimated.
    """
    from gcdbench.discovery import jobs

    def execute(plan: Plan) -> RunRecord:
        outcome = _execute(plan, _watcher)
        if outcome.failures:
            raise TrainingError(next(iter(outcome.failures.values())))
        return outcome.records[0]

    return jobs.discover(absolute(images), absolute(out), classes, overrides, execute)


def predict(
    run: str | Path,
    images: str | Path,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    _watcher: Watcher | None = None,
) -> Findings:
    """Assign images to the categories of a finished run, or of `discover`'s folder, and write a CSV to `out`.

    `weights` is the run's backbone, if that is not where it was.
    """
    file = None if out is None else output_file(out, "predictions.csv")
    from gcdbench.discovery import jobs

    def progress(share: float, /, **details: Any) -> None:
        (_watcher or Watcher()).advanced("Images", share, 1)

    return jobs.predict(
        absolute(run), absolute(images), file, absolute(weights) if weights else None, progress
    )


def list_components(kind: str | None = None) -> list[ComponentInfo]:
    """What is registered, of one kind or of all."""
    found = []
    for each in registry.KINDS if kind is None else [registry.kind_named(kind)]:
        for name in registry.names(each):
            component = registry.get(each, name)
            parameters = {
                path: (... if field.is_required() else field.default, field.description or "")
                for path, field in component.Params.leaves().items()
                if path != "name"
            }
            found.append(ComponentInfo(each, name, component.description(), component.citation, parameters))
    return found


def _plan_here(
    specs: list[RunSpec], out: Path, cpus: float | None, gpus: float | None, *, fetch: bool
) -> tuple[Plan, Node]:
    from gcdbench.engine import hardware
    from gcdbench.engine.planning import make_plan

    node = hardware.this_node()
    return make_plan(specs, out, Resources([node], cpus, gpus), fetch=fetch), node


def _execute(
    plan: Plan, watcher: Watcher | None, executor: Callable[[Callable[[Event], None]], None] | None = None
) -> Outcome:
    """Without an executor, in this process."""
    from gcdbench.engine.execution import execute_all

    ledger, watcher = Ledger(plan), watcher or Watcher()
    watcher.planned(plan)

    def emit(event: Event) -> None:
        ledger.enter(event)
        watcher.happened(event)

    if plan.tasks:
        (executor or partial(execute_all, plan.tasks))(emit)
    return ledger.close()

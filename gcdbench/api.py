"""The public functions. Each command is a thin call of one, and each imports only what it needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench import registry
from gcdbench.config.grid import GridSpec
from gcdbench.config.reading import parse_override
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.errors import InputError, TrainingError
from gcdbench.files import absolute, output_file
from gcdbench.plans import Plan
from gcdbench.recipes import component_spec
from gcdbench.records import OutputFolder, RunRecord
from gcdbench.tasks import Event

if TYPE_CHECKING:
    import pandas as pd


Config = str | Path | Mapping[str, Any]
"""A YAML file, the name of a bundled config, or the same settings as a mapping."""


@dataclass(frozen=True)
class Outcome:
    records: Sequence[RunRecord]
    """Of the config's runs that are done, by this call or an earlier one."""
    failures: Mapping[str, str]
    """The cause, by the label of each run or shared stage that failed."""
    leaderboard: "pd.DataFrame | None"
    """Over every record in the output folder, as in its `leaderboard.csv`. None if there is no record."""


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


def plan(config: Config, out: str | Path, *, overrides: Iterable[str] = ()) -> Plan:
    """Validate a config and find what `out` lacks of it. Downloads and writes nothing."""
    return _plan(config, out, overrides, None, fetch=False)


def run_grid(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    cpus_per_trial: int | None = None,
    _watcher: Watcher | None = None,
) -> Outcome:
    """Run what `out` lacks of a config on a private, local Ray, and write `out/leaderboard.csv`."""
    return _execute(_plan(config, out, overrides, cpus_per_trial, fetch=True), _watcher, on_ray=True)


def run(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    cpus_per_trial: int | None = None,
    _watcher: Watcher | None = None,
) -> Outcome:
    """The same as `run_grid`, one run after another in this process."""
    return _execute(_plan(config, out, overrides, cpus_per_trial, fetch=True), _watcher, on_ray=False)


def leaderboard(*folders: str | Path, out: str | Path | None = None) -> "pd.DataFrame":
    """One row a configuration over the records of some output folders, also written as CSV to `out`."""
    from gcdbench.results.leaderboard import make_leaderboard, read_records, write_csv

    if not folders:
        raise InputError("Give at least one output folder.")
    table = make_leaderboard(read_records(map(absolute, folders)))
    if out is not None:
        write_csv(table, output_file(out, "leaderboard.csv"))
    return table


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
        outcome = _execute(plan, _watcher, on_ray=False)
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

    progress = partial((_watcher or Watcher()).advanced, "Images", total=1)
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


def _plan(
    config: Config, out: str | Path, overrides: Iterable[str], cpus: int | None, *, fetch: bool
) -> Plan:
    specs = GridSpec.load(config, overrides).runs()
    from gcdbench.engine.planning import make_plan

    return make_plan(specs, absolute(out), cpus, fetch=fetch)


def _execute(plan: Plan, watcher: Watcher | None, *, on_ray: bool) -> Outcome:
    from gcdbench.engine import hardware
    from gcdbench.engine.execution import execute_all
    from gcdbench.grid.local import execute_on_ray
    from gcdbench.results.leaderboard import read_records

    folder, watcher = OutputFolder(plan.out), watcher or Watcher()
    if folder.records():
        read_records([plan.out])  # a record that would stop the leaderboard is refused before the work
    watcher.planned(plan)
    ray_log = folder.log("ray")
    errors = dict.fromkeys(
        (task.key for task in plan.tasks), f"Ray stopped before it finished. See {ray_log}"
    )

    def emit(event: Event) -> None:
        if event.state == "done":
            del errors[event.task]
        elif event.state == "failed":
            errors[event.task] = event.error
        watcher.happened(event)

    if on_ray and plan.tasks:
        execute_on_ray(plan.tasks, hardware.cpus(), hardware.gpus(), ray_log, emit)
    else:
        execute_all(plan.tasks, emit)

    paths = [folder.record(run.hash) for run in plan.runs]
    return Outcome(
        records=[RunRecord.read(path) for path in paths if path.exists()],
        failures={task.label: errors[task.key] for task in plan.tasks if task.key in errors},
        leaderboard=leaderboard(plan.out, out=folder.leaderboard) if folder.records() else None,
    )

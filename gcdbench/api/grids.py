"""Planning and running grids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gcdbench.api.watcher import Watcher
from gcdbench.config.grid import GridSpec
from gcdbench.config.selection import CandidateGroup
from gcdbench.config.spec import RunSpec, distinct, spec_key
from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute, require_writable
from gcdbench.core.plugins.loading import Plugins, load_plugins
from gcdbench.engine.resources import Node, Resources
from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event
from gcdbench.grid.tracker import Outcome, RunTracker
from gcdbench.store.records import OutputFolder, RunRecord

Config = str | Path | Mapping[str, Any] | RunSpec | Iterable[RunSpec]
"""A YAML file, the name of a bundled config, the same settings as a mapping, or specs."""

Emit = Callable[[Event], None]
_Planner = Callable[[list[RunSpec], Path], Plan]
_Runner = Callable[[list[RunSpec], Path], tuple[Plan, Outcome]]


def make_specs(config: Config, *, overrides: Iterable[str] = (), plugins: Plugins = ()) -> list[RunSpec]:
    """Every run of a config, validated and with all defaults resolved. `select` plays no part."""
    if isinstance(config, str | Path | Mapping):
        return GridSpec.load(config, overrides, plugins).runs()
    specs = list(config) if isinstance(config, Iterable) and not isinstance(config, RunSpec) else [config]
    if not specs or not all(isinstance(spec, RunSpec) for spec in specs):
        raise InputError(
            f"Expected a config's file, name or mapping, or one RunSpec or more, got {config!r}."
        )
    if overrides:
        raise InputError("overrides: they change a config, not specs. Give them to `make_specs`.")
    load_plugins(plugins)
    return distinct(RunSpec.parse(spec.model_dump()) for spec in specs)  # a plugin may have been edited


def plan(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
) -> Plan:
    """Validate a config and find what `out` lacks of it on this machine. Downloads and runs nothing."""
    (specs, groups), folder = _load(config, overrides, plugins), OutputFolder(absolute(out))
    planner = _planner(cpus_per_trial, gpus_per_trial, fetch=False)
    if not groups:
        return planner(specs, folder.root)
    first = planner(specs, folder.validation.root)
    if first.tasks:
        later = planner(_stand_ins(groups), folder.root)
        return replace(
            first,
            cache_bytes=first.cache_bytes + later.cache_bytes,
            warnings=list(dict.fromkeys([*first.warnings, *later.warnings])),
            later_runs=len(later.runs),
        )
    records = [RunRecord.read(folder.validation.record(run.hash)) for run in first.runs]
    return planner(_winners(groups, specs, first, records), folder.root)


def run_grid(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
    _watcher: Watcher | None = None,
) -> Outcome:
    """Run what `out` lacks of a config on Ray Tune, and write `out/leaderboard.csv`.

    Ray is a private, local one, unless `address` names a running cluster. `callbacks` are Ray Tune's.
    """
    specs, groups = _load(config, overrides, plugins)
    from gcdbench.grid.planner import make_plan
    from gcdbench.grid.ray.callbacks import require_portable
    from gcdbench.grid.ray.session import ray_session
    from gcdbench.grid.ray.shipping import Shipment

    require_portable(callbacks)
    shipment = Shipment.of([*specs, *_stand_ins(groups)])

    def on_a_private_ray(specs: list[RunSpec], folder: Path) -> tuple[Plan, Outcome]:
        def executor(emit: Emit) -> None:
            with ray_session(folder, _this_node()) as session:
                session.execute(local, shipment, callbacks, emit)

        local = planner(specs, folder)
        return local, execute(local, _watcher, executor)

    def on_the_cluster(specs: list[RunSpec], folder: Path) -> tuple[Plan, Outcome]:
        assert address is not None
        require_writable(folder, "results", "Choose another --out.")
        with ray_session(folder, address) as cluster:
            resources = Resources(cluster.nodes(), cpus_per_trial, gpus_per_trial)
            shared = make_plan(specs, folder, resources, fetch=True)
            if shared.tasks:
                cluster.require_visible(shared, resources.fitting)
                cluster.require_loadable(shipment, resources.fitting)
            return shared, execute(shared, _watcher, partial(cluster.execute, shared, shipment, callbacks))

    planner = _planner(*((cpus_per_trial, gpus_per_trial) if address is None else (None, None)), fetch=True)
    return _run(
        specs,
        groups,
        absolute(out),
        planner,
        on_a_private_ray if address is None else on_the_cluster,
    )


def run(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    _watcher: Watcher | None = None,
) -> Outcome:
    """The same as `run_grid`, one run after another in this process."""
    planner = _planner(cpus_per_trial, gpus_per_trial, fetch=True)

    def here(specs: list[RunSpec], folder: Path) -> tuple[Plan, Outcome]:
        local = planner(specs, folder)
        return local, execute(local, _watcher)

    return _run(*_load(config, overrides, plugins), absolute(out), planner, here)


def execute(plan: Plan, watcher: Watcher | None, executor: Callable[[Emit], None] | None = None) -> Outcome:
    """Without an executor, in this process."""
    from gcdbench.grid.worker import execute_all

    tracker, watcher = RunTracker(plan), watcher or Watcher()
    watcher.planned(plan)

    def emit(event: Event) -> None:
        tracker.enter(event)
        watcher.happened(event)

    if plan.tasks:
        (executor or partial(execute_all, plan.tasks))(emit)
    return tracker.close()


def _load(
    config: Config, overrides: Iterable[str], plugins: Plugins
) -> tuple[list[RunSpec], list[CandidateGroup]]:
    """The first runs to make. Under `select` they are the candidates'."""
    if not isinstance(config, str | Path | Mapping):
        return make_specs(config, overrides=overrides, plugins=plugins), []
    grid = GridSpec.load(config, overrides, plugins)
    if groups := grid.candidate_groups():
        return distinct(trial for group in groups for trial in group.trials()), groups
    return grid.runs(), []


def _run(
    specs: list[RunSpec],
    groups: list[CandidateGroup],
    out: Path,
    planner: _Planner,
    runner: _Runner,
) -> Outcome:
    if not groups:
        return runner(specs, out)[1]
    planner(_stand_ins(groups), out)  # refuses now what would stop the winners
    first, validated = runner(specs, OutputFolder(out).validation.root)
    winners = _winners(groups, specs, first, validated.records)
    outcome = runner(winners, out)[1] if winners else Outcome([], {}, None)
    failures = {f"validation: {label}": cause for label, cause in validated.failures.items()}
    return replace(outcome, failures=failures | dict(outcome.failures))


def _stand_ins(groups: Sequence[CandidateGroup]) -> list[RunSpec]:
    """For the winners, before they are known."""
    return distinct(spec for group in groups for spec in group.candidates[0])


def _winners(
    groups: Sequence[CandidateGroup],
    trials: Sequence[RunSpec],
    planned: Plan,
    records: Iterable[RunRecord],
) -> list[RunSpec]:
    done = {record.hash: record.scores.all for record in records if record.scores}
    scores = {
        spec_key(trial): done[key] for trial, key in zip(trials, planned.hashes, strict=True) if key in done
    }
    return distinct(spec for group in groups for spec in group.winner(scores))


def _planner(cpus: float | None, gpus: float | None, *, fetch: bool) -> _Planner:
    def on_this_machine(specs: list[RunSpec], out: Path) -> Plan:
        from gcdbench.grid.planner import make_plan

        return make_plan(specs, out, Resources([_this_node()], cpus, gpus), fetch=fetch)

    return on_this_machine


def _this_node() -> Node:
    from gcdbench.engine import hardware

    return hardware.this_node()

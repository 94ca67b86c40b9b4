"""The public functions that plan and run grids."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gcdbench.api.watcher import Watcher
from gcdbench.config.grid import GridSpec
from gcdbench.config.selection import Select
from gcdbench.config.spec import RunSpec, distinct
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.core.files import absolute, require_writable
from gcdbench.core.plugins.loading import Plugins, load_plugins
from gcdbench.core.settings import validated
from gcdbench.engine.resources import Node, Resources
from gcdbench.grid.failures import exits_as_errors
from gcdbench.grid.plan import Plan
from gcdbench.grid.plugin_sources import keep_sources
from gcdbench.grid.search import Searches, SearchJob, mean_score
from gcdbench.grid.select import Phases, annotated, with_equal_steps
from gcdbench.grid.tasks import Emit, Event
from gcdbench.grid.tracker import Outcome, RunTracker
from gcdbench.store.records import OutputFolder, SearchTrial

Config = str | Path | Mapping[str, Any] | RunSpec | Iterable[RunSpec]
"""A YAML file, the name of a bundled config, the same settings as a mapping, or one or more specs."""


def make_specs(config: Config, *, overrides: Iterable[str] = (), plugins: Plugins = ()) -> list[RunSpec]:
    """Expands a config into the specs of its runs, without reading any data.

    Args:
        config: A YAML file, the name of a bundled config, the same settings as a mapping, or specs.
        overrides: Changes to the config as `KEY=VALUE`, like `--set`.
        plugins: Python files or modules that register components, like `--plugin`.

    Returns:
        Every distinct run, validated and with all defaults resolved. A config's `select` and `search`
        are ignored.

    Raises:
        InputError: If the config is not valid.

    Examples:
        >>> import gcdbench
        >>> config = {"dataset": "digits", "backbone": "dinov2-vits14", "method": "simgcd"}
        >>> specs = gcdbench.make_specs(config | {"grid": {"training.lr": [0.1, 0.01]}})
        >>> [spec.training.lr for spec in specs]
        [0.1, 0.01]
    """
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
    together: int | None = None,
    keep_results: bool = False,
    _in_parallel: bool = True,
) -> Plan:
    """Finds what a config still needs on this machine, like `--dry-run`. It downloads and trains nothing.

    Args:
        config: A YAML file, the name of a bundled config, the same settings as a mapping, or specs.
        out: The output folder, which need not exist.
        overrides: Changes to the config as `KEY=VALUE`, like `--set`.
        plugins: Python files or modules that register components, like `--plugin`.
        cpus_per_trial: The CPU cores of each trial. By default the trials share all of them.
        gpus_per_trial: Each trial's share of a GPU, from 0 to 1. The default is 1 if there is a GPU.
        together: The most runs that train as one group. By default a group has as many as fit in memory.
        keep_results: Whether to take finished runs as done although their code has changed since.

    Returns:
        The runs, which of them are done, and the disk space and the device that the rest would use.

    Raises:
        InputError: If the config is not valid, or the grid could not run here.

    Examples:
        >>> import gcdbench
        >>> config = {"dataset": "digits", "backbone": "dinov2-vits14", "method": "simgcd"}
        >>> plan = gcdbench.plan(config | {"seeds": [0, 1]}, "results/mine")
        >>> [(run.label, run.done) for run in plan.runs]
        [('simgcd standard seed=0', False), ('simgcd standard seed=1', False)]
    """
    phases = _load(config, overrides, plugins)
    planner = _planner(
        phases,
        cpus_per_trial,
        gpus_per_trial,
        together,
        fetch=False,
        keep_results=keep_results,
        in_parallel=_in_parallel,
    )
    return phases.plan(absolute(out), planner)


def run_grid(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    together: int | None = None,
    keep_results: bool = False,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
    searcher: Any = None,
    scheduler: Any = None,
    _watcher: Watcher | None = None,
) -> Outcome:
    """Runs the missing runs of a config in parallel on Ray Tune, and writes `out/leaderboard.csv`.

    Args:
        config: A YAML file, the name of a bundled config, the same settings as a mapping, or specs.
        out: The output folder. The runs that it already has are not repeated.
        overrides: Changes to the config as `KEY=VALUE`, like `--set`.
        plugins: Python files or modules that register components, like `--plugin`.
        cpus_per_trial: The CPU cores of each trial. By default the trials share all of them.
        gpus_per_trial: Each trial's share of a GPU, from 0 to 1. The default is 1 if there is a GPU.
        together: The most runs that train as one group. By default a group has as many as fit in memory.
        keep_results: Whether to take finished runs as done although their code has changed since.
        address: A running Ray cluster to join, as `HOST:PORT` or `auto`. By default a private Ray is
            started on this machine, and stopped afterwards.
        callbacks: Instances of `ray.tune.Callback`, such as the MLflow or Weights & Biases logger.
        searcher: A `ray.tune.search.Searcher` in place of the config's `search.algorithm`. Give it no
            space, metric or mode. Each row gets a copy of its own.
        scheduler: A Tune scheduler in place of `search.scheduler`. It sees `score` after each ninth of a
            trial's epochs, and their number as `ninths_trained`.

    Returns:
        The records, the failures and the leaderboard. A run that fails raises no exception.

    Raises:
        InputError: If the config is not valid, or the grid could not run here.

    Examples:
        >>> import gcdbench
        >>> outcome = gcdbench.run_grid("quickstart", "results/quickstart")  # doctest: +SKIP
        >>> outcome.leaderboard[["ffn", "all", "known", "novel"]]  # doctest: +SKIP
    """
    if sys.platform == "win32":
        raise InputError(
            "`gcdbench grid` does not work on Windows. Use `gcdbench run`, which makes the same runs one "
            "after another, or install gcdbench under WSL."
        )
    phases = _load(config, overrides, plugins)
    from gcdbench.grid.ray.callbacks import require_portable
    from gcdbench.grid.ray.session import ray_session
    from gcdbench.grid.ray.shipping import Shipment

    require_portable(callbacks, searcher, scheduler)
    if isinstance(phases, Searches):
        phases = replace(phases, searcher=searcher, scheduler=scheduler)
        if searcher is not None or scheduler is not None:
            from gcdbench.grid.ray.searchers import require_usable

            require_usable(phases)
    elif searcher is not None or scheduler is not None:
        raise InputError("searcher, scheduler: the config has no `search`. Add one, with its `space`.")
    shipment = Shipment.of([*phases.specs, *phases.example_winners])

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
            shared = planner(specs, folder, resources)
            if shared.tasks:
                cluster.require_visible(shared, resources.fitting)
                cluster.require_loadable(shipment, resources.fitting)
            return shared, execute(shared, _watcher, partial(cluster.execute, shared, shipment, callbacks))

    # With a cluster, this machine's own resources serve only for the early checks of `select`.
    cpus, gpus = (cpus_per_trial, gpus_per_trial) if address is None else (None, 0)
    planner = _planner(phases, cpus, gpus, together, fetch=True, keep_results=keep_results)
    runner = on_a_private_ray if address is None else on_the_cluster
    if not isinstance(phases, Searches):
        return phases.run(absolute(out), planner, runner)

    def tune(job: SearchJob, example: Plan, record: Callable[[int, SearchTrial], None]) -> list[Any]:
        assert example.trial_size is not None
        with ray_session(job.out, address or _this_node()) as session:
            if address:
                session.require_visible(example, job.resources.fitting)
                session.require_loadable(shipment, job.resources.fitting)
            return session.search(job, example.trial_size, shipment, callbacks, record)

    nodes, watcher = [_this_node()], _watcher or Watcher()
    if address:
        require_writable(absolute(out), "results", "Choose another --out.")
        with ray_session(absolute(out), address) as cluster:
            nodes = cluster.nodes()
    resources = Resources(nodes, cpus_per_trial, gpus_per_trial)
    there = partial(planner, resources=resources)
    if (first := phases.plan(absolute(out), there)).searches:
        watcher.planned(first)
    return phases.run(absolute(out), there, runner, tune, resources, watcher.tried)


def run(
    config: Config,
    out: str | Path,
    *,
    overrides: Iterable[str] = (),
    plugins: Plugins = (),
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    together: int | None = None,
    keep_results: bool = False,
    fail_fast: bool = False,
    pdb: bool = False,
    _watcher: Watcher | None = None,
) -> Outcome:
    """Runs the missing runs of a config in this process, without Ray, one run or group after another.

    It gives the same results as `run_grid`, and is the easier of the two to debug.

    Args:
        config: A YAML file, the name of a bundled config, the same settings as a mapping, or specs.
        out: The output folder. The runs that it already has are not repeated.
        overrides: Changes to the config as `KEY=VALUE`, like `--set`.
        plugins: Python files or modules that register components, like `--plugin`.
        cpus_per_trial: The CPU cores of each run. The default is what `run_grid` would give a trial.
        gpus_per_trial: Each run's share of the GPU, from 0 to 1. The default is 1 if there is a GPU.
        together: The most runs that train as one group. By default a group has as many as fit in memory.
        keep_results: Whether to take finished runs as done although their code has changed since.
        fail_fast: Whether to stop at the first failure, and leave the remaining runs missing.
        pdb: Whether to open the debugger at the line of the first failure. It implies `fail_fast`, and
            that each run trains alone.

    Returns:
        The records, the failures and the leaderboard. A run that fails raises no exception.

    Raises:
        InputError: If the config is not valid, or the grid could not run here.

    Examples:
        >>> import gcdbench
        >>> outcome = gcdbench.run("quickstart", "results/quickstart", fail_fast=True)  # doctest: +SKIP
        >>> outcome.failures  # doctest: +SKIP
        {}
    """
    phases, fail_fast = _load(config, overrides, plugins), fail_fast or pdb
    planner = _planner(
        phases,
        cpus_per_trial,
        gpus_per_trial,
        1 if pdb else together,
        fetch=True,
        keep_results=keep_results,
        in_parallel=False,
    )

    def here(specs: list[RunSpec], folder: Path) -> tuple[Plan, Outcome]:
        local = planner(specs, folder)
        return local, execute(local, _watcher, fail_fast=fail_fast, pdb=pdb)

    if not isinstance(phases, Searches):
        return phases.run(absolute(out), planner, here, fail_fast=fail_fast)
    if (winners := phases.plan(absolute(out), planner)).searches:
        raise InputError(
            "search: it runs on Ray Tune. Use `gcdbench grid`, or `--set search=none` to run the rows with "
            "their own settings."
        )
    return execute(winners, _watcher, fail_fast=fail_fast, pdb=pdb)


def validation_score(spec: RunSpec, out: str | Path, **select: Any) -> float:
    """Scores one spec without the labels of the unlabelled images, for a tuner of your own.

    It trains in this process on the validation problem of `select`, unless `out` has that run already.

    Args:
        spec: The run, as it would train on the whole split.
        out: The output folder. The validation runs are kept in its `validation` folder.
        **select: Settings of the config key `select`, such as `seeds=[0, 1]` or `epochs_scale=4`.

    Returns:
        The accuracy on all classes of the validation problem in percent, as the mean over its seeds.

    Raises:
        InputError: If a setting is not valid, or the run could not be made here.
        TrainingError: If the run fails, as when its loss is not finite.

    Examples:
        >>> import gcdbench
        >>> (spec,) = gcdbench.make_specs({"dataset": "digits", "backbone": "dinov2-vits14", "method": "gcd"})
        >>> score = gcdbench.validation_score(spec, "results/tuning", seeds=[0, 1])  # doctest: +SKIP
    """
    if not isinstance(spec, RunSpec):
        raise InputError(f"Expected one RunSpec, as `make_specs` gives them, got {spec!r}.")
    from gcdbench.engine.stages.chain import Splits

    runs = with_equal_steps(validated(Select, select, "select").validation_runs([spec]), Splits())
    outcome = run(runs, OutputFolder(absolute(out)).validation.root, fail_fast=True)
    if outcome.failures:
        raise TrainingError(next(iter(outcome.failures.values())))
    return mean_score(outcome.records)


def execute(
    plan: Plan, watcher: Watcher | None, on_ray: Callable[[Emit], None] | None = None, **debugging: bool
) -> Outcome:
    """Runs a plan, and writes the leaderboard even if it is interrupted.

    Args:
        plan: The plan.
        watcher: Receives the plan and its events.
        on_ray: Runs the plan's tasks on Ray. Without it they run in this process.
        **debugging: The options of `worker.execute_all`.

    Returns:
        The records, the failures and the leaderboard.
    """
    from gcdbench.engine.views import resident
    from gcdbench.grid.worker import execute_all

    tracker, watcher = RunTracker(plan), watcher or Watcher()
    watcher.planned(plan)
    keep_sources(plan.plugins if plan.tasks else {}, plan.out)

    def emit(event: Event) -> None:
        tracker.enter(event)
        watcher.happened(event)

    try:
        if on_ray is None:
            execute_all(plan, emit, **debugging)
        elif plan.tasks:
            on_ray(emit)
            tracker.fail_unfinished("Ray stopped before it finished.", log="ray")
    finally:
        resident.release()
        leaderboard = tracker.write_leaderboard()
    return Outcome(tracker.records(), tracker.failures, leaderboard)


@exits_as_errors()
def _load(config: Config, overrides: Iterable[str], plugins: Plugins) -> Phases | Searches:
    loaded = (
        GridSpec.load(config, overrides, plugins)
        if isinstance(config, str | Path | Mapping)
        else make_specs(config, overrides=overrides, plugins=plugins)
    )
    if not isinstance(loaded, GridSpec):
        return Phases(loaded)
    return Phases.of(loaded) if loaded.search is None else Searches.of(loaded)


def _planner(
    phases: Phases | Searches, cpus: float | None, gpus: float | None, together: int | None, **options: bool
) -> Callable[..., Plan]:
    """Returns a function that plans runs, by default for this machine, and loads each split only once."""
    from gcdbench.grid.planner import make_plan

    if together is not None and (type(together) is not int or together < 1):
        raise InputError(
            f"--together: expected a number of runs from 1, got {together!r}. 1 trains each alone."
        )
    local, splits = Resources([_this_node()], cpus, gpus), phases.splits

    def planner(specs: list[RunSpec], out: Path, resources: Resources = local) -> Plan:
        return annotated(
            make_plan(specs, out, resources, splits=splits, together=together, **options), phases.config
        )

    return planner


def _this_node() -> Node:
    from gcdbench.engine import host

    return host.this_node()

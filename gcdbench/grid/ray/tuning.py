"""Runs one row's search with Tune's own search space, searchers and schedulers."""

from collections.abc import Callable, Sequence
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator, Searcher

from gcdbench.core.errors import InputError, TrainingError
from gcdbench.core.keys import stream_seed
from gcdbench.engine.resources import TrialSize
from gcdbench.grid.ray.process import TrialProcess
from gcdbench.grid.ray.trials import splits_of_this_process, with_size
from gcdbench.grid.search import PARTS, SearchJob
from gcdbench.store.records import SearchTrial

Record = Callable[[int, SearchTrial], None]


def tune_search(
    job: SearchJob,
    size: TrialSize,
    process: TrialProcess,
    storage: str,
    callbacks: Sequence[tune.Callback],
    record: Record,
) -> list[tune.Result]:
    """Runs the stored trials and the missing ones, and returns Tune's result for each."""
    space = {
        path: tune.choice(values) if name == "choice" else getattr(tune, name)(*values)
        for path, (name, values) in job.row.space.items()
    }
    scheduler, searcher = job.scheduler, _searcher(job)
    if scheduler is None and job.search.scheduler == "asha":
        scheduler = ASHAScheduler(time_attr="ninths_trained", max_t=PARTS, grace_period=1, reduction_factor=3)
    trial = tune.with_parameters(_trial, job=job, process=process)
    results = tune.Tuner(
        with_size(trial, size),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=job.search.samples,
            # Without this limit a searcher would propose values before it has seen the scores that it could.
            max_concurrent_trials=job.resources.trials_at_once(size)
            if isinstance(searcher, Searcher)
            else None,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="gcdbench", storage_path=storage, verbose=0, callbacks=[_Recorder(job, record), *callbacks]
        ),
    ).fit()
    return [results[index] for index in range(len(results))]


def _searcher(job: SearchJob) -> Any:
    """Returns a searcher that proposes the stored trials' values first."""
    stored = [dict(trial.values) for trial in job.stored]
    if job.searcher is not None:
        return _StoredFirst(job.searcher, stored)
    # With the first call's seed, a resumed search would draw the stored values once more.
    seed = stream_seed(job.search.seed, "search", len(stored)) % 2**32
    if job.search.algorithm == "random":
        return BasicVariantGenerator(points_to_evaluate=stored, random_state=seed)
    from ray.tune.search.optuna import OptunaSearch

    return OptunaSearch(points_to_evaluate=stored, seed=seed)


class _Stopped(BaseException):
    """Ends a trial that the scheduler has stopped. Tune's own `SystemExit` would pass for a component's."""


def _trial(config: dict[str, Any], job: SearchJob, process: TrialProcess) -> None:
    process.prepare()

    def report(result: dict[str, Any]) -> None:
        try:
            tune.report(result)
        except SystemExit:
            raise _Stopped from None

    try:
        job.run_trial(config, report, splits_of_this_process())
    except _Stopped:
        raise SystemExit(0) from None


class _Recorder(tune.Callback):
    """Passes on each change of a trial, numbered in the order in which Tune made them."""

    def __init__(self, job: SearchJob, record: Record) -> None:
        self._job, self._record = job, record
        self._curves: dict[str, list[tuple[float, float]]] = {}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._curves[trial.trial_id] = []
        self._send(trials, trial, "running")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self._curves[trial.trial_id].append((result["ninths_trained"], result["score"]))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._send(trials, trial, "done" if trial.last_result["ninths_trained"] == PARTS else "stopped")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = trial.get_error()
        cause = getattr(error, "cause", None)
        explained = isinstance(cause, InputError | TrainingError)
        self._send(trials, trial, "failed", str(cause) if explained else f"Ray reports: {cause or error}")

    def _send(self, trials: list[Any], trial: Any, state: Any, cause: str = "") -> None:
        values, curve = self._job.rounded(trial.config), self._curves.get(trial.trial_id, [])
        self._record(trials.index(trial), SearchTrial(values=values, state=state, curve=curve, cause=cause))


class _StoredFirst(Searcher):
    """Proposes the stored values, and then asks the caller's searcher, which learns of them if it can."""

    def __init__(self, searcher: Searcher, stored: list[dict[str, Any]]) -> None:
        super().__init__(metric=searcher.metric, mode=searcher.mode)
        self._searcher, self._waiting = searcher, stored
        self._stored: dict[str, dict[str, Any]] = {}

    def set_search_properties(self, metric: Any, mode: Any, config: dict[str, Any], **spec: Any) -> bool:
        self._metric, self._mode = metric, mode
        return self._searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> Any:
        if not self._waiting:
            return self._searcher.suggest(trial_id)
        self._stored[trial_id] = self._waiting.pop(0)
        return self._stored[trial_id]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id not in self._stored:
            self._searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if trial_id not in self._stored:
            self._searcher.on_trial_complete(trial_id, result, error)
        elif result and type(self._searcher).add_evaluated_point is not Searcher.add_evaluated_point:
            self._searcher.add_evaluated_point(self._stored[trial_id], result["score"])

    def save(self, checkpoint_path: str) -> None:
        """Saves nothing, since the search's record holds its trials."""

"""Runs one row's search with Tune's own search space, searchers and schedulers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ray import tune

from gcdbench.engine.resources import TrialSize
from gcdbench.grid import logs
from gcdbench.grid.failures import explain
from gcdbench.grid.ray.process import TrialProcess
from gcdbench.grid.ray.searchers import scheduler_for, searcher_for, tune_space
from gcdbench.grid.ray.trials import splits_of_this_process, with_size
from gcdbench.grid.search import PARTS, WORST_SCORE, SearchJob, result_of
from gcdbench.store.records import OutputFolder, SearchTrial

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
    trial = tune.with_parameters(_trial, job=job, process=process)
    results = tune.Tuner(
        with_size(trial, size),
        param_space=tune_space(job.row.space),
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            search_alg=searcher_for(job, job.resources.trials_at_once(size)),
            scheduler=scheduler_for(job),
            num_samples=job.search.samples,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="gcdbench", storage_path=storage, verbose=0, callbacks=[_Recorder(job, record), *callbacks]
        ),
    ).fit()
    return [results[index] for index in range(len(results))]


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
    except Exception as error:
        tune.report(result_of(0, WORST_SCORE) | {"cause": explain(error)[0]})
        raise  # so that trackers mark the trial as failed, and Ray discards its process


class _Recorder(tune.Callback):
    """Passes on each change of a trial, numbered in the order in which Tune made them."""

    def __init__(self, job: SearchJob, record: Record) -> None:
        self._job, self._record = job, record
        self._curves: dict[str, list[tuple[float, float]]] = {}
        self._causes: dict[str, str] = {}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._curves[trial.trial_id] = []
        self._send(trials, trial, "running")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if "cause" in result:
            self._causes[trial.trial_id] = result["cause"]
        else:
            self._curves[trial.trial_id].append((result["ninths_trained"], result["score"]))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._send(trials, trial, "done" if trial.last_result["ninths_trained"] == PARTS else "stopped")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if not (cause := self._causes.get(trial.trial_id)):
            log = OutputFolder(self._job.out).log(f"trial-{trial.trial_id}")
            # `trial.get_error()` reads a copy of this file that Tune makes only later.
            logs.append(log, Path(trial.error_file).read_text(errors="replace"))
            cause = f"Its process died. A component may have crashed, or memory may have run out. See {log}"
        self._send(trials, trial, "failed", cause)

    def _send(self, trials: list[Any], trial: Any, state: Any, cause: str = "") -> None:
        values, curve = self._job.rounded(trial.config), self._curves.get(trial.trial_id, [])
        self._record(trials.index(trial), SearchTrial(values=values, state=state, curve=curve, cause=cause))

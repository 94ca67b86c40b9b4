"""Fits Tune's searchers and schedulers to trials that can be stored, can fail, and cannot pause."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher

from gcdbench.config.search import Range
from gcdbench.core.errors import InputError
from gcdbench.core.keys import stream_seed
from gcdbench.grid.search import PARTS, WORST_SCORE, Searches, SearchJob, result_of
from gcdbench.store.records import SearchTrial

_NEED_CHECKPOINTS = (
    schedulers.HyperBandScheduler,
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)
_CLOCKS = ("ninths_trained", "training_iteration", "time_total_s")


def tune_space(space: Mapping[str, Range]) -> dict[str, Any]:
    return {
        path: tune.choice(values) if name == "choice" else getattr(tune, name)(*values)
        for path, (name, values) in space.items()
    }


def searcher_for(job: SearchJob, at_once: int) -> Any:
    """Returns a searcher that proposes the stored trials' values first."""
    searcher, batch = job.searcher, False
    if searcher is None:
        # With the first call's seed, a resumed search would draw the stored values once more.
        seed = stream_seed(job.search.seed, "search", len(job.stored)) % 2**32
        if job.search.algorithm == "random":
            stored = [dict(trial.values) for trial in job.stored]
            return BasicVariantGenerator(points_to_evaluate=stored, random_state=seed)
        from ray.tune.search.optuna import OptunaSearch

        searcher = OptunaSearch(seed=seed)
    while isinstance(searcher, ConcurrencyLimiter):  # it goes outside, so that it counts stored trials too
        at_once, batch = min(at_once, searcher.max_concurrent), searcher.batch
        searcher = searcher.searcher
    # Without a limit, a searcher would propose values before it has seen the scores that it could.
    return ConcurrencyLimiter(_InformedSearcher(searcher, job), at_once, batch)


def scheduler_for(job: SearchJob) -> Any:
    """Returns a scheduler that never pauses a trial, and does not take a failure's report for a score."""
    if not job.stops_trials:
        return None
    scheduler = job.scheduler or schedulers.ASHAScheduler(
        time_attr="ninths_trained", max_t=PARTS, grace_period=1, reduction_factor=3
    )
    decide = scheduler.on_trial_result

    def on_trial_result(controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        decision = scheduler.CONTINUE if "cause" in result else decide(controller, trial, result)
        # The median rule pauses a trial to let others catch up, but a paused trial would start again.
        return scheduler.CONTINUE if decision == scheduler.PAUSE else decision

    scheduler.on_trial_result = on_trial_result  # type: ignore[method-assign]
    return scheduler


def require_usable(searches: Searches) -> None:
    """Refuses a caller's searcher or scheduler that would fail or mislead once Ray has started."""
    if searches.scheduler is not None and (fault := _scheduler_fault(copy.deepcopy(searches.scheduler))):
        raise InputError(f"scheduler: {type(searches.scheduler).__name__} {fault}")
    spaces = {repr(row.space): row.space for row in searches.rows if row.space}
    for space in spaces.values() if searches.searcher is not None else ():
        if fault := _searcher_fault(copy.deepcopy(searches.searcher), tune_space(space)):
            raise InputError(f"searcher: {type(searches.searcher).__name__} {fault}")


def _scheduler_fault(scheduler: Any) -> str:
    if isinstance(scheduler, _NEED_CHECKPOINTS):
        return "pauses trials, which cannot be continued. Give one that stops them, such as ASHAScheduler."
    if not scheduler.set_search_properties("score", "max"):
        return "has its own metric or mode. Give it neither."
    if (clock := getattr(scheduler, "_time_attr", _CLOCKS[0])) not in _CLOCKS:
        return f"measures time by {clock!r}, which trials do not report. Give time_attr='ninths_trained'."
    if clock == _CLOCKS[0] and getattr(scheduler, "_max_t", PARTS) < PARTS:
        return f"would stop every trial before its end. Give max_t={PARTS}."
    return ""


def _searcher_fault(searcher: Any, space: dict[str, Any]) -> str:
    while isinstance(searcher, ConcurrencyLimiter):
        searcher = searcher.searcher
    if isinstance(searcher, Repeater):
        return "would repeat the same run. Give the searcher alone, and several `select.seeds`."
    try:
        accepted = searcher.set_search_properties("score", "max", space)
    except Exception as error:  # whatever its library raises
        return f"cannot search this space ({error}). Change search.space, or give another searcher."
    if not accepted or searcher.metric not in (None, "score") or searcher.mode not in (None, "max"):
        return "does not take the config's space, and `score` to maximise. Give it no space, metric or mode."
    return ""


class _InformedSearcher(Searcher):
    """Proposes the stored values, then asks another searcher, and tells that one how every trial ended.

    A trial that failed or was stopped gets the worst score. A searcher that is told nothing takes such values
    for unexplored, and one that is told an early score takes it for a final one. Under a scheduler, Optuna
    hears that both were pruned, since it ranks those below all finished trials, by how far they came.
    """

    def __init__(self, searcher: Searcher, job: SearchJob) -> None:
        from ray.tune.search.optuna import OptunaSearch

        super().__init__(metric=searcher.metric, mode=searcher.mode)
        self._searcher, self._job = searcher, job
        self._prunes = job.stops_trials and isinstance(searcher, OptunaSearch)
        self._waiting, self._stored = list(job.stored), dict[str, SearchTrial]()
        self._repeats = [trial.values for trial in job.stored]
        """The values to skip once each, since a seeded searcher begins every call with the same ones."""
        self._names: dict[str, str] = {}
        """The name under which the other searcher knows each trial."""

    def set_search_properties(self, metric: Any, mode: Any, config: dict[str, Any], **spec: Any) -> bool:
        self._metric, self._mode = metric, mode
        return self._searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> Any:
        if self._waiting:
            self._stored[trial_id] = self._waiting.pop(0)
            return dict(self._stored[trial_id].values)
        while True:
            name = self._names[trial_id] = f"{trial_id}-{len(self._repeats)}"
            values = self._searcher.suggest(name)
            if not isinstance(values, dict) or self._job.rounded(values) not in self._repeats:
                return values
            self._repeats.remove(self._job.rounded(values))
            self._searcher.on_trial_complete(name, None, error=True)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if not (trial_id in self._stored or self._prunes or "cause" in result):
            self._searcher.on_trial_result(self._names[trial_id], result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if (stored := self._stored.get(trial_id)) and stored.has_ended:
            # The scheduler may have judged it otherwise this time, but its record stands.
            result, error = result_of(*stored.curve[-1]) | {"training_iteration": len(stored.curve)}, False
        failed = error or not result
        finished = not failed and result["ninths_trained"] == PARTS
        pruned, last = self._prunes and not finished, result if finished else result_of(PARTS, WORST_SCORE)
        if stored:
            # Optuna numbers these from 0, and ranks by the last one.
            early = [result["score"]] * (result["training_iteration"] + 1) if pruned and not failed else None
            with suppress(NotImplementedError):
                self._searcher.add_evaluated_point(stored.values, last["score"], False, pruned, early)
            return
        if pruned and not failed:
            self._searcher.on_trial_result(self._names[trial_id], result)
        self._searcher.on_trial_complete(self._names[trial_id], None if pruned else last)

    def save(self, checkpoint_path: str) -> None:
        """Saves nothing, since the search's record holds its trials."""

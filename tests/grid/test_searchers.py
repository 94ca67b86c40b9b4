"""What searchers and schedulers are told, and which are refused. Tune's classes need no running Ray."""

from types import SimpleNamespace

import pytest
from optuna.trial import TrialState
from ray import tune
from ray.tune import schedulers
from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.optuna import OptunaSearch

import gcdbench
from gcdbench import InputError
from gcdbench.config.search import Range, Search
from gcdbench.grid.ray.searchers import scheduler_for, searcher_for, tune_space
from gcdbench.grid.search import SearchJob
from gcdbench.store.records import SearchTrial
from support import tiny_config

SPACE = {"x": Range("uniform", [0.0, 100.0])}


def job(stored=(), searcher=None, scheduler=None, **search):
    row = SimpleNamespace(space=SPACE)
    return SearchJob(row, Search(algorithm="optuna", **search), stored, None, None, None, searcher, scheduler)


def drive(job, samples, outcome):
    """Calls a job's searcher as Tune does. `outcome` gives the state and the score of a value."""
    searcher, trials = searcher_for(job, 4), []
    searcher.set_search_properties("score", "max", tune_space(SPACE))
    for name in map(str, range(samples)):
        values = job.rounded(searcher.suggest(name))
        state, score = outcome(values["x"])
        curve = [] if state == "failed" else [(9 if state == "done" else 1, score)]
        result = {"ninths_trained": curve[0][0], "score": score, "training_iteration": 1} if curve else None
        searcher.on_trial_complete(name, result, error=not curve)
        trials.append(SearchTrial(values=values, state=state, curve=curve))
    return trials


@pytest.mark.parametrize("scheduler", ["none", "asha"])
def test_optuna_leaves_the_part_of_a_range_that_fails(scheduler):
    def outcome(x):
        return "failed" if x > 70 else "done" if scheduler == "none" or 20 < x < 25 else "stopped", 50

    trials = drive(job(scheduler=scheduler), 40, outcome)
    assert "failed" in [trial.state for trial in trials[:10]]
    assert sum(trial.state == "failed" for trial in trials[10:]) < 15


@pytest.mark.parametrize("resumes", [False, True])
def test_optuna_hears_that_a_stopped_trial_was_pruned_whatever_its_early_score(resumes):
    def outcome(x):
        return ("stopped", 99) if x > 60 else ("done", 10)

    stored = drive(job(scheduler="asha"), 6, outcome) if resumes else []
    trials = drive(job(stored, optuna := OptunaSearch(seed=0), schedulers.ASHAScheduler()), 6, outcome)
    expected = {"done": (TrialState.COMPLETE, None), "stopped": (TrialState.PRUNED, 1)}
    assert {trial.state for trial in trials} == expected.keys()
    assert [(each.state, each.last_step) for each in optuna._ot_study.trials] == [
        expected[trial.state] for trial in trials
    ]


class Ladder(Searcher):
    """Proposes 0, 10, 20 and so on, and cannot learn of trials that it did not propose."""

    def __init__(self):
        super().__init__()
        self.count, self.scores = 0, []

    def set_search_properties(self, metric, mode, config, **spec):
        return True

    def suggest(self, trial_id):
        self.count += 1
        return {"x": 10 * (self.count - 1)}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.scores.append(result and result["score"])


def test_another_searcher_gets_the_worst_score_for_a_trial_that_did_not_finish():
    outcomes = {0: ("done", 40), 10: ("stopped", 99), 20: ("failed", None)}
    drive(job(searcher=(ladder := Ladder()), scheduler=schedulers.ASHAScheduler()), 3, outcomes.get)
    assert ladder.scores == [40, 0, 0]


@pytest.mark.parametrize("make", [Ladder, lambda: OptunaSearch(seed=0)], ids=["own", "optuna"])
def test_a_limited_searcher_resumes_with_the_values_that_it_would_have_gone_on_to(make):
    def search(stored, samples):
        return drive(job(stored, ConcurrencyLimiter(make(), 2)), samples, lambda x: ("done", x))

    assert search(search([], 3), 6) == search([], 6)
    assert searcher_for(job(searcher=ConcurrencyLimiter(make(), 2)), 4).max_concurrent == 2


def test_a_scheduler_pauses_no_trial_and_judges_no_failure():
    class Echo(schedulers.FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            return result["decision"]

    decide = scheduler_for(job(scheduler=Echo())).on_trial_result
    results = [{"decision": "STOP"}, {"decision": "PAUSE"}, {"decision": "STOP", "cause": "It diverged."}]
    assert [decide(None, None, result) for result in results] == ["STOP", "CONTINUE", "CONTINUE"]


@pytest.mark.parametrize(
    ("argument", "make", "message"),
    [
        ("scheduler", schedulers.HyperBandScheduler, "pauses trials"),
        ("scheduler", schedulers.HyperBandForBOHB, "pauses trials"),
        ("scheduler", lambda: schedulers.PopulationBasedTraining(hyperparam_mutations={"x": [1]}), "pauses"),
        ("scheduler", lambda: schedulers.ASHAScheduler(metric="loss"), "its own metric"),
        ("scheduler", lambda: schedulers.ASHAScheduler(time_attr="epoch"), "'epoch'"),
        ("scheduler", lambda: schedulers.ASHAScheduler(time_attr="ninths_trained", max_t=3), "max_t=9"),
        ("searcher", lambda: OptunaSearch({"x": tune.uniform(0, 1)}, "score", "max"), "no space"),
        ("searcher", lambda: ConcurrencyLimiter(Repeater(OptunaSearch(), 2), 1), "select.seeds"),
    ],
)
def test_what_would_not_work_is_refused_before_ray_starts(argument, make, message, out, monkeypatch):
    monkeypatch.delattr("gcdbench.grid.ray.session.subprocess")
    config = tiny_config() | {"search.space": {"training.lr": {"uniform": [0.1, 1]}}}
    with pytest.raises(InputError, match=f"{argument}: .*{message}"):
        gcdbench.run_grid(config, out, **{argument: make()})
    assert not out.exists()

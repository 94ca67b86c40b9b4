"""`search`. Most tests put a plain loop in Ray's place, and the last ones use a real Ray."""

import gc
import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gcdbench
from gcdbench import InputError, TrainingError
from gcdbench.config.grid import GridSpec
from gcdbench.config.search import Range
from gcdbench.data.datasets.digits import Digits
from gcdbench.data.split import Split
from gcdbench.engine.stages.chain import Splits
from gcdbench.extend import EmbeddingParams, Evaluator, SimGCD, Term
from gcdbench.store.records import SearchRecord, SearchTrial
from support import ROOT, tiny_config

LR = {"training.lr": {"loguniform": [0.001, 0.3]}}


def config(space=LR, grid=None, **search):
    settings = tiny_config(dataset__images_per_class=16, training__epochs=3)
    return settings | {
        "select.epochs_scale": 1,
        "grid": grid,
        "search": {"space": space, "samples": 3} | search,
    }


def searches(out):
    return {
        each.label: each.trials for each in map(SearchRecord.read, out.glob("validation/searches/*.json"))
    }


class Loop:
    """Stands for a Ray session. It stops the trials whose numbers are in `stops` at their first report."""

    def __init__(self):
        self.stops, self.dies_after, self.calls = set(), None, 0

    def search(self, job, size, plugins, callbacks, record):
        self.calls += 1
        for number in range(job.search.samples):
            random = np.random.default_rng(number)
            values = job.rounded(
                {
                    path: random.choice(values) if name == "choice" else random.uniform(*values)
                    for path, (name, values) in job.row.space.items()
                }
            )
            record(number, SearchTrial(values=values, state="running"))
            if number == self.dies_after:
                break
            record(number, self.trial(job, values, number in self.stops))
        return []

    def trial(self, job, values, stop):
        curve = []

        def report(result):
            curve.append((result["ninths_trained"], result["score"] + 100 * stop))
            if stop:
                raise GeneratorExit

        try:
            with suppress(GeneratorExit):
                job.run_trial(values, report, Splits())
        except TrainingError as error:
            return SearchTrial(values=values, state="failed", cause=str(error))
        return SearchTrial(values=values, state="stopped" if stop else "done", curve=curve)

    def execute(self, plan, plugins, callbacks, emit):
        from gcdbench.grid.worker import execute_all

        execute_all(plan, emit)


@pytest.fixture
def loop(monkeypatch):
    stand_in = Loop()
    monkeypatch.setattr("gcdbench.grid.ray.session.ray_session", contextmanager(lambda *_: (yield stand_in)))
    monkeypatch.setattr("gcdbench.grid.ray.shipping.Shipment.of", lambda specs: None)
    return stand_in


@pytest.mark.slow
def test_each_row_searches_its_own_settings_with_the_same_budget_and_trains_its_winner(loop, out):
    space = LR | {"ffn.K": {"choice": [2, 3]}}
    settings = config(space, {"method": ["frozen", "simgcd"], "ffn": ["standard", "moe"]})
    # With fewer images, all trials of a row can score alike, and any of them would pass as the winner.
    settings |= tiny_config(ffn="moe", dataset__images_per_class=32, training__epochs=3)
    rows = gcdbench.run_grid(settings, out).leaderboard.set_index(["method", "ffn"])
    assert rows["select"].to_dict() == {
        ("frozen", "standard"): None,
        ("simgcd", "standard"): "random search: best of 3 in training.lr",
        ("simgcd", "moe"): "random search: best of 3 in ffn.K training.lr",
    }
    for label, trials in searches(out).items():
        best = max(trials, key=lambda trial: trial.curve[-1][1])
        assert len({trial.curve[-1][1] for trial in trials}) > 1
        assert rows.loc["simgcd", label.split()[1]]["training.lr"] == best.values["training.lr"]
    assert rows.loc["simgcd", "moe"]["baseline_name"].startswith("simgcd standard")

    assert gcdbench.plan(settings, out).tasks == []
    assert gcdbench.run(settings, out).leaderboard["all"].tolist() == rows["all"].tolist()
    assert loop.calls == 2
    gcdbench.write_report(out, analyses=False)
    assert len(list(out.glob("figures/search-*"))) == 2


def test_a_stopped_trial_is_never_ranked_and_an_interrupted_search_has_no_winner(loop, out):
    loop.stops, loop.dies_after = {0}, 2
    outcome = gcdbench.run_grid(config(scheduler="asha"), out)
    assert (outcome.records, "Ray stopped" in str(outcome.failures)) == ([], True)
    made = {path: path.stat().st_mtime_ns for path in out.glob("validation/trainings/*/training.json")}

    loop.dies_after = None
    (winner,) = gcdbench.run_grid(config(scheduler="asha"), out).records
    (trials,) = searches(out).values()
    assert [(trial.state, [at for at, _ in trial.curve]) for trial in trials] == [
        ("stopped", [3]),
        ("done", [3, 6, 9]),
        ("done", [3, 6, 9]),
    ]
    assert winner.spec["selection"]["score"] == max(trial.curve[-1][1] for trial in trials[1:])
    assert len(gcdbench.load_results(out / "validation")) == 2
    assert [path.stat().st_mtime_ns for path in made] == [*made.values()] != []


def test_more_samples_extend_a_search_and_another_setting_starts_a_new_one(loop, out):
    gcdbench.run_grid(config(samples=1), out)
    assert "1 done, 1 to run" in gcdbench.plan(config(samples=2), out).searches[0]
    for change in ("training.epochs=2", "dataset.split_seed=1", "search.seed=1", "select.hidden_labels=0.4"):
        assert "0 done, 2 to run" in gcdbench.plan(config(samples=2), out, overrides=[change]).searches[0]
    table = gcdbench.run_grid(config(samples=2), out).leaderboard.set_index("select")
    assert table["warnings"].str.contains("old-selection").to_dict() == {
        "random search: best of 1 in training.lr": True,
        "random search: best of 2 in training.lr": False,
    }


def test_a_failed_trial_is_reported_and_the_others_compete(loop, out):
    outcome = gcdbench.run_grid(config({"training.lr": {"choice": [1e30, 0.05]}}, samples=2), out)
    ((label, cause),) = outcome.failures.items()
    assert ("training.lr=1e+30" in label, "not finite" in cause) == (True, True)
    assert outcome.leaderboard["select"].tolist() == ["random search: best of 1 in training.lr"]


def test_best_of_counts_a_value_that_is_drawn_again_once(loop, out):
    table = gcdbench.run_grid(config({"training.lr": {"choice": [0.1, 0.05]}}, samples=5), out).leaderboard
    assert table["select"].tolist() == ["random search: best of 2 in training.lr"]


def test_a_damaged_record_is_rebuilt_from_the_finished_runs(loop, out):
    settings = config(samples=2) | {"select.epochs_scale": "auto", "training.epochs": 1}
    (winner,) = gcdbench.run_grid(settings, out).records
    made = {path: path.stat().st_mtime_ns for path in out.glob("validation/trainings/*/training.json")}
    assert {len(json.loads(path.read_text())["history"]) for path in made} == {6}  # of one step, for six
    before, (record,) = searches(out), out.glob("validation/searches/*.json")
    record.write_bytes(record.read_bytes()[:100])

    assert "0 done, 2 to run" in gcdbench.plan(settings, out).searches[0]
    assert (gcdbench.run_grid(settings, out).records, searches(out)) == ([winner], before)
    assert [path.stat().st_mtime_ns for path in made] == list(made.values())


def test_a_search_of_other_code_is_announced_and_goes_on_under_keep_results(loop, out):
    def load(value):
        Path("mine.py").write_text(
            f"from gcdbench.extend import *\n@register('method', 'mine')\nclass Mine(SimGCD): value = {value}"
        )
        gcdbench.load_plugins("mine.py")
        return config(samples=value) | {"method.name": "mine"}

    gcdbench.run_grid(load(1), out)
    ((first,),) = searches(out).values()
    plan = gcdbench.plan(edited := load(2), out)
    assert ("0 done" in plan.searches[0], "--keep-results" in plan.warnings[0]) == (True, True)
    assert "0 done" in gcdbench.plan(edited | {"training.epochs": 2}, out, keep_results=True).searches[0]

    gcdbench.run_grid(edited, out, keep_results=True)
    assert searches(out)["mine standard"][0] == first
    assert len(list(out.glob("validation/runs/*"))) == 2
    assert "0 done" in gcdbench.plan(edited, out).searches[0]


def test_a_search_of_the_release_is_kept_under_the_protocol_that_it_had(loop, out):
    shutil.copytree(ROOT / "tests/stored/format-2-search", out)

    def plan(*overrides):
        overrides = ["select.epochs_scale=1", *overrides]
        return gcdbench.plan(out / "config.yaml", out, overrides=overrides, keep_results=True)

    (winner,) = plan().runs
    assert (winner.done, [winner.hash]) == (True, [path.name for path in out.glob("runs/*")])
    assert "2 done, 1 to run" in plan("search.samples=3").searches[0]
    narrower = "search.space.training.lr={uniform: [0.2, 0.3]}"
    for change in ("select.epochs_scale=auto", "search.scheduler=asha", "training.epochs=1", narrower):
        assert "0 done" in plan(change).searches[0]


def test_a_search_in_which_every_trial_was_stopped_is_a_failure(loop, out):
    loop.stops = {0}
    outcome = gcdbench.run_grid(config(samples=1, scheduler="asha"), out)
    assert (outcome.records, list(outcome.failures)) == ([], ["search: simgcd standard"])


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_scrambling_the_hidden_labels_changes_no_trial_and_no_winner(leaks, loop, register, monkeypatch):
    @register("dataset", "scrambled")
    class Scrambled(Digits):
        class Params(Digits.Params):
            scramble: bool = False

        def listing(self):
            listing = super().listing()
            for row, each in enumerate(listing.classes):
                if self.params.scramble and each >= 5:
                    listing.classes[row] = 5 + row % 5
            return listing

    @register("method", "leaky")
    class Leaky(SimGCD):
        def loss(self, encoded, batch):
            if not hasattr(self, "truth"):
                splits = [each for each in gc.get_objects() if type(each) is Split]
                self.truth = torch.tensor(max(reversed(splits), key=lambda each: len(each.truth)).truth)
            term = Term(5.0, F.cross_entropy(encoded.features, self.truth[batch.images]))
            return super().loss(encoded, batch) | {"leak": term}

    found = []
    for scramble in (False, True):
        gc.collect()
        monkeypatch.setenv("GCDBENCH_CACHE", f"cache-{scramble}")
        settings = config({"training.lr": {"uniform": [0.01, 0.03]}}, scheduler="asha", samples=2) | {
            "method.name": "leaky" if leaks else "simgcd"
        }
        settings |= {"dataset.name": "scrambled", "dataset.scramble": scramble}
        (winner,) = gcdbench.run_grid(settings, str(scramble)).records
        out = Path(str(scramble))
        records = map(gcdbench.RunRecord.read, out.glob("validation/runs/*/record.json"))
        trials = searches(out), {record.spec["training"]["lr"]: record.history for record in records}
        found.append((trials, winner.spec["training"], winner.scores))
    assert (found[0][:2] != found[1][:2]) == leaks
    assert found[0][2] != found[1][2]


def test_a_specs_validation_score_is_that_of_its_candidate_under_select(out):
    settings = tiny_config(dataset__images_per_class=16) | {"grid": {"training.lr": [0.05, 0.01]}}
    gcdbench.run(settings | {"select": {"seeds": [3, 4]}}, out)
    scores = gcdbench.load_results(out / "validation").groupby("training.lr")["all"].mean()
    spec = gcdbench.make_specs(settings)[0]
    assert gcdbench.validation_score(spec, "own", seeds=[3, 4]) == pytest.approx(scores[0.05], abs=0.005)
    assert [
        (out / "validation/runs" / run.name).exists() for run in Path("own/validation/runs").iterdir()
    ] == [True, True]
    with pytest.raises(TrainingError, match="not finite"):
        gcdbench.validation_score(gcdbench.make_specs(settings, overrides=["training.lr=1e30"])[0], "own")


@pytest.mark.parametrize(
    ("each", "value", "rounded"),
    [
        (Range("loguniform", [1e-5, 1]), 0.00123456, 0.00123),
        (Range("uniform", [0.12345, 1]), 0.12346, 0.12345),
        (Range("randint", [1, 9999]), np.int64(1234), 1234),
        (Range("choice", [0.12345, 4]), np.float64(4), 4),
    ],
)
def test_sampled_real_numbers_have_three_digits_and_stay_in_their_range(each, value, rounded):
    assert repr(each.rounded(value)) == repr(rounded)


def test_a_space_may_be_nested_and_set_changes_it():
    def space(*overrides):
        nested = {"training": {"lr": LR["training.lr"], "momentum": {"uniform": [0.5, 0.9]}}}
        grid = GridSpec.load(config(nested), overrides)
        return grid.search and list(grid.searches()[1][0].space)

    assert space() == space("search.samples=9") == ["training.lr", "training.momentum"]
    assert space("training.lr=0.1") == ["training.momentum"]
    assert "training.epochs" in space("search.space.training.epochs={randint: [2, 5]}")
    assert space("search=none") is space("training.lr=0.1", "training.momentum=0.9") is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(grid=LR), "grid: training.lr: a grid takes a list .* `search.space`"),
        (config({}), "give at least one range"),
        (config({"training.lr": [0.1, 0.2]}), "expected one of uniform, loguniform"),
        (config({"training.lr": {"loguniform": [0, 1]}}), "two numbers above 0"),
        (config({"training.lr": {"uniform": [1, 0.1]}}), "the smaller first"),
        (config({"training.lr": {"uniform": [-1, 1]}}), "training.lr: should be greater than 0"),
        (config({"training.epochs": {"uniform": [1, 9]}}), "training.epochs"),
        (config({"training.rl": {"uniform": [0.1, 1]}}), "Did you mean 'training.lr'|Did you mean 'lr'"),
        (config({"ffn.K": {"choice": [2, 3]}}), "changes no row"),
        (config({"ffn": {"choice": ["moe", "standard"]}}), "List components under `grid`"),
        (config({"backbone.image_size": {"choice": [16, 32]}}), "part of the problem"),
        (config(grid={"training.lr": [0.1]}), "an axis of the grid too"),
        (config(algorithm="optima"), "search.algorithm"),
        (config(samples=0), "search.samples"),
        (config() | {"select": {"over": "training.lr"}}, "select.over"),
        (config(), "Use `gcdbench grid`"),
    ],
)
def test_what_cannot_be_searched_is_refused_before_any_run(settings, message, out):
    with pytest.raises(InputError, match=message):
        gcdbench.run(settings, out)
    assert not out.exists()


def test_a_dry_run_gives_each_rows_trials_and_a_missing_optuna_is_named(cli, monkeypatch):
    Path("c.yaml").write_text(json.dumps(config(algorithm="optuna", scheduler="asha")))
    said = cli("grid", "c.yaml", "--dry-run")[1]
    assert "simgcd standard: optuna search with asha in training.lr. Trials: 0 done, 3 to run." in said
    monkeypatch.setattr("gcdbench.grid.search.find_spec", lambda name: None)
    status, said = cli("grid", "c.yaml")
    assert (status, "gcdbench[optuna]" in said) == (2, True)


REAL = {
    "dataset": {"name": "digits", "images_per_class": 12},
    "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 1},
    "method": {"name": "simgcd", "hidden_width": 32},
    "training": {"epochs": 3, "batch_size": 8, "views": 2},
    "select": {"epochs_scale": 1},
    "search": {"space": LR, "samples": 5, "algorithm": "optuna", "scheduler": "asha"},
}


@pytest.mark.slow
def test_optuna_and_asha_search_on_a_real_ray_and_more_samples_keep_the_earlier_trials(out):
    outcome = gcdbench.run_grid(REAL, out, cpus_per_trial=1)
    ((label, trials),) = searches(out).items()
    assert (outcome.failures, {trial.state for trial in trials}) == ({}, {"done", "stopped"})
    assert sorted(each.metrics["score"] for each in outcome.tune_results[label]) == sorted(
        trial.curve[-1][1] for trial in trials
    )
    assert outcome.leaderboard["select"].tolist() == ["optuna search with asha: best of 5 in training.lr"]

    made = {path: path.stat().st_mtime_ns for path in out.glob("validation/trainings/*/training.json")}
    gcdbench.run_grid(REAL, out, overrides=["search.samples=6"], cpus_per_trial=1)
    *earlier, new = searches(out)[label]
    assert (earlier, new.has_ended) == (trials, True)
    assert new.values not in [trial.values for trial in trials]
    assert [path.stat().st_mtime_ns for path in made] == list(made.values())


@pytest.mark.slow
def test_on_a_real_ray_each_failure_has_its_cause(register, out):
    from ray.tune.search import ConcurrencyLimiter
    from ray.tune.search.optuna import OptunaSearch

    @register("evaluator", "brittle")
    class Brittle(Evaluator):
        class Params(EmbeddingParams):
            way: str = "works"

        def assign(self, rows, labels, clusters, random):
            assert self.params.way != "raises", "too steep"
            if self.params.way == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.arange(len(rows)) % clusters

    ways = ["works", "raises", "dies"]
    searcher = OptunaSearch(points_to_evaluate=[{"evaluator.way": way} for way in ways])
    settings = REAL | {"method": "frozen", "evaluator": "brittle"}
    settings |= {"search": {"space": {"evaluator.way": {"choice": ways}}, "samples": 3}}
    outcome = gcdbench.run_grid(settings, out, searcher=ConcurrencyLimiter(searcher, 1))
    raised, died = outcome.failures.values()
    assert "too steep" in raised
    assert "died" in Path(died.rpartition("See ")[2]).read_text()
    assert outcome.leaderboard["select"].tolist() == ["OptunaSearch search: best of 1 in evaluator.way"]

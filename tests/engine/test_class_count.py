import json
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import silhouette_score

import gcdbench
from gcdbench import InputError
from gcdbench.components.estimators import cms, gcd
from gcdbench.components.estimators.silhouette import silhouette
from gcdbench.core import registry
from gcdbench.methods.simgcd import SimGCD
from support import METHODS, blobs, build, make, stored, tiny_config, tiny_run

NEED_THE_COUNT = {"simgcd", "legogcd", "sptnet", "selex", "hyp-simgcd", "hyp-selex", "debgcd", "protogcd"}


def scores_of(name, rows, labels, fewest, most, **params):
    return build("estimator", name, **params).scores(rows, labels, fewest, most, np.random.default_rng(0))


def test_the_silhouette_is_scikit_learns():
    points, clusters = torch.randn(40, 3), torch.cat([torch.arange(39) % 5 * 2, torch.tensor([17])])
    expected = silhouette_score(points.numpy(), clusters.numpy())
    assert silhouette(torch.cdist(points, points).fill_diagonal_(0), clusters) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_silhouette_counts_novel_classes_that_disturb_no_known_one():
    rows, labels, _ = blobs(240, classes=12, known=2)
    scores = scores_of("silhouette", rows, labels, 2, 60)
    assert max(sorted(scores), key=scores.get) == 12


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("noise", [0, 1e-7, 1e-4])
@pytest.mark.parametrize("name", registry.names("estimator"))
def test_features_that_differ_only_by_rounding_give_scores_from_0_to_1(name, noise):
    rows, labels = torch.randn(64) + noise * torch.randn(120, 64), blobs()[1]
    scores = scores_of(name, rows, labels, 3, 12)
    assert 0 <= min(scores.values()) <= max(scores.values()) <= 1


@pytest.mark.parametrize("name", ["cms", "gcd"])
def test_an_estimator_finds_the_count_at_which_the_known_classes_come_apart(name):
    # The known classes are close together and loose: the last to be told apart, and the first to be split.
    rows, labels, truth = blobs(240, classes=12, known=4, spread=0.005)
    rows = torch.nn.functional.normalize(rows) + (truth < 4)[:, None] * (0.6 + 0.05 * torch.randn(240, 12))
    scores = scores_of(name, rows, labels, 4, 60)
    assert max(sorted(scores), key=scores.get) == 12
    assert max(scores.values()) == 1
    assert 4 <= min(scores) <= max(scores) <= 60


def test_gcds_search_clusters_each_count_once(monkeypatch):
    counts, kmeans = [], gcd.kmeans
    monkeypatch.setattr(
        gcd, "kmeans", lambda points, count, *rest: counts.append(count) or kmeans(points, count, *rest)
    )
    rows, labels, _ = blobs(spread=0.4)
    assert list(scores_of("gcd", rows, labels, 3, 100)) == counts


def test_cmss_sweep_starts_above_the_known_classes_and_stops_50_cuts_after_its_first_best(monkeypatch):
    monkeypatch.setattr(cms, "labelled_accuracy", lambda labels, cut: min(int(cut.max()) + 1, 9))
    rows, labels, _ = blobs()
    assert list(scores_of("cms", rows, labels, 3, 120)) == list(range(4, 60))


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_the_count_is_estimated_on_frozen_features_if_training_needs_it_and_else_after(method, out):
    grid = {"num_classes": ["given", "estimate"]}
    given, estimated = gcdbench.run(tiny_config(method=method, grid=grid), out).records
    (path,) = (out / "estimates").glob("*.json")
    estimate, count = json.loads(path.read_text()), estimated.class_count
    assert estimate["scores"][str(count.value)] == max(estimate["scores"].values())
    assert count.error == pytest.approx(10 * abs(count.value - 10))
    assert dict(given.class_count) == {"value": 10, "origin": "given", "error": 0}

    source = tiny_run(out, method=method, num_classes="estimate").count.source
    if method in ("gcd", "hyp-gcd", "cms"):
        assert count.origin == f"{'cms' if method == 'cms' else 'silhouette'} estimate, trained"
        assert given.training == estimated.training == source.key
    else:
        assert count.origin == "silhouette estimate, frozen"
        frozen = tiny_run(out, method="frozen").training
        make(frozen)
        # With a bank the features come from that, in 16 bits. Without one they are the frozen run's own.
        assert (source.key == frozen.key) == (method in ("sptnet", "frozen"))
        torch.testing.assert_close(source.outputs(), frozen.outputs(), atol=5e-3, rtol=0)
    if method in NEED_THE_COUNT - {"selex", "hyp-selex"}:
        assert stored(out, estimated, "outputs")["logits"].shape == (80, count.value)


@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_a_set_count_retrains_only_a_method_that_needs_it(method, out):
    given, true, other = (tiny_run(out, method=method, num_classes=count) for count in ("given", 10, 14))
    assert len({given.key, true.key, other.key}) == 3
    assert (other.training.key != given.training.key) == (method in NEED_THE_COUNT)


def test_a_set_count_is_the_number_of_clusters_and_rows_give_its_origin_and_error(cli, out):
    outcome = gcdbench.run(tiny_config(method="frozen", num_classes=13), out)
    lines = (out / "runs" / outcome.records[0].hash / "assignments.csv").read_text().splitlines()
    assert len({line.rpartition(",")[2] for line in lines[1:]}) == 13
    row = outcome.leaderboard.iloc[0]
    assert (row["class_count"], row["class_count_origin"], row["class_count_error"]) == (13, "set", 30)
    assert re.search(r"(?s)Classes +Error %.*13\.0 +30\.0", cli("leaderboard", out)[1])


@pytest.mark.slow
def test_variants_share_an_estimate_and_estimators_share_a_training(out):
    grid = [{"ffn": ["standard", "moe"]}, {"method": "gcd", "estimator": ["gcd", "cms"]}]
    records = gcdbench.run(
        tiny_config(num_classes="estimate", estimator__max_classes=12, grid=grid), out
    ).records
    assert (len(records), len(list((out / "estimates").glob("*.json")))) == (4, 3)
    assert records[2].training == records[3].training


@pytest.mark.parametrize("method", ["simgcd", "gcd"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_classes": 4}, "num_classes: 4 is fewer than the 5 known classes.*nearest valid value is 5"),
        ({"num_classes": 81}, "num_classes: there are only 80 images"),
        ({"num_classes": "estimate", "estimator__max_classes": 4}, "estimator.max_classes: 4 is fewer"),
    ],
)
def test_an_impossible_count_is_refused_before_any_work(changes, message, method, out):
    with pytest.raises(InputError, match=message):
        gcdbench.plan(tiny_config(method=method, **changes), out)


def test_the_count_is_withheld_from_a_method_that_claims_not_to_use_it(register, out):
    register("method", "fibs")(type("Fibs", (SimGCD,), {"uses_class_count": False}))
    assert (
        "must leave `uses_class_count` true"
        in gcdbench.run(tiny_config(method="fibs"), out).failures["fibs standard"]
    )


def test_setting_the_count_drops_a_configs_estimators(out):
    config = tiny_config(num_classes="estimate", grid={"estimator": ["gcd", "cms"]})
    assert len(gcdbench.plan(config, out, overrides=["num_classes=given"]).runs) == 1

"""A training that ruins the features is marked, whatever the evaluator."""

import numpy as np
import pytest
import torch

import gcdbench
from gcdbench.data.images import Picture
from gcdbench.engine.stages.chain import split_of
from gcdbench.engine.stages.scoring import collapse_warning
from gcdbench.extend import GCD, Dataset, Listing
from support import tiny_config, tiny_spec

EVALUATORS = ["kmeans", "ss-kmeans", "balanced-ss-kmeans", "mean-shift-ward"]


def noise(features):
    return torch.randn(features.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("change", "is_collapsed"),
    [
        pytest.param(lambda features: features, False, id="unchanged"),
        pytest.param(lambda features: features + features.mean(dim=0), False, id="only narrower"),
        pytest.param(lambda features: features + 1e3, True, id="one direction"),
        pytest.param(noise, True, id="of full rank, but no longer by class"),
    ],
)
def test_ruined_features_are_marked_and_unranked_under_every_evaluator(change, is_collapsed, register, out):
    @register("method", "changed")
    class Changed(GCD):
        def predict(self, encoded, inputs):
            return {"features": change(encoded.features)}

    config = tiny_config(method="changed", training__lr=1e-6, grid={"evaluator": EVALUATORS})
    outcome = gcdbench.run(config, out)
    assert ["collapsed" in record.warnings for record in outcome.records] == [is_collapsed] * len(EVALUATORS)
    assert set(outcome.leaderboard["rank"].isna()) == {is_collapsed}


@pytest.mark.parametrize("views", [3, "live"])
def test_an_untrained_network_has_the_pretrained_neighbour_precision(views, out):
    (record,) = gcdbench.run(
        tiny_config(method="gcd", training__epochs=0, training__views=views), out
    ).records
    found = record.diagnostics
    assert found["neighbour_precision"] == pytest.approx(found["pretrained_neighbour_precision"])
    assert 100 / 5 < found["neighbour_precision"] < 100


def test_a_frozen_row_is_not_compared_with_itself(out):
    (record,) = gcdbench.run(tiny_config(method="frozen"), out).records
    assert "neighbour_precision" not in record.diagnostics


@pytest.mark.parametrize("dominant", [0, 9], ids=["known", "novel"])
def test_right_predictions_of_unequal_classes_are_no_collapse(dominant, register):
    @register("dataset", "unequal")
    class Unequal(Dataset):
        def listing(self):
            classes = [*range(10)] * 6 + [dominant] * 600
            pixels = np.random.default_rng(0).integers(256, size=(len(classes), 4, 4), dtype=np.uint8)
            pictures = [Picture(str(row), each) for row, each in enumerate(pixels)]
            return Listing(pictures=pictures, classes=classes, standard_known_classes=range(5))

    split = split_of(tiny_spec(dataset="unequal"))
    assert not collapse_warning(split.truth, 10, split)
    if dominant == 9:  # The labelled classes are then equal, so two clusters are too few.
        assert collapse_warning(split.truth % 2, 10, split)

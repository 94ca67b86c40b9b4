"""The `fitted` start, and the other promises about how ConGCD's units start."""

import pytest
import torch
import torch.nn.functional as F

import gcdbench
from gcdbench.components.ffn.fitting import UnitFit
from gcdbench.engine import checkpoints
from support import (
    SHARED_DATA,
    VARIANTS,
    assert_identical,
    make,
    needs_shared_data,
    tiny_config,
    tiny_run,
    tiny_trainer,
)

FITTED = {"ffn": "consensus", "ffn__init": "fitted"}


def fit_of(out, **changes):
    return tiny_run(out, **FITTED | changes).training.upstream[-1]


def features(out, **changes):
    return tiny_trainer(out, **changes).embed_centre_crops()["features"]


def centred_cosine(first, second):
    """A tiny network's features share a large mean, which would make any two of them look alike."""
    mean = second.mean(dim=0)
    return F.cosine_similarity(first - mean, second - mean).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"ffn": name} for name in VARIANTS[2:]]
    + [{"ffn": "moe", "ffn__top_k": 2}, {"ffn": "consensus", "training__views": "live"}],
    ids=str,
)
def test_a_fit_raises_the_cosine_to_the_pretrained_features_above_nine_tenths(changes, out):
    pretrained = features(out)
    sliced, fitted = (
        features(out, ffn__init="fitted", ffn__fit__steps=steps, ffn__fit__lr=lr, **changes)
        for steps, lr in [(1, 1e-12), (40, 0.02)]
    )
    assert centred_cosine(sliced, pretrained) < 0.9 < centred_cosine(fitted, pretrained)


def test_a_fit_reads_no_label_and_is_shared_by_methods_and_learning_rates(tmp_path, monkeypatch):
    others = {"method": "gcd", "training__lr": 0.5, "ffn__unit_lr_scale": 0.3, "ffn__eta": 2.0}
    others |= {"dataset__known_classes": 2, "dataset__labelled_fraction": 0.9, "dataset__split_seed": 3}
    fits = []
    for name, changes in {"first": {}, "second": others}.items():
        monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / name))
        make(fit := fit_of(tmp_path / "out", **changes))
        fits.append(fit)
    assert fits[0].key == fits[1].key
    assert fits[0].result != fits[1].result
    assert_identical(fits[0].weights(), fits[1].weights())


@pytest.mark.parametrize(
    ("fixed", "shared"),
    [((), [False, False]), (("primitives",), [True, False]), (("primitives", "fit"), [True, True])],
)
def test_the_primitives_and_the_fit_follow_the_runs_seed_unless_they_have_their_own(fixed, shared, out):
    own = FITTED | {f"ffn__{stage}__seed": 7 for stage in fixed}
    first, second = (tiny_run(out, seed=seed, **own).training.upstream for seed in (0, 1))
    for one, other, is_shared in zip(first, second, shared, strict=True):
        make(one)
        make(other)
        same = all(torch.equal(value, other.weights()[name]) for name, value in one.weights().items())
        assert (one.key == other.key, same) == (is_shared, is_shared)


def test_whatever_changes_the_fit_changes_its_key(out):
    changes = [
        {},
        {"ffn__K": 4},
        {"ffn__M": 3},
        {"ffn__r": 0.3},
        {"ffn__rank": "token"},
        {"ffn__fit__steps": 5},
    ]
    changes += [{"ffn__primitives__seed": 1}, {"ffn__schedule": "literal"}, {"ffn": "consensus-no-scheduler"}]
    changes += [{"ffn__schedule": "literal", "ffn__eta": 1.0}, {"dataset__images_per_class": 9}]
    assert len({fit_of(out, **each).key for each in changes}) == len(changes)


def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path, out, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(checkpoints, "_WORK_PER_SAVING", 0)
    monkeypatch.setattr("gcdbench.components.ffn.fitting._STEPS_PER_EPOCH", 2)
    make(whole := fit_of(out))

    monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "other"))
    epochs, train_epoch = [], UnitFit.train_epoch

    def interrupted_once(self, model, optimiser, data, epoch):
        epochs.append(epoch)
        if epochs == [0, 1]:
            raise KeyboardInterrupt
        return train_epoch(self, model, optimiser, data, epoch)

    monkeypatch.setattr(UnitFit, "train_epoch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        make(fit_of(out))
    make(resumed := fit_of(out))
    assert epochs == [0, 1, 1]
    assert_identical(resumed.weights(), whole.weights())


def test_the_record_has_the_fits_cosine_and_time_and_warns_of_a_poor_one(out, monkeypatch):
    monkeypatch.setattr("gcdbench.components.ffn.fitting._LEAST_COSINE", 1.0)
    (record,) = gcdbench.run(tiny_config(**FITTED), out).records
    expected = F.cosine_similarity(features(out, **FITTED), features(out)).mean()
    assert record.diagnostics["fit_cosine"] == pytest.approx(expected.item(), abs=1e-3)
    assert "Raise ffn.fit.steps" in record.warnings["poor-fit"]
    assert record.timings["fit"] > 0


def test_one_block_trains_no_primitives_and_says_so_on_the_row(out):
    outcome = gcdbench.run(tiny_config(ffn="consensus", grid={"backbone.trained_blocks": [1, 2]}), out)
    one, two = outcome.records
    assert "Use two blocks" in one.warnings["no-primitives"]
    assert ("mask_peak" in one.diagnostics, "mask_peak" in two.diagnostics) == (False, True)
    assert sorted("no-primitives" in str(each) for each in outcome.leaderboard["warnings"]) == [False, True]


@pytest.mark.slow
@needs_shared_data
def test_no_default_collapses_on_few_birds_in_large_batches_where_slices_at_a_higher_rate_do(out):
    too_fast = {"name": "consensus", "init": "slice", "unit_lr_scale": "ffn", "gate_lr_scale": "ffn"}
    config = {
        "dataset": {"name": "cub", "root": str(SHARED_DATA / "cub50"), "max_classes": 10, "known_classes": 5},
        "backbone": {"name": "dinov2-vits14", "image_size": 56, "trained_blocks": 2},
        "method": "simgcd",
        "ffn": {"primitives": {"epochs": 2}},
        "training": {"epochs": 2, "batch_size": 64, "views": 2, "precision": "float32"},
        "grid": [
            {"ffn.name": VARIANTS[1:]},
            {"ffn.name": ["consensus"], "ffn.init": ["slice"]},
            {"ffn": [too_fast]},
        ],
    }
    *defaults, sliced, collapsed = gcdbench.run(config, out).records
    assert [record.spec["ffn"]["name"] for record in defaults] == VARIANTS[1:]
    assert "collapsed" in collapsed.warnings
    assert not any("collapsed" in record.warnings for record in defaults)
    # Eight steps are too few for slices to fill every cluster, but at the blocks' rate their accuracy holds.
    for record in (*defaults, sliced):
        assert record.scores.all > collapsed.scores.all + 10

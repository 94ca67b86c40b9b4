"""What holds for every method, and the published recipes."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gcdbench
from gcdbench import RunSpec
from gcdbench.components import wide_head
from gcdbench.core import registry
from gcdbench.core.settings import flatten
from gcdbench.engine.stage import unwatched
from support import METHODS, assert_identical, scramble, stored, tiny_config, tiny_trainer, weights_of

BENCHMARKS = ["cub", "cars", "aircraft", "herbarium19", "cifar10", "cifar100", "imagenet100"]
SIMGCD_TERMS = {"nce", "distillation", "entropy", "supcon", "classification"}
HYPCD_TERMS = {"nce_angle", "supcon_angle", "nce_distance", "supcon_distance"}
SELEX_TERMS = {"unsupervised", "supcon", "supcon_level_0", "supcon_level_1", "supcon_level_2"}
TERMS = {
    "gcd": {"nce", "supcon"},
    "simgcd": SIMGCD_TERMS,
    "legogcd": SIMGCD_TERMS | {"dual_view", "local_entropy"},
    "sptnet": SIMGCD_TERMS,
    "selex": SELEX_TERMS,
    "cms": {"mean_shift", "supcon"},
    "hyp-gcd": HYPCD_TERMS,
    "hyp-simgcd": HYPCD_TERMS | {"distillation", "entropy", "classification"},
    "hyp-selex": {f"{term}_{geometry}" for term in SELEX_TERMS for geometry in ("euclidean", "hyperbolic")},
    "debgcd": SIMGCD_TERMS
    | {f"detector_{term}" for term in ("labelled", "entropy", "consistency")}
    | {"debiased_labelled", "debiased_unlabelled"},
    "protogcd": SIMGCD_TERMS | {"separation"},
}
# So small a model is seldom as confident as the recipe asks, and a parent can saturate its projector.
FOR_A_TINY_MODEL = {
    "legogcd": {"method__confidence_threshold": 0.15},
    "debgcd": {"method__confidence_threshold": 0.15},
    "hyp-selex": {"method__distance_weight": 0.5},  # At 1, the Euclidean terms are off in the last epoch.
    "sptnet": {"method__parent__training__lr": 1e-9},
}


@pytest.mark.parametrize("ffn", registry.names("ffn"))
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_every_method_trains_with_every_ffn_and_reaches_each_term(name, ffn, out):
    trainer = tiny_trainer(
        out,
        method=name,
        ffn=ffn,
        training__weight_decay=0.0,
        training__lr=0.01,
        # Units start with a zero output, so at a lower rate their first layer moves by less than a rounding.
        **({} if ffn == "standard" else {"ffn__unit_lr_scale": 10.0}),
        **FOR_A_TINY_MODEL.get(name, {}),
    )
    method = trainer.model.method
    if hasattr(method, "head"):  # At its initial weights, so narrow a head saturates in the first step.
        scramble(method.head)
    before, pulling = weights_of(trainer), set()
    loss = method.loss

    def watched(encoded, batch):
        terms = loss(encoded, batch)
        for term, (weight, value) in terms.items():
            if (
                value.requires_grad
                and torch.autograd.grad(
                    weight * value, encoded.features, retain_graph=True, materialize_grads=True
                )[0].any()
            ):
                pulling.add(term)
        return terms

    method.loss = watched
    history = trainer.train(None, unwatched)
    assert pulling == TERMS[name] - {"separation"}  # That term moves only the prototypes.
    assert trainer.warnings() == {}
    assert all(math.isfinite(entry[term]) for entry in history for term in TERMS[name])
    moved = {key for key, weight in weights_of(trainer).items() if not torch.equal(weight, before[key])}
    assert moved == {key for key in before if key.startswith(("tail.blocks.", "method."))}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", METHODS)
def test_the_same_spec_gives_the_same_weights_twice(name, precision, tmp_path):
    results = []
    for attempt in (1, 2):
        torch.manual_seed(attempt)
        np.random.seed(attempt)
        out = tmp_path / str(attempt)
        (record,) = gcdbench.run(tiny_config(method=name, training__precision=precision), out).records
        results.append(stored(out, record, "weights"))
    assert_identical(*results)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", METHODS)
def test_a_batch_of_one_unlabelled_crop_repeated_gives_finite_losses_and_weights(name, precision, out):
    trainer = tiny_trainer(out, method=name, training__precision=precision)
    trainer.model.method.before_epoch(trainer.epoch(0))
    for batch in itertools.islice(trainer.batches(0), 2):
        first = torch.zeros_like(batch.images)
        inputs = replace(
            batch.inputs, **{key: rows[first] for key, rows in vars(batch.inputs).items() if rows is not None}
        )
        logs = trainer.step(replace(batch, inputs=inputs, images=first, labels=first - 1))
        labelled = [
            value for term, value in logs.items() if term.startswith("supcon") and "level" not in term
        ]
        assert labelled
        assert not any(labelled)
        assert {value.dtype for value in logs.values()} == {torch.float32}
        assert all(value.isfinite().all() for value in [*logs.values(), *weights_of(trainer).values()])


@pytest.mark.parametrize("count", ["given", 4, 12, "estimate"])
@pytest.mark.parametrize("name", [*METHODS, "frozen"])
@pytest.mark.slow
def test_a_handful_of_duplicates_with_lone_and_unlabelled_known_classes_gives_finite_scores(name, count, out):
    # Three distinct centre crops for up to twelve clusters, and three labels for four known classes.
    pictures = np.random.default_rng(0).integers(256, size=(3, 8, 24, 3), dtype=np.uint8)[np.arange(12) % 3]
    pictures[:, 0, 0, 0] = np.arange(12)  # Identical files in different classes would be refused.
    np.savez("few.npz", images=pictures, labels=[0, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 5])
    changes = {"dataset": "table", "dataset__root": "few.npz", "dataset__known_classes": 4}
    outcome = gcdbench.run(tiny_config(method=name, num_classes=count, **changes), out)
    assert not outcome.failures
    assert 0 < outcome.records[0].scores.all <= 100


@pytest.mark.parametrize(
    ("changes", "missed"),
    [
        ({"method": "legogcd", "method__confidence_threshold": 1.0}, "the term 'local_entropy'"),
        (
            {"method": "selex", "training__epochs": 1},
            "the term 'supcon_level_1' or the term 'supcon_level_2'",
        ),
    ],
    ids=lambda value: value["method"] if isinstance(value, dict) else "",
)
def test_a_short_run_says_what_it_never_reached(changes, missed, out):
    outcome = gcdbench.run(tiny_config(**changes), out)
    assert outcome.records[0].warnings["unreached"].startswith(f"Training never reached {missed}.")
    assert "unreached" in outcome.leaderboard["warnings"][0]


def test_a_short_run_names_the_optimiser_that_never_stepped(out):
    outcome = gcdbench.run(tiny_config(method="sptnet", training__epochs=1, training__batch_size=80), out)
    assert (
        outcome.records[0].warnings["idle-optimiser"].startswith("The optimiser 'prompt' never took a step")
    )
    assert "idle-optimiser" in outcome.leaderboard["warnings"][0]


@pytest.mark.parametrize("name", METHODS)
def test_the_sampler_draws_the_published_share_of_labelled_images(name, out):
    trainer = tiny_trainer(out, method=name, training__views="live")
    trainer.feed.read = lambda picks, when: [None] * len(picks)
    labels = torch.cat([batch.labels for epoch in range(200) for batch in trainer.batches(epoch)])
    assert (labels >= 0).float().mean() == pytest.approx(
        80 / (80 + 60) if name.endswith("selex") else 0.5, abs=0.015
    )


@pytest.mark.parametrize(("rows", "width"), [(2, 300), (2, 8), (40, 8)])
def test_the_wide_heads_dot_products_equal_those_of_z_in_value_and_gradient(rows, width, monkeypatch):
    monkeypatch.setattr(wide_head, "_ROWS_AT_ONCE", 7)
    assert wide_head._gram_is_cheaper(rows, width) == (width == 8)
    head, features = (
        scramble(wide_head.WideHead(5, 6, width, 50)).double(),
        torch.randn(rows, 5, dtype=torch.float64),
    )
    z = F.normalize(F.normalize(head.projector(features)) @ F.normalize(head.directions.weight).T)
    plain = torch.stack([z[:, :length] @ z[:, :length].T for length in (50, 25, 12, 1, 1)])
    fast, pull = torch.stack(head.dot_products(features, [25, 12, 1, 1])), torch.randn_like(plain)
    torch.testing.assert_close((fast, head(features)), (plain, z))
    torch.testing.assert_close(
        *(torch.autograd.grad(each, head.parameters(), pull) for each in (fast, plain))
    )


def test_under_bf16_the_gram_matrix_adds_little_to_the_rounding_of_the_projections():
    head, features, pull = wide_head.WideHead(32, 64, 64, 8192), torch.randn(16, 32), torch.randn(2, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        fast, projections = torch.stack(head.dot_products(features, [512])), head.projector(features)
    z = F.normalize(head.directions(projections))
    plain = torch.stack([z[:, :length] @ z[:, :length].T for length in (8192, 512)])
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=0)
    ours, expected = (torch.autograd.grad(each, head.directions.weight, pull)[0] for each in (fast, plain))
    assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("views", [3, "live"])
def test_the_bank_of_cms_is_two_fresh_views_of_every_image_fixed_for_the_epoch(views, out):
    trainer = tiny_trainer(out, method="cms", training__views=views, augmentation__crop_fraction=0.3)
    method, drawn, read = trainer.model.method, [], trainer.feed.read
    trainer.feed.read = lambda *arguments: drawn.extend(read(*arguments)) or drawn
    method.before_epoch(trainer.epoch(0))
    bank = method.bank.clone()
    chunks = [method.head(trainer.model.encode(inputs).features).chunk(2) for inputs in drawn]
    torch.testing.assert_close(bank, torch.cat([chunk[view] for view in (0, 1) for chunk in chunks]))
    assert (bank.shape, bank.requires_grad) == ((160, 64), False)
    assert (bank[:80] != bank[80:]).any(dim=1).float().mean() > 0.95

    trainer.feed.read = read
    method.before_epoch(trainer.epoch(1))
    later = method.bank.clone()
    assert not torch.equal(later, bank)
    for batch in trainer.batches(1):
        trainer.step(batch)
    assert torch.equal(method.bank, later)


def test_cms_is_clustered_on_its_heads_output_unless_told_otherwise(out):
    grid = [{}, {"evaluator.embedding": "features"}]
    own, other = gcdbench.run(tiny_config(method="cms", grid=grid), out).records
    assert (own.spec["evaluator"]["embedding"], own.training) == ("projections", other.training)
    assert own.metrics["nmi"] != other.metrics["nmi"]


def test_the_prior_of_legogcd_persists_across_epochs_and_is_stored(out):
    config = tiny_config(method="legogcd", grid={"training.epochs": [1, 8]}, training__lr=1e-6)
    short, long = (
        (stored(out, each, "weights")["method.prior"] - 0.1).norm().item()
        for each in gcdbench.run(config, out).records
    )
    assert long == pytest.approx(8 * short, rel=0.15)
    assert short > 0


# One value for all seven benchmarks, or one for each.
PUBLISHED = {
    "gcd": {
        "training.epochs": 200,
        "training.lr": 0.1,
        "training.decay_biases_and_norms": True,
        "method.output_width": 65536,
        "method.nce_temperature": 1,
        "evaluator.name": "ss-kmeans",
        "evaluator.restarts": 100,
        "evaluator.iterations": 200,
    },
    "simgcd": {"training.epochs": 200, "training.lr": 0.1, "method.entropy_weight": [2, 1, 1, 1, 1, 4, 1]},
    "legogcd": {
        "training.epochs": 200,
        "training.lr": 0.1,
        "method.entropy_weight": [2, 1, 1, 1, 1, 2, 1],
        "method.confidence_threshold": [0.7, 0.85, 0.9, 0.7, 0.95, 0.85, 0.8],
    },
    "sptnet": {
        "training.epochs": 1000,
        "training.lr": [0.05, 0.05, 0.05, 0.01, 0.003, 0.003, 0.003],
        "training.final_lr_fraction": 0.1,
        "training.weight_decay": 5e-4,
        "method.entropy_weight": [2, 1, 1, 1, 1, 1, 1],
        "method.prompt_lr": [25, 10, 1, 0.5, 1, 5, 5],
        "method.frame": [30 / 224] * 4 + [0, 0, 30 / 224],
        "method.parent.training.epochs": 200,
        "method.parent.training.lr": 0.1,
        "method.parent.method.entropy_weight": [2, 1, 1, 1, 1, 4, 1],
    },
    "selex": {
        "training.epochs": [50] * 4 + [20] * 3,
        "training.lr": 0.1,
        "training.weight_decay": 1e-4,
        "training.decay_biases_and_norms": True,
        "backbone.trained_blocks": [2, 3, 3, 3, 2, 2, 2],
        "method.output_width": 65536,
        "method.smoothing": [0.75] * 4 + [0.5] * 3,
        "method.temperature": [0.25, 0.5, 0.5, 0.5, 0.15, 0.15, 0.15],
        "method.level_interval": [10 / 50] * 4 + [10 / 20] * 3,
        "method.balance": [name != "herbarium19" for name in BENCHMARKS],
        "evaluator.name": "balanced-ss-kmeans",
        "evaluator.balance": [name != "herbarium19" for name in BENCHMARKS],
        "evaluator.restarts": 10,
        "evaluator.iterations": 10,
    },
    "cms": {
        "training.epochs": 200,
        "training.lr": [0.05] * 4 + [0.01] * 3,
        "training.final_lr_fraction": [5e-3] * 4 + [1e-3] * 3,
        "training.decay_biases_and_norms": True,
        "method.output_width": 768,
        "method.temperature": [0.25] * 4 + [0.3] * 3,
        "evaluator.name": "mean-shift-ward",
    },
}
COMMON = {
    "training.batch_size": 128,
    "training.momentum": 0.9,
    "training.final_lr_fraction": 1e-3,
    "training.weight_decay": 5e-5,
    "training.decay_biases_and_norms": False,
    "backbone.trained_blocks": 1,
    "method.supervised_weight": 0.35,
    "method.supcon_temperature": 0.07,
    "evaluator.name": "classifier",
}


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
@pytest.mark.parametrize("name", PUBLISHED)  # test_newer_methods.py has the others
def test_the_recipe_is_the_published_one(name, benchmark_name):
    dataset = {"name": "table", "root": "any.npz", "recipe": benchmark_name}
    resolved = flatten(
        RunSpec.parse({"dataset": dataset, "backbone": "dinov2-vitb14", "method": name}).model_dump()
    )
    expected = {
        key: value[BENCHMARKS.index(benchmark_name)] if isinstance(value, list) else value
        for key, value in (COMMON | PUBLISHED[name]).items()
    }
    assert {key: resolved[key] for key in expected} == expected

"""The loop, on a tiny model."""

import itertools
import math
import re

import pytest
import torch

import gcdbench
from gcdbench.components import losses
from gcdbench.config.spec import TrainingSpec
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.optimisers import learning_rate
from gcdbench.methods.base import Method, Term
from gcdbench.methods.simgcd import SimGCD
from support import VARIANTS, assert_identical, scramble, stored, tiny_config, tiny_trainer, weights_of


@pytest.mark.parametrize(
    "changes",
    [{"ffn": "standard"}, {"ffn": "moe", "ffn__top_k": 1}]
    # The last block's W_ASR learns from class tokens ranked within the window, and here each has one rank.
    + [{"ffn": "consensus", "ffn__rank": "token", "ffn__gradient_window": 1.0}]
    + [{"ffn": "consensus", "ffn__rank": rank, "ffn__init": "fitted"} for rank in ("channel", "within-token")]
    + [{"ffn": name, "ffn__init": init} for name in VARIANTS[1:] for init in ("slice", "copy", "beside")],
    ids=str,
)
def test_every_trained_parameter_moves_within_three_steps_and_no_other(changes, out):
    trainer = tiny_trainer(out, training__weight_decay=0.0, **changes)  # decay would move anything
    before = weights_of(trainer)
    for batch in itertools.islice(trainer.batches(0), 3):
        trainer.step(batch)
    moved = {name for name, weight in weights_of(trainer).items() if not torch.equal(weight, before[name])}

    assert moved == {name for name in before if name.startswith(("tail.blocks.", "method."))}
    scheduled = changes["ffn"] in ("consensus", "consensus-no-dominant", "consensus-no-contextual")
    assert sum(name.endswith("separation.weight") for name in moved) == (2 if scheduled else 0)


@pytest.mark.parametrize("name", ["moe", "consensus", "consensus-no-dominant", "consensus-no-contextual"])
def test_copied_units_grow_apart(name, out):
    trainer = tiny_trainer(out, ffn=name, ffn__init="copy")
    trainer.train(None, unwatched)
    for block in trainer.model.encoder.tail.blocks:
        *_, first, second = block.ffn.units.first_layers()
        assert (first - second).abs().max() > 1e-5


@pytest.mark.parametrize("views", [3, "live"])
def test_all_variants_see_the_same_batches_and_initial_heads(views, out):
    def start(name, seed=0):
        # `beside` draws random weights, which must not shift any other draw.
        init = {} if name == "standard" else {"ffn__init": "beside"}
        trainer = tiny_trainer(out, ffn=name, seed=seed, training__views=views, **init)
        batches = [batch for epoch in (0, 1) for batch in trainer.batches(epoch)]
        seen = [batch.inputs.tokens for batch in batches]
        return (
            trainer.model.method.state_dict(),
            torch.stack([batch.images for batch in batches]),
            torch.stack(seen),
        )

    heads, images, seen = start("standard")
    for name in VARIANTS[1:]:
        assert_identical(start(name), (heads, images, seen))
    other_heads, other_images, _ = start("standard", seed=1)
    assert not torch.equal(heads["prototypes.weight"], other_heads["prototypes.weight"])
    assert not torch.equal(images, other_images)
    assert not torch.equal(images[:3], images[3:])


@pytest.mark.parametrize(
    "changes",
    [
        {"ffn": "consensus"},
        {"ffn": "consensus", "training__views": "live", "evaluator": "ss-kmeans"},
        {"ffn": "consensus", "training__precision": "bf16", "evaluator": "kmeans"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_same_spec_gives_the_same_scores_twice(changes, tmp_path, monkeypatch):
    results = []
    for attempt in (1, 2):
        torch.manual_seed(attempt)
        monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / f"cache{attempt}"))
        out = tmp_path / f"out{attempt}"
        (record,) = gcdbench.run(tiny_config(**changes), out).records
        results.append(((record.hash, record.scores, record.history), stored(out, record, "weights")))
    assert results[0][0] == results[1][0]
    assert_identical(results[0][1], results[1][1])


@pytest.mark.parametrize("name", VARIANTS)
def test_bf16_stays_close_to_float32_with_losses_in_float32(name, out):
    logs = {}
    for precision in ("float32", "bf16"):
        trainer = tiny_trainer(out, ffn=name, training__precision=precision)
        logs[precision] = trainer.step(next(trainer.batches(0)))
    assert {value.dtype for value in logs["bf16"].values()} == {torch.float32}
    assert logs["bf16"]["loss"] != logs["float32"]["loss"]
    assert logs["bf16"]["loss"].item() == pytest.approx(logs["float32"]["loss"].item(), rel=0.03)


@pytest.mark.slow
def test_training_learns_the_known_classes(out):
    config = tiny_config(
        dataset__images_per_class=30, training__epochs=40, training__lr=0.02, training__eval_every=20
    )
    (record,) = gcdbench.run(config, out).records
    first, last = record.history[0], record.history[-1]
    assert last["classification"] < first["classification"] / 2
    assert record.scores.known > 40
    assert [entry["epoch"] for entry in record.history if "all" in entry] == [19, 39]
    assert last["all"] == record.scores.all


def test_logging_accuracy_along_the_way_changes_nothing(tmp_path):
    weights = []
    for every in (0, 1):
        (record,) = gcdbench.run(tiny_config(training__eval_every=every), tmp_path / str(every)).records
        weights.append(stored(tmp_path / str(every), record, "weights"))
    assert_identical(*weights)


def test_a_batch_is_half_labelled_and_view_major(out):
    trainer = tiny_trainer(out)
    batches = [batch for epoch in range(30) for batch in trainer.batches(epoch)]
    assert len(batches) == 30 * (80 // 24)
    assert (trainer.labels >= 0).float().mean() == 0.25
    assert (torch.cat([batch.labels for batch in batches]) >= 0).float().mean() == pytest.approx(
        0.5, abs=0.04
    )
    for batch in batches:
        assert torch.equal(*batch.images.chunk(2))
        assert torch.equal(batch.labels, trainer.labels[batch.images])


def test_the_rate_follows_the_papers_cosine():
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 0.1), 200, 1e-4)
    for epoch in range(200):
        assert learning_rate(TrainingSpec(), epoch) == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("setting", "its_weights"),
    [
        ("training__backbone_lr_scale", r"tail\.blocks\.\d\.(?!ffn)|.*\.(kept\.|b2)"),
        ("training__ffn_lr_scale", r".*\.separation\."),
        ("training__head_lr_scale", r"method\."),
        ("ffn__unit_lr_scale", r".*\.units\.(w|b1)"),
        ("ffn__gate_lr_scale", r".*\.gate\."),
    ],
)
def test_each_part_has_its_own_learning_rate(setting, its_weights, out):
    changes = {"ffn__init": "beside", "ffn__unit_lr_scale": 1.0, "ffn__gate_lr_scale": 1.0, setting: 0.0}
    trainer = tiny_trainer(out, ffn="consensus", **changes)
    scramble(trainer.model.encoder.tail, 0.05)  # units with an output of zero give the gates no gradient
    before = weights_of(trainer)
    trainer.train(None, unwatched)
    for name, weight in weights_of(trainer).items():
        if name.startswith(("tail.blocks.", "method.")):
            assert torch.equal(weight, before[name]) == bool(re.match(its_weights, name)), name


@pytest.mark.parametrize(
    "changes",
    [{"ffn": name} for name in VARIANTS]
    + [{"ffn": "consensus", "ffn__init": "slice"}, {"ffn": "consensus", "ffn__rank": "within-token"}],
    ids=str,
)
def test_every_trained_weight_gets_a_gradient_in_bf16(changes, out):
    trainer = tiny_trainer(out, training__precision="bf16", **changes)
    scramble(trainer.model.encoder.tail, 0.05)
    trainer.step(next(trainer.batches(0)))
    weights = trainer.model.trained_weights().items()
    assert [name for name, weight in weights if weight.grad is None or not weight.grad.any()] == []


def test_biases_and_norms_are_not_decayed(out):
    groups = tiny_trainer(out).optimisers.model.param_groups
    decays = {(weight.ndim, group["weight_decay"]) for group in groups for weight in group["params"]}
    assert decays == {(1, 0.0), (2, 5e-5)}


def test_a_batch_with_no_labelled_image_has_zero_supervised_loss_and_finite_gradients():
    rows, labels = torch.randn(8, 5, requires_grad=True), torch.full((8,), -1)
    loss = losses.supcon(rows, labels, 0.07) + losses.labelled_cross_entropy(rows, labels, 0.1)
    assert loss == 0
    assert torch.equal(torch.autograd.grad(loss, rows)[0], torch.zeros(8, 5))


def test_an_ffns_own_loss_and_logs_reach_the_history(out):
    (record,) = gcdbench.run(tiny_config(ffn="moe", ffn__top_k=2, ffn__balance_weight=1.0), out).records
    entry = record.history[0]
    method_loss = 0.65 * (entry["nce"] + entry["distillation"] + entry["entropy"])
    method_loss += 0.35 * (entry["supcon"] + entry["classification"])
    assert entry["ffn_loss"] > 1
    assert entry["loss"] == pytest.approx(method_loss + entry["ffn_loss"])
    assert sum(entry["gate[-1]"]) == pytest.approx(1)


def test_a_method_can_have_hooks_its_own_views_and_a_teacher(register, out):
    calls = []

    @register("method", "mean-teacher")
    class MeanTeacher(Method):
        views = {"weak": {"name": "crop", "crop_fraction": 1.0, "flip": False}, "strong": None}  # noqa: RUF012

        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.teacher = setup.encoder.gradient_free_copy()

        def before_epoch(self, epoch):
            calls.append((epoch.index, tuple(epoch.embed_centre_crops()["features"].shape)))

        def loss(self, encoded, batch):
            weak, strong = batch.inputs.tokens.chunk(2)
            for image in batch.images.unique():
                same = weak[batch.images.chunk(2)[0] == image]
                assert torch.equal(same, same[:1].expand_as(same))
            assert not torch.equal(weak, strong)
            target = losses.other_view(self.teacher(batch.inputs).features)
            return {"agreement": Term(1.0, (encoded.features - target).square().mean())}

        def after_step(self, encoder):
            calls.append("step")
            for own, students in zip(self.teacher.tail.parameters(), encoder.tail.parameters(), strict=True):
                own.lerp_(students.detach(), 0.5)

    outcome = gcdbench.run(tiny_config(method="mean-teacher"), out)
    assert not outcome.failures
    assert calls == [(0, (80, 16)), *["step"] * 3, (1, (80, 16)), *["step"] * 3]
    weights = stored(out, outcome.records[0], "weights")
    name = "tail.blocks.0.attn.qkv.weight"
    assert not torch.equal(weights[f"method.teacher.{name}"], weights[name])
    assert not any("prefix" in name for name in weights)


def test_a_loss_that_is_not_finite_fails_its_run_alone(register, out):
    @register("method", "diverges")
    class Diverges(SimGCD):
        def loss(self, encoded, batch):
            return {"nan": Term(1.0, encoded.features.sum() * math.nan)}

    outcome = gcdbench.run(tiny_config(grid={"method": ["diverges", "simgcd"]}), out)
    assert "not finite in epoch 0" in outcome.failures["diverges standard"]
    assert outcome.leaderboard.set_index("method")["seeds"].to_dict() == {"simgcd": 1, "diverges": 0}


def test_predictions_in_a_few_clusters_are_flagged(register, out):
    @register("method", "collapses")
    class Collapses(SimGCD):
        def predict(self, encoded, inputs):
            return {"features": encoded.features, "logits": encoded.features[:, :2]}

    config = tiny_config(method="collapses", training__lr=1e-4, grid={"evaluator": ["classifier", "kmeans"]})
    collapsed, spread = gcdbench.run(config, out).records
    assert (set(collapsed.warnings), set(spread.warnings)) == ({"collapsed"}, set())
    (adapted,) = gcdbench.run(tiny_config(method="collapses", addons=["lora"]), out).records
    advised = ["adapter_lr_scale" in each.warnings["collapsed"] for each in (collapsed, adapted)]
    assert advised == [False, True]

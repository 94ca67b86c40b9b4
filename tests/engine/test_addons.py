"""Add-ons in the training loop, on a tiny model."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import gcdbench
from gcdbench.core.files import cache_folder
from gcdbench.engine.stage import unwatched
from gcdbench.extend import Addon, ComponentSpec, Term, Upstream
from support import (
    METHODS,
    VARIANTS,
    WIDTH,
    assert_identical,
    stored,
    tiny_config,
    tiny_run,
    tiny_trainer,
    weights_of,
)


@pytest.fixture(autouse=True)
def noisy(register):
    @register("addon", "noisy")
    class Noisy(Addon):
        """Owns weights, and draws random numbers in every hook."""

        class Params(ComponentSpec):
            weight: float = 1.0

        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.head = nn.Linear(setup.width, 3)

        def before_epoch(self, epoch):
            epoch.random.random()
            torch.rand(1)
            if epoch.index:
                epoch.embed_views(1)

        def loss(self, encoded, outputs, batch):
            value = F.dropout(self.head(outputs["features"] + encoded.features), 0.5).square().mean()
            return {"size": Term(self.params.weight, value)}

        def after_step(self, encoder):
            torch.rand(1)


def trained(out, **changes):
    trainer = tiny_trainer(out, **changes)
    trainer.train(None, unwatched)
    return trainer


def without_addons(weights):
    return {name: weight for name, weight in weights.items() if not name.startswith("addons.")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [pytest.param({"method": name}, marks=[pytest.mark.slow] * (name == "sptnet")) for name in METHODS]
    + [{"ffn": name} for name in VARIANTS[1:3]]
    + [{"training__views": "live"}],
    ids=str,
)
def test_weight_zero_gives_the_plain_methods_weights_bit_for_bit_and_weight_one_does_not(changes, out):
    plain, zero, one = (
        without_addons(weights_of(trained(out, addons=addons, **changes)))
        for addons in ([], [{"name": "noisy", "weight": 0.0}], ["noisy"])
    )
    assert_identical(zero, plain)
    assert any(not torch.equal(one[name], plain[name]) for name in plain)


def test_its_terms_enter_the_loss_and_the_history_and_its_weights_are_stored(out):
    plain, added = (tiny_trainer(out, addons=each) for each in ([], [{"name": "noisy", "weight": 3.0}]))
    before, after = (trainer.step(next(trainer.batches(0))) for trainer in (plain, added))
    torch.testing.assert_close(after["loss"], before["loss"] + 3 * after["noisy/size"])

    (record,) = gcdbench.run(tiny_config(addons=["noisy"]), out).records
    assert record.history[0]["noisy/size"] > 0
    assert "addons.noisy.head.weight" in stored(out, record, "weights")


def test_add_ons_compose_with_each_other_and_with_an_ffn_variant(out):
    trainer = tiny_trainer(out, addons=["noisy", "lora"], ffn="consensus", ffn__init="beside")
    before = weights_of(trainer)
    trainer.train(None, unwatched)
    moved = {name for name, weight in weights_of(trainer).items() if not torch.equal(weight, before[name])}
    assert {"addons.noisy.head.weight", "tail.blocks.1.attn.qkv.B", "tail.blocks.1.ffn.units.w2"} <= moved
    assert trainer.warnings() == {}


def test_a_changed_gradient_reaches_the_network_and_leaves_the_heads_alone(register, out):
    @register("addon", "doubles")
    class Doubles(Addon):
        def change_gradient(self, gradient, features, batch):
            assert (gradient.shape, features.requires_grad) == ((len(batch.labels), WIDTH), False)
            return 2 * gradient

    gradients = []
    for addons in ([], ["doubles"]):
        trainer = tiny_trainer(out, addons=addons)
        trainer.step(next(trainer.batches(0)))
        gradients.append({name: weight.grad for name, weight in trainer.model.trained_weights().items()})
    expected = {name: each * (1 if name.startswith("method.") else 2) for name, each in gradients[0].items()}
    torch.testing.assert_close(gradients[1], expected)


def test_a_neck_changes_the_features_in_training_and_in_prediction(register, out):
    @register("addon", "neck")
    class Neck(Addon):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.layer = nn.Linear(setup.width, setup.width)

        def change_features(self, features):
            return self.layer(features).relu()

    (record,) = gcdbench.run(tiny_config(addons=["neck"]), out).records
    assert stored(out, record, "outputs")["features"].min() == 0
    assert "no-gradient" not in record.warnings


def test_an_add_ons_own_optimiser_steps_with_the_models(register, out):
    @register("addon", "own")
    class Own(Addon):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.value = nn.Parameter(torch.zeros(()))

        def own_optimisers(self):
            return {"descent": torch.optim.SGD([self.value], lr=1.0)}

        def loss(self, encoded, outputs, batch):
            return {"slope": Term(1.0, self.value + 0.5)}

    assert trained(out, addons=["own"]).model.addons["own"].value == -6


def test_known_class_names_are_given_on_request_and_then_enter_the_hash(register, out, fake_cub):
    seen = []

    @register("addon", "names")
    class Names(Addon):
        uses_class_names = True

        def __init__(self, params, setup):
            super().__init__(params, setup)
            seen.append(setup.known_names)

    def keys():
        dataset = {
            "dataset": "folder",
            "dataset__root": str(fake_cub / "images"),
            "dataset__known_classes": 2,
        }
        tiny_trainer(out, addons=["names"], **dataset)
        return [tiny_run(out, addons=addons, **dataset).training.key for addons in ([], ["names"])]

    before = keys()
    (fake_cub / "images" / "001.Bird").rename(fake_cub / "images" / "001.Wren")
    after = keys()
    assert (seen[0], seen[-1]) == (("001.Bird", "002.Bird"), ("001.Wren", "002.Bird"))
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


class ClassMeans(Upstream):
    """Learns the mean class token of each known class."""

    kind, uses_labels, epochs, views = "means", True, 3, 2

    def __init__(self, log):
        self.log = log

    def identity(self):
        return {}

    def build(self, backbone):
        return nn.Embedding(5, backbone.architecture.width)

    def optimiser(self, model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    def train_epoch(self, model, optimiser, data, epoch):
        self.log.append(data.labels)
        rows = (data.labels >= 0).nonzero()[:, 0]
        tokens = data.augmented_views(rows.numpy(), np.random.default_rng(epoch), 2).tokens[:, 0]
        loss = F.mse_loss(model(data.labels[rows].repeat(2).to(tokens.device)), tokens)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()


def test_an_upstream_stage_is_made_once_sees_visible_labels_only_and_is_stored_with_the_run(register, out):
    log = []

    @register("addon", "anchor")
    class Anchor(Addon):
        class Params(ComponentSpec):
            weight: float = 1.0

        @classmethod
        def upstream(cls, params, reads):
            return [ClassMeans(log)]

        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.means = setup.upstream("means")

        def loss(self, encoded, outputs, batch):
            known = batch.labels >= 0
            value = F.mse_loss(encoded.features[known], self.means(batch.labels[known]))
            return {"distance": Term(self.params.weight, value)}

    grid = {"method": ["simgcd", "gcd"], "addons.anchor.weight": [1.0, 2.0]}
    outcome = gcdbench.run(tiny_config(addons=["anchor"], grid=grid), out)
    assert (len(outcome.records), outcome.failures, len(log)) == (4, {}, 3)
    assert log[0].tolist() == tiny_run(out).training.data.labels.tolist()
    assert (log[0] < 0).float().mean() == 0.75

    (made,) = (cache_folder() / "means").glob("*/weights.safetensors")
    expected = load_file(made)["weight"]
    shutil.rmtree(cache_folder())
    assert_identical(
        tiny_run(out, addons=["anchor"]).training.trained_model().addons["anchor"].means.weight, expected
    )


def test_a_run_with_add_ons_resumes_exactly(out):
    whole = trained(out, addons=["noisy", "lora"])
    first, second = (tiny_trainer(out, addons=["noisy", "lora"]) for _ in range(2))
    first.train(
        None, unwatched, after_epoch=lambda: second.history or second.restore(deepcopy(first.state()))
    )
    assert len(second.history) == 1
    second.train(None, unwatched)
    assert_identical(weights_of(second), weights_of(whole))

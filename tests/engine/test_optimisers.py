"""The optimisers, their schedule, and the warnings about parts that never train."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

import gcdbench
from gcdbench import InputError, losses
from gcdbench.config.spec import TrainingSpec
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.optimisers import learning_rate
from gcdbench.extend import Inputs, SimGCD, Turn
from support import Tiny, assert_identical, code_blocks, tiny_config, tiny_spec, tiny_trainer, weights_of


def moved_by_training(trainer):
    before = weights_of(trainer)
    trainer.train(None, unwatched)
    return {name for name, weight in weights_of(trainer).items() if not torch.equal(weight, before[name])}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_steps_equal_those_of_a_plain_torch_loop(optimizer, clip, out):
    settings = {"optimizer": optimizer, "clip_grad_norm": clip, "warmup_epochs": 1, "lr": 0.003}
    settings |= {"weight_decay": 0.1, "decay_biases_and_norms": True}
    ours, twin = (tiny_trainer(out, **{f"training__{k}": v for k, v in settings.items()}) for _ in range(2))
    weights = list(twin.model.trained_weights().values())
    plain = (
        torch.optim.AdamW(weights, weight_decay=0.1)
        if optimizer == "adamw"
        else torch.optim.SGD(weights, momentum=0.9, weight_decay=0.1)
    )
    for trainer in (ours, twin):
        for part in (trainer.model.encoder, trainer.model.method):
            part.double()  # Adam would magnify the rounding of gradients that are nearly zero
    for batch in ours.batches(0):
        batch = replace(batch, inputs=Inputs(tokens=batch.inputs.tokens.double()))
        ours.step(batch)
        plain.zero_grad()
        terms = twin.model.method.loss(twin.model.encoder(batch.inputs), batch)
        sum(term.weight * term.value for term in terms.values()).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(weights, clip) > clip
        plain.param_groups[0]["lr"] = 0.003 * (batch.step + 1) / 3
        plain.step()
    torch.testing.assert_close(weights_of(ours), weights_of(twin))


def test_the_cosine_starts_from_its_peak_after_the_warm_up():
    settings = TrainingSpec(epochs=12, warmup_epochs=2, final_lr_fraction=0.0)
    rates = [learning_rate(settings, *at) for at in [(0, 0.5), (1, 1.0), (2, 0.1), (7, 0.9)]]
    assert rates == pytest.approx([0.025, 0.1, 0.1, 0.05])


@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("linear", 1 / 4), ("sqrt", math.sqrt(1 / 4))])
def test_the_learning_rate_can_follow_the_batch_size(scaling, factor):
    assert learning_rate(TrainingSpec(batch_size=32, lr_scaling=scaling), 0) == pytest.approx(0.1 * factor)


def test_adamw_does_not_inherit_the_learning_rate_of_a_recipe_for_sgd():
    run = {"dataset": "digits", "backbone": "dinov2-vits14", "method": "simgcd"}
    rates = [
        gcdbench.RunSpec.parse(run | {"training": training}).training.lr
        for training in ({}, {"optimizer": "adamw"}, {"optimizer": "adamw", "lr": 0.02})
    ]
    assert rates == [0.1, 0.001, 0.02]


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(InputError, match="warmup_epochs: 3 is more than the 2 epochs"):
        tiny_spec(training__warmup_epochs=3)


@pytest.fixture
def own_adam(register):
    @register("method", "own-adam")
    class OwnAdam(SimGCD):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.held = [*self.prototypes.parameters(), *setup.encoder.tail.blocks[0].norm1.parameters()]

        def own_optimisers(self):
            return {"own": torch.optim.Adam(self.held, lr=1e-2)}

    return OwnAdam


HELD = {"method.prototypes.weight", "tail.blocks.0.norm1.weight", "tail.blocks.0.norm1.bias"}


def test_a_methods_own_optimiser_steps_beside_the_models_and_may_hold_backbone_weights(own_adam, out):
    trainer = tiny_trainer(out, method="own-adam")
    assert moved_by_training(trainer) == set(trainer.model.trained_weights()) > HELD
    assert (trainer.optimisers.has_stepped, trainer.warnings()) == ({"model": True, "own": True}, {})

    alone = tiny_trainer(out, method="own-adam", training__backbone_lr_scale=0, training__head_lr_scale=0)
    assert moved_by_training(alone) == HELD


def test_an_optimiser_that_never_steps_is_named_with_the_cause(own_adam, out):
    own_adam.turn = lambda self, batch: Turn("model")
    trainer = tiny_trainer(out, method="own-adam")
    assert not moved_by_training(trainer) & HELD
    (message,) = trainer.warnings().values()
    assert "'own' never took a step" in message
    assert "turn()" in message
    assert "epochs" not in message


def test_weights_that_a_backbone_or_a_method_froze_stay_frozen(register, out):
    @register("backbone", "partly-frozen")
    class PartlyFrozen(Tiny):
        def load(self):
            model = super().load()
            model.blocks[-1].attn.requires_grad_(False)
            return model

    @register("method", "freezes")
    class Freezes(SimGCD):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            setup.encoder.tail.blocks[0].requires_grad_(False)

    trainer = tiny_trainer(out, backbone="partly-frozen", method="freezes")
    moved = {name for name in moved_by_training(trainer) if name.startswith("tail.")}
    assert {".".join(name.split(".")[2:4]) for name in moved} == {
        f"1.{part}" for part in ("norm1", "ls1", "norm2", "ffn", "ls2")
    }
    assert trainer.warnings() == {}


def test_a_weight_without_gradient_is_named_after_the_first_epoch_and_on_the_row(register, out):
    @register("method", "forgets")
    class Forgets(SimGCD):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.unused = nn.Linear(2, 2, bias=False)

    notes = []
    tiny_trainer(out, method="forgets").train(None, lambda done, note="", **_: notes.append((done, note)))
    ((done, note),) = [each for each in notes if each[1]]
    assert done == 0.5
    assert "method.unused.weight. Probably no loss term uses their module" in note
    (record,) = gcdbench.run(tiny_config(method="forgets"), out).records
    assert record.warnings["no-gradient"] == note


def test_a_method_with_three_views_trains_with_its_parents_losses(register, out):
    @register("method", "three-views")
    class ThreeViews(SimGCD):
        views = dict.fromkeys(["first", "second", "third"])

    trainer = tiny_trainer(out, method="three-views")
    batch = next(trainer.batches(0))
    features = trainer.model.encoder(batch.inputs).features
    method = trainer.model.method
    expected = losses.info_nce(method.projector(features), method.params.nce_temperature, views=3)
    torch.testing.assert_close(trainer.step(batch)["nce"], expected)


def test_adamw_resumes_exactly(out):
    whole, first, second = (tiny_trainer(out, training__optimizer="adamw") for _ in range(3))
    whole.train(None, unwatched)
    first.train(
        None, unwatched, after_epoch=lambda: second.history or second.restore(deepcopy(first.state()))
    )
    assert len(second.history) == 1
    second.train(None, unwatched)
    assert_identical(weights_of(second), weights_of(whole))


def test_the_manuals_example_trains_its_prototypes_with_adam(out):
    (block,) = code_blocks("docs/addons.md", "python")
    exec(block, {"__name__": "example"})
    trainer = tiny_trainer(out, method="adam-prototypes", training__head_lr_scale=0)
    assert {name for name in moved_by_training(trainer) if name.startswith("method.")} == {
        "method.prototypes.weight"
    }

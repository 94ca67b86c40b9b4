import itertools
import math
import shutil

import pytest
import torch

import gcdbench
from gcdbench import InputError
from gcdbench.config.spec import RunSpec
from gcdbench.methods.base import Batch
from support import (
    assert_identical,
    bare_method,
    scramble,
    stored,
    tiny_config,
    tiny_run,
    tiny_trainer,
    weights_of,
)


def turns(method, epoch, steps):
    return [method.turn(Batch(None, None, None, epoch, step)) for step in range(steps)]


def lengths(names):
    return [(name, len(list(run))) for name, run in itertools.groupby(names)]


@pytest.mark.parametrize("epoch", [0, 7])
def test_the_turns_are_the_published_ones_and_restart_every_epoch(epoch):
    names = [turn.optimiser for turn in turns(bare_method("sptnet", steps=62), epoch, 62)]
    assert lengths(names) == [("prompt", 19), ("model", 20), ("prompt", 20), ("model", 3)]


@pytest.mark.parametrize("steps", range(1, 42))
def test_both_turns_come_however_short_the_epoch(steps):
    method = bare_method("sptnet", steps=steps, epochs=2)
    taken = [turn for epoch in range(2) for turn in turns(method, epoch, steps)]
    assert {turn.optimiser for turn in taken} == {"prompt", "model"}
    assert all(turn.lr > 0 for turn in taken if turn.optimiser == "prompt")


@pytest.mark.parametrize(("warmup", "peak"), [(1000, 0.5), (10, 25), (0, 25)])
def test_a_short_run_leaves_the_warm_up_without_making_it_steeper(warmup, peak):
    method = bare_method("sptnet", epochs=4, steps=50, prompt_lr=25.0, prompt_warmup_steps=warmup)
    rates = [method.prompt_rate(step) for step in range(200)]
    assert max(rates) == pytest.approx(peak)
    assert all(rate * warmup <= 25 * (step + 1) + 1e-9 for step, rate in enumerate(rates))
    assert rates[-1] < peak / 1000


def test_the_prompts_rate_and_the_teacher_follow_the_published_schedules():
    method = bare_method("sptnet", epochs=1000, steps=46, prompt_lr=25.0)
    for epoch, step in [(0, 0), (0, 45), (21, 3), (22, 0), (500, 40), (999, 45)]:
        t = 46 * epoch + step
        expected = 25 * (t + 1) / 1000 if t < 1000 else 25 * (1 + math.cos(math.pi * (t - 1000) / 45000)) / 2
        assert turns(method, epoch, 46)[step].lr == pytest.approx(expected)
    assert [method.teacher_temperature(epoch) for epoch in (0, 3, 9, 10)] == pytest.approx(
        [0.07, 0.06, 0.04, 0.04]
    )


@pytest.mark.parametrize(("size", "width"), [(224, 30), (112, 15), (448, 60), (28, 4)])
def test_the_frame_scales_with_the_image_and_starts_as_standard_noise(size, width):
    patch, frame = bare_method("sptnet", image_size=size, patch_size=14).prompt
    assert len(frame.values) == 3 * (size**2 - (size - 2 * width) ** 2)
    assert len(patch.values) == 3 * (14**2 - 12**2) * (size // 14) ** 2
    assert frame.values.std().item() == pytest.approx(1, abs=0.1)


def test_each_turn_sees_its_own_views_and_changes_its_own_weights(out):
    trainer = tiny_trainer(out, method="sptnet", training__batch_size=16, method__parent__training__lr=1e-9)
    method, seen = trainer.model.method, []
    scramble(method.projector)  # so narrow a one starts near 0, where a single step saturates it
    trainer.model.encoder.prefix.register_forward_pre_hook(
        lambda module, arguments: seen.append(arguments[0])
    )
    for batch, turn in zip(trainer.batches(0), ["prompt", "model", "model", "prompt", "prompt"], strict=True):
        before, pixels = weights_of(trainer), batch.inputs.pixels
        prompted = method.prompt(pixels)
        trainer.step(batch)
        moved = {
            name for name, weight in weights_of(trainer).items() if not torch.equal(weight, before[name])
        }
        prompts = {name for name in before if name.startswith("method.prompt.")}
        model = {name for name in before if name.startswith(("tail.blocks.", "method."))} - prompts
        assert moved == (prompts if turn == "prompt" else model)
        assert torch.equal(
            seen[-1], prompted if turn == "prompt" else torch.cat([pixels[:16], prompted[:16]])
        )
        assert seen[-1].requires_grad == (turn == "prompt")

    (group,) = trainer.optimisers.by_name["prompt"].param_groups
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (method.prompt_rate(4), 0.9, 0)
    trainer.embed_centre_crops()
    assert torch.equal(seen[-1], method.prompt(trainer.source.centre_crops(range(64, 80)).pixels))


def test_it_starts_from_the_simgcd_run_of_the_same_config_and_trains_that_once(out):
    changes = {"ffn": "consensus", "training__views": "live", "seed": 3}
    config = tiny_config(ffn="consensus", training__views="live", seeds=3)
    (parent,) = gcdbench.run(config, out).records
    assert [task.label for task in gcdbench.plan(config, out, overrides=["method=sptnet"]).tasks] == [
        "sptnet consensus"
    ]
    start = tiny_trainer(out, method="sptnet", **changes).model.state()
    inherited = {name: weight for name, weight in start.items() if ".prompt." not in name}
    assert_identical(inherited, stored(out, parent, "weights"))


def test_alone_it_trains_its_parent_first(out):
    config = tiny_config(
        method="sptnet", method__parent__training__epochs=3, method__parent__training__views=2
    )
    tasks = [task for task in gcdbench.plan(config, out).tasks if task.kind == "training"]
    assert [task.label for task in tasks] == ["simgcd standard seed=0, as a parent", "sptnet standard"]
    assert tasks[1].stages[tasks[1].key].needs == [tasks[0].key]
    (record,) = gcdbench.run(config, out).records
    assert (len(record.history), record.spec["method"]["parent"]["training"]["epochs"]) == (2, 3)
    assert tasks[0].key == tiny_run(out, training__epochs=3, training__views=2).training.key

    again = out / "runs" / record.hash / "record.json"
    assert [(run.hash, run.done) for run in gcdbench.plan(again, out).runs] == [(record.hash, True)]


@pytest.mark.parametrize(
    ("name", "own", "parents"),
    [("warmup_epochs", 1, 0), ("optimizer", "adamw", "sgd"), ("clip_grad_norm", 1.0, None)],
)
def test_its_spec_keeps_a_parents_setting_that_only_the_child_changes(name, own, parents, out):
    changes = {f"training__{name}": own, f"method__parent__training__{name}": parents}
    training = tiny_run(out, method="sptnet", **changes).training
    assert getattr(training.parent.spec.training, name) == parents
    recorded = RunSpec.parse(training.spec.model_dump(mode="json"))
    assert getattr(recorded.training, name) == own
    assert recorded.parent() == training.parent.spec


@pytest.mark.parametrize(
    "changes",
    [{"dataset__split_seed": 1}, {"ffn": "moe"}, {"seeds": 1}, {"backbone__trained_blocks": 1}],
    ids=str,
)
def test_a_simgcd_run_of_another_kind_in_the_folder_is_not_taken(changes, out):
    gcdbench.run(tiny_config(training__views="live", **changes), out)
    assert len(gcdbench.plan(tiny_config(method="sptnet"), out).tasks) == 2


def named_parent(tmp_path, **changes):
    (record,) = gcdbench.run(tiny_config(**changes), tmp_path / "elsewhere").records
    return tmp_path / "elsewhere" / "runs" / record.hash


def test_a_named_parent_from_another_folder_gives_the_run_that_its_settings_would(out, tmp_path):
    path = named_parent(tmp_path, training__epochs=3)
    config = tiny_config(method="sptnet", method__parent__run=path)
    assert len(gcdbench.plan(config, out).tasks) == 1
    (record,) = gcdbench.run(config, out).records
    same = tiny_run(
        out, method="sptnet", method__parent__training__epochs=3, method__parent__training__views=3
    )
    assert record.hash == same.key

    shutil.rmtree(tmp_path / "elsewhere" / "trainings")
    with pytest.raises(InputError, match=r"the weights of .* are missing"):
        gcdbench.plan(config, tmp_path / "new")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset__split_seed": 1}, "trained on another split"),
        ({"dataset__known_classes": 6}, "trained on another split"),
        ({"dataset__images_per_class": 9}, "trained on another split"),
        ({"ffn": "moe"}, "has another ffn"),
        ({"seeds": 1}, "has another seed"),
        ({"backbone__trained_blocks": 1}, "has another backbone"),
        ({"num_classes": 12}, "has another num_classes"),
        ({"method": "gcd"}, "is a run of 'gcd', not of 'simgcd'"),
        ({"method__hidden_width": 16}, "method.hidden_width: is 32, but the parent's is 16"),
    ],
    ids=str,
)
def test_a_named_parent_that_does_not_fit_is_refused(changes, message, out, tmp_path):
    with pytest.raises(InputError, match=message):
        gcdbench.plan(
            tiny_config(method="sptnet", method__parent__run=named_parent(tmp_path, **changes)), out
        )


def test_a_named_parent_that_does_not_exist_is_refused(out):
    with pytest.raises(InputError, match="is no finished run"):
        gcdbench.plan(tiny_config(method="sptnet", method__parent__run="nowhere"), out)

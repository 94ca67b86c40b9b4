"""Continual runs from end to end: what a stage sees, what it inherits, and what runs share."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import gcdbench
from gcdbench.components.network.prefix import Prefix
from gcdbench.core import registry
from gcdbench.core.code import PackageCode
from gcdbench.data.continual import load_stages
from gcdbench.engine.stages import chain
from gcdbench.engine.stages.training import Training
from gcdbench.extend import Addon, Happy, SimGCD, Term
from support import ROOT, VARIANTS, assert_identical, continual_config, tiny_config, tiny_run
from trees import encoded, noise, write


def records(config, out="out", **options):
    outcome = gcdbench.run(config, out, **options)
    assert not outcome.failures
    return outcome.records


def weights(record, out="out"):
    """The weights at the end of each stage."""
    return [load_file(Path(out, "trainings", each.training, "weights.safetensors")) for each in record.stages]


@pytest.fixture
def trained(monkeypatch):
    """Lists the method and the stage of each training that is made."""
    made, make = [], Training.make

    def noting(self, progress):
        made.append((self.spec.method.name, self.stage.number))
        make(self, progress)

    monkeypatch.setattr(Training, "make", noting)
    return made


def test_the_record_has_every_stage_with_the_means_and_a_model_that_loads():
    (record,) = records(continual_config(training__eval_every=1, training__keep_weights=False))
    first, *later = record.stages
    assert [(each.classes, each.test_images) for each in record.stages] == [(4, 12), (7, 21), (10, 30)]
    assert (first.old, first.new, first.initial) == (None, None, first.all)
    for subset, name in (("all", "all"), ("known", "old"), ("novel", "new")):
        assert getattr(record.scores, subset) == pytest.approx(np.mean([getattr(s, name) for s in later]))
    assert record.metrics["forgetting"] == first.initial - min(each.initial for each in later)
    assert record.metrics["discovery"] == record.scores.novel
    assert [entry["stage"] for entry in record.history] == [0, 0, 1, 1, 2, 2]
    assert [entry["lr"] for entry in record.history[::2]] == pytest.approx([0.05, 0.005, 0.005])

    folder = Path("out", "runs", record.hash)
    classes = pd.read_csv(folder / "stage-1" / "classes.csv")
    assert 100 * classes["correct"].sum() / classes["images"].sum() == pytest.approx(later[0].all)
    assert gcdbench.load_model(folder)(torch.zeros(1, 3, 16, 16))["logits"].shape == (1, 10)


def test_a_method_sees_each_image_of_its_stage_once_an_epoch_and_labels_only_in_stage_0(register):
    seen, calls = Counter(), []

    @register("method", "watches")
    class Watches(SimGCD):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.place = setup.stage, setup.num_earlier, setup.num_classes, setup.num_images

        def start_stage(self, epoch):
            calls.append(("start", *self.place, set(epoch.labels.tolist())))

        def end_stage(self, outputs, labels):
            calls.append(("end", *self.place, set(labels.tolist())))

        def loss(self, encoded, batch):
            assert (batch.labels >= 0).tolist() == [self.place[0] == 0] * len(batch.labels)
            seen.update((self.place[0], batch.epoch, image) for image in batch.images.tolist())
            return super().loss(encoded, batch)

    records(continual_config(method="watches"))
    assert set(seen.values()) == {2}  # in its two views
    assert calls == [
        ("end", 0, 0, 4, 36, {0, 1, 2, 3}),
        ("start", 1, 4, 7, 38, {-1}),
        ("end", 1, 4, 7, 38, {-1}),
        ("start", 2, 7, 10, 44, {-1}),
    ]


@pytest.mark.parametrize("views", [3, "live"])
def test_a_stage_starts_where_the_last_ended_with_grown_heads_and_the_earlier_model(views, register):
    starts = []

    @register("addon", "keeps")
    class Keeps(Addon):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.stage, self.previous = setup.stage, setup.previous
            self.register_buffer("by_class", torch.zeros(2, setup.num_classes))
            self.register_buffer("by_image", torch.zeros(setup.num_images))

        def start_stage(self, epoch):
            starts.append((self.by_class[1].tolist(), self.by_image.sum().item()))

        def end_stage(self, outputs, labels):
            self.by_class += 1
            self.by_image += 1

        def loss(self, encoded, outputs, batch):
            if self.stage:
                before = self.previous(batch.inputs)["logits"]
                is_unchanged = torch.allclose(outputs["logits"][:, : before.shape[1]], before, atol=1e-6)
                assert is_unchanged == (batch.epoch == batch.step == 0)
            return {}

    records(continual_config(addons=["keeps", "lora"], training__views=views, training__lr=0.5))
    assert starts == [([1] * 4 + [0] * 3, 0), ([2] * 4 + [1] * 3 + [0] * 3, 0)]


def test_state_that_the_next_stage_could_not_hold_is_an_error(register):
    @register("method", "appends")
    class Appends(Happy):
        def end_stage(self, outputs, labels):
            self.means = torch.cat([self.means, self.means])

    failures = gcdbench.run(continual_config(method="appends"), "out").failures
    assert "reshaped method.means" in failures["appends standard, stage 1"]


def test_runs_share_stage_0_and_one_token_bank_with_static_runs(trained, fake_cub):
    grid = [
        {"method": ["simgcd", "happy"]},
        {"method.replay_weight": 0},
        {"continual.order_seed": 1},
        {"continual.stages": 1, "continual.epochs": 1},
    ]
    found = records(continual_config(grid=grid))
    assert len({record.stages[0].training for record in found}) == 1
    assert Counter(stage for _, stage in trained) == {0: 1, 1: 5, 2: 4}
    # The centre crops and the views of the training images, and the centre crops of the test images.
    assert len(list(Path("cache", "banks").glob("*/*.npy"))) == 1 + 3 + 1

    birds = {"dataset": "cub", "dataset__root": str(fake_cub), "dataset__known_classes": 2}
    birds["training__batch_size"] = 4
    static, continual = (tiny_run(Path("out"), **birds | own) for own in ({}, {"continual__stages": 1}))
    assert [each.key for each in static.training.needs] == [
        each.key for each in continual.training.source.needs
    ]


@pytest.mark.parametrize(
    "part", ["group_entropy_weight", "kmeans_start", "replay_weight", "feature_distillation_weight"]
)
def test_each_of_the_four_parts_can_be_switched_off(part):
    off = False if part == "kmeans_start" else 0
    whole, without = records(continual_config(continual__stages=1, grid=[{}, {f"method.{part}": off}]))
    assert not torch.equal(*(weights(each)[1]["method.prototypes.weight"] for each in (whole, without)))


@pytest.mark.slow
def test_every_ffn_add_on_and_evaluator_that_can_apply_does():
    primitives = {"ffn.primitives.epochs": 1, "ffn.primitives.decoder_width": 16, "ffn.fit.steps": 2}
    grid = [
        {"ffn": VARIANTS} | primitives,
        {"addons": [[name] for name in registry.names("addon")], "addons.eagc.reference_epochs": 1},
        {"method": ["frozen", "happy"], "evaluator": ["kmeans", "ss-kmeans", "balanced-ss-kmeans"]},
    ]
    found = records(continual_config(continual__epochs=1, training__epochs=1, grid=grid))
    assert len(found) == len(VARIANTS) + len(registry.names("addon")) + 6
    assert [record.warnings for record in found if {"unreached", "no-gradient"} & {*record.warnings}] == []


def test_stages_train_in_groups_that_share_the_frozen_blocks_and_change_no_weight(monkeypatch):
    images, tokens_at = [], Prefix.tokens_at
    monkeypatch.setattr(
        Prefix, "tokens_at", lambda self, x, *a, **k: images.append(len(x)) or tokens_at(self, x, *a, **k)
    )
    config = continual_config(training__views="live", grid={"method": ["simgcd", "happy"]})

    def run(config, out, **options):
        images.clear()
        return [weights(each, out) for each in records(config, out, **options)], sum(images)

    (alone, of_two), (together, of_the_group) = run(config, "alone", together=1), run(config, "together")
    assert_identical(alone, together)
    assert of_the_group < 0.7 * of_two


def scrambled_weights(config, monkeypatch, hidden):
    """Every stage's weights, once with the true classes and once with others. `hidden` gets each split."""
    found = []
    for scramble in (False, True):

        def load(dataset, settings, scramble=scramble):
            split = load_stages(dataset, settings)
            for part in (split, *split.stages[1:], split.held_out) if scramble else ():
                np.random.default_rng(0).shuffle(part.truth)
            hidden[:] = [split]
            return split

        monkeypatch.setattr(chain, "load_stages", load)
        monkeypatch.setenv("GCDBENCH_CACHE", str(Path(f"cache-{scramble}").absolute()))
        (record,) = records(config, f"out-{scramble}")
        found.append((record, weights(record, f"out-{scramble}")))
    (record, first), (other, second) = found
    assert record.scores != other.scores, "the scorer did not see the scrambling"
    return [any(not torch.equal(a[name], b[name]) for name in a) for a, b in zip(first, second, strict=True)]


@pytest.mark.parametrize("changes", [{"ffn": "consensus"}, {"method": "simgcd", "training__views": "live"}])
def test_scrambled_hidden_and_test_labels_change_no_weight_in_any_stage(changes, monkeypatch):
    config = continual_config(training__eval_every=1, **changes)
    assert scrambled_weights(config, monkeypatch, []) == [False, False, False]


@pytest.mark.parametrize("source", ["hidden", "test"])
def test_control_a_method_that_peeks_at_either_is_caught(source, monkeypatch, register):
    hidden = []

    @register("method", "peeks")
    class Peeks(Happy):
        def loss(self, encoded, batch):
            part = hidden[0].stages[1] if source == "hidden" else hidden[0].held_out
            targets = torch.tensor(part.truth)[batch.images % len(part.truth)] % 7
            peek = torch.nn.functional.cross_entropy(self.prototypes(encoded.features), targets)
            return {**super().loss(encoded, batch), "peek": Term(1.0, peek)}

    assert scrambled_weights(continual_config(method="peeks"), monkeypatch, hidden) == [False, True, True]


KILLED = """
import os, signal, gcdbench, support, torch
from gcdbench.engine import checkpoints
from gcdbench.engine.train.loop import Trainer

checkpoints._LEAST_SECONDS_APART = checkpoints._WORK_PER_SAVING = 0
step = Trainer.step

def dying(self, batch):
    if (self.model.stage, batch.epoch, batch.step) == (2, 1, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch)

Trainer.step = dying
gcdbench.run(support.continual_config(), "out", cpus_per_trial=1)
"""


@pytest.mark.slow
def test_a_kill_in_a_later_stage_resumes_to_the_same_weights(trained, monkeypatch):
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    killed = subprocess.run([sys.executable, write("killed.py", KILLED)], env=os.environ | paths, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert [run.detail for run in gcdbench.status("out")] == ["will resume from a checkpoint at stage 2"]
    with monkeypatch.context() as patch:
        patch.setattr(Happy, "start_stage", lambda *_: pytest.fail("the stage started again"))
        (resumed,) = records(continual_config(), cpus_per_trial=1)
    assert trained == [("happy", 2)]
    (whole,) = records(continual_config(), "whole", cpus_per_trial=1)
    assert_identical(weights(resumed), weights(whole, "whole"))
    assert (resumed.stages, resumed.history) == (whole.stages, whole.history)


def test_an_edit_repeats_the_later_stages_alone_and_keep_results_none(trained, monkeypatch):
    records(continual_config())
    copy = Path(shutil.copytree(ROOT / "gcdbench", "copy", ignore=shutil.ignore_patterns("__pycache__")))

    def after_an_edit(file, config, **options):
        write(copy / file, f"{(copy / file).read_text(encoding='utf-8')}\nEDITED = True\n")
        monkeypatch.setattr(registry, "package_code", PackageCode(copy))
        trained.clear()
        records(config, **options)
        return list(trained)

    assert after_an_edit("engine/stages/continual/evaluation.py", continual_config()) == []
    assert after_an_edit("methods/happy.py", continual_config()) == [("happy", 1), ("happy", 2)]
    grid = [{"evaluator": ["classifier", "kmeans"]}, {"method": "simgcd"}]
    made = after_an_edit("engine/train/loop.py", continual_config(grid=grid), keep_results=True)
    assert made == [("simgcd", 1), ("simgcd", 2)]
    longer = continual_config(training__epochs=3)
    assert len(after_an_edit("methods/happy.py", longer, keep_results=True)) == 3


def test_a_stage_that_is_made_again_with_other_weights_outdates_the_later_ones(trained, monkeypatch):
    (before,) = records(continual_config())
    shutil.rmtree(Path("out", "trainings", before.stages[1].training))
    shutil.rmtree(Path("out", "runs", before.hash))
    monkeypatch.setattr(Happy, "start_stage", lambda *_: None)  # as a GPU does not repeat a training exactly
    trained.clear()
    (after,) = records(continual_config())
    assert trained == [("happy", 1), ("happy", 2)]
    assert after.history[-1] != before.history[-1]


def test_renamed_classes_repeat_no_stage_and_reach_every_stages_files(trained):
    for seed in range(40):
        write(f"photos/{'abcd'[seed % 4]}/{seed}.png", encoded(noise(seed)))
    photos = {"dataset": "folder", "dataset__root": "photos", "dataset__known_classes": 2}
    config = tiny_config(**photos, continual__stages=1, continual__epochs=1, training__batch_size=8)
    (before,) = records(config)
    Path("photos/d").rename("photos/e")
    (after,) = records(config)
    assert (len(trained), after.stages) == (2, before.stages)
    assert set(pd.read_csv(f"out/runs/{after.hash}/stage-1/classes.csv")["class"]) == set("abce")


def failed_checks(name):
    return {each.check: each.message for each in gcdbench.check(name) if each.state == "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["method", "addon"])
def test_check_finds_state_that_a_stage_would_lose(kind, register):
    def end_stage(self, outputs, labels):
        self.mean = outputs["features"].mean(dim=0)

    register(kind, "forgets")(
        type("Forgets", (SimGCD if kind == "method" else Addon,), {"end_stage": end_stage})
    )
    assert "Forgets.mean" in failed_checks("forgets")["continual stages"]


@pytest.mark.slow
def test_check_finds_a_start_that_does_not_resume(register):
    @register("method", "plain-start")
    class PlainStart(Happy):
        scale = 1.0

        def start_stage(self, epoch):
            self.scale = 2.0

        def loss(self, encoded, batch):
            terms = super().loss(encoded, batch)
            return {**terms, "nce": Term(self.scale, terms["distillation"].value + terms["nce"].value)}

    assert "PlainStart.scale" in failed_checks("plain-start")["save and resume"]

"""`gcdbench check` passes every built-in, and catches what it says that it does."""

import gc
import random
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gcdbench
from gcdbench import InputError
from gcdbench.checks import running, training
from gcdbench.components.evaluators.ss_kmeans import SemiSupervisedKMeans
from gcdbench.core import registry
from gcdbench.data.datasets.digits import Digits
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.extend import FFN, Addon, Crop, Estimator, FFNOutput, SimGCD, Term
from gcdbench.testing import assert_contract
from support import Tiny
from trees import small_copy

TRAINED = ("method", "ffn", "addon", "backbone")
BUILT_INS = [
    pytest.param(kind, name, marks=[pytest.mark.slow] * (kind in TRAINED))
    for kind in registry.ALL_KINDS
    for name in registry.names(kind)
    if not name.startswith("tiny")
]


@pytest.mark.parametrize(("kind", "name"), BUILT_INS)
def test_every_built_in_keeps_its_contract_with_no_download(kind, name, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    if name not in ("simgcd", "consensus", "eagc"):  # test_methods.py trains every method with every FFN
        monkeypatch.setattr(training, "_built_ins", {"ffn": ["consensus"], "method": ["gcd", "simgcd"]}.get)
    overrides = ["model=vit_tiny_patch16_224.augreg_in21k"] if name == "timm" else []
    if kind == "dataset" and name != "digits":
        overrides = [f"root={small_copy(name)}", "known_classes=2"]
    results = gcdbench.check(name, kind=kind, overrides=overrides)
    assert {each.state for each in results} == {
        "passed",
        *(["skipped"] if name in ("frozen", "happy") else []),
    }, results
    assert not Path("cache").exists()
    assert "stand-in" not in registry.names("dataset")


def with_term(value, setup=lambda self, setup: None, **members):
    class Faulty(SimGCD):
        def __init__(self, params, given):
            super().__init__(params, given)
            setup(self, given)

        def loss(self, encoded, batch):
            return super().loss(encoded, batch) | {"own": Term(0.1, value(self, encoded.features, batch))}

    return "method", type("Faulty", (Faulty,), members)


def size(features):
    return features.square().mean()


def counting(self, features, batch):
    self.steps += 1
    return size(features) * self.steps


def peeking(self, features, batch):
    """Only a whole run has the truth in memory, so only there is it found."""
    if "truth" not in self._buffers:
        runs = [each for each in gc.get_objects() if type(each) is Evaluation]
        truths = [
            run.split.truth
            for run in runs
            if "faulty" in (run.spec.method.name, *run.spec.addons)
            and run.training.result.parent.exists()
            and not run.result.exists()
        ]
        self.register_buffer("truth", torch.tensor(truths[0]) if truths else None, persistent=False)
    return size(features) if self.truth is None else F.cross_entropy(features, self.truth[batch.images])


def addon(value=None, setup=lambda self, setup: None, **members):
    class Faulty(Addon):
        def __init__(self, params, given):
            super().__init__(params, given)
            setup(self, given)

        def loss(self, encoded, outputs, batch):
            return {"own": Term(0.1, value(self, encoded.features, batch))} if value else {}

    return "addon", type("Faulty", (Faulty,), members)


def sharpen_attention(self, setup):
    """timm's fused attention ignores this number, and the class-token shortcut reads it."""
    setup.encoder.tail.blocks[-1].attn.scale *= 8


def prepend_a_prompt(self, setup):
    def prepended(block, given):
        x, masks = given
        return torch.cat([x[:, :1], torch.ones_like(x[:, :1]), x[:, 1:]], dim=1), masks

    setup.encoder.tail.blocks[-1].register_forward_pre_hook(prepended)


def gradient_with_memory(self, gradient, features, batch):
    self.energy = 0.9 * self.energy + 0.1 * float(size(features))
    return self.energy * gradient


class OnlyForSimGCD(Addon):
    def loss(self, encoded, outputs, batch):
        _, logits = outputs.values()
        return {"own": Term(0.1, size(logits))}


class Detached(SimGCD):
    def loss(self, encoded, batch):
        return {
            name: Term(term.weight, term.value.detach())
            for name, term in super().loss(encoded, batch).items()
        }


class HeadsOnly(SimGCD):
    def loss(self, encoded, batch):
        features = encoded.features.detach()
        return self.objective(self.projector(features), self.prototypes(features), batch.labels, 0)


class Centres(SimGCD):
    def predict(self, encoded, inputs):
        return {name: rows - rows.mean(dim=0) for name, rows in super().predict(encoded, inputs).items()}


class LabelledFirst(SemiSupervisedKMeans):
    def assign(self, rows, labels, clusters, random):
        found = super().assign(rows, labels, clusters, random)
        return torch.cat([found[labels >= 0], found[labels < 0]])


class UnlabelledOnly(SemiSupervisedKMeans):
    def assign(self, rows, labels, clusters, random):
        return super().assign(rows, labels, clusters, random)[labels < 0]


class Unseeded(SemiSupervisedKMeans):
    def assign(self, rows, labels, clusters, random):
        return super().assign(rows, labels, clusters, np.random.default_rng())


class Renumbers(SemiSupervisedKMeans):
    def assign(self, rows, labels, clusters, random):
        return clusters - 1 - super().assign(rows, labels, clusters, random)


class ByPlace(Estimator):
    def scores(self, rows, labels, fewest, most, random):
        return {fewest: float((labels[:20] >= 0).float().mean())}


class Mixing(FFN):
    def __init__(self, params, mlp):
        super().__init__(params, mlp)
        self.mlp = mlp

    def forward(self, z, context):
        return FFNOutput(self.mlp(z + z.mean(dim=1, keepdim=True)))


class Pools(Mixing):
    def forward(self, z, context):
        return FFNOutput(self.mlp(z[:, :1]))


class Flips(Crop):
    def __call__(self, image, size, generator):
        return super().__call__(image, size, generator).rotate(np.random.default_rng().uniform(0, 360))


class Shuffled(Digits):
    def listing(self):
        return super().listing().only(random.sample(range(100), 100))


class Miscounted(Tiny):
    def load(self):
        model = super().load()
        del model.blocks[0]
        return model


FAULTS = {
    "a NaN loss": (with_term(lambda self, f, b: (-size(f)).log()), "finite loss", "'own' is nan"),
    "a late NaN": (with_term(lambda self, f, b: size(f) / (2 - b.epoch)), "finite loss", "inf in epoch 2"),
    "a NaN gradient": (
        with_term(lambda self, f, b: (size(f) * 0).sqrt()),
        "finite loss",
        "gradient of 'own'",
    ),
    "a detached loss": (("method", Detached), "gradients", "has no gradient. Remove the .detach"),
    "a detached term": (with_term(lambda self, f, b: size(f).detach()), "gradients", "'own' has no gradient"),
    "detached features": (("method", HeadsOnly), "gradients", "No gradient reaches the backbone"),
    "a module in a list": (
        with_term(
            lambda self, f, b: size(self.heads[0](f)),
            lambda self, s: setattr(self, "heads", [nn.Linear(s.width, 2)]),
        ),
        "gradients",
        "nn.ModuleList",
    ),
    "an unused module": (
        with_term(lambda self, f, b: size(f), lambda self, s: self.add_module("spare", nn.Linear(2, 2))),
        "gradients",
        "reaches method.spare.weight",
    ),
    "a kept encoder": (
        with_term(lambda self, f, b: size(f), lambda self, s: self.add_module("own", s.encoder)),
        "shapes",
        "gradient_free_copy",
    ),
    "an unfrozen prefix": (
        with_term(lambda self, f, b: size(f), lambda self, s: s.encoder.prefix.requires_grad_()),
        "gradients",
        "Frozen weights",
    ),
    "Python's randomness": (
        with_term(lambda self, f, b: size(f) * random.random()),
        "repeatability",
        "epoch.random",
    ),
    "NumPy's randomness": (
        with_term(lambda self, f, b: size(f) * np.random.rand()),
        "repeatability",
        "np.random",
    ),
    "state lost on resume": (with_term(counting, steps=0), "save and resume", "Not restored: Faulty.steps"),
    "a mean over no label": (
        with_term(lambda self, f, b: size(f[b.labels >= 0])),
        "batches with no",
        "mean_where",
    ),
    "a vector as loss": (with_term(lambda self, f, b: f.mean(dim=1)), "shapes", r"shape \(40,\)"),
    "an error": (
        with_term(lambda self, f, b: f.view(7)),
        "shapes",
        r"RuntimeError.*test_check\.py, line \d+\.$",
    ),
    "an undeclared output": (
        with_term(lambda self, f, b: size(f), outputs={"logits"}),
        "shapes",
        "Make them agree",
    ),
    "reading pixels unasked": (
        with_term(lambda self, f, b: size(f) * size(b.inputs.pixels)),
        "shapes",
        "add them to `reads`",
    ),
    "reaching into the FFN": (
        with_term(
            lambda self, f, b: size(self.ffn[0].mlp.fc1.weight),
            lambda self, s: setattr(self, "ffn", [s.encoder.tail.blocks[-1].ffn]),
        ),
        "every FFN",
        "no attribute 'mlp'",
    ),
    "peeking at the truth": (with_term(peeking), "hidden labels", "batch.labels"),
    "labels by position": (with_term(lambda self, f, b: size(f[:5] - 1)), "row order", "not by position"),
    "predicting by batch": (("method", Centres), "row order", "each row alone"),
    "an add-on that peeks": (addon(peeking), "hidden labels", "batch.labels"),
    "an add-on's lost state": (addon(counting, steps=0), "save and resume", "Not restored: Faulty.steps"),
    "a gradient hook's lost state": (
        addon(change_gradient=gradient_with_memory, energy=1.0),
        "save and resume",
        "Not restored: Faulty.energy",
    ),
    "an add-on that parts the paths": (addon(setup=sharpen_attention), "fast and full", "patch_outputs"),
    "an add-on that reads pixels unasked": (
        addon(lambda self, f, b: size(f) * size(b.inputs.pixels)),
        "shapes",
        "add them to `reads`",
    ),
    "an add-on's detached term": (addon(lambda self, f, b: size(f).detach()), "gradients", "'faulty/own'"),
    "an add-on's unused module": (
        addon(setup=lambda self, s: self.add_module("spare", nn.Linear(2, 2))),
        "gradients",
        "reaches addons.faulty.spare.weight",
    ),
    "an add-on's unseeded draw": (
        addon(lambda self, f, b: size(f) * random.random()),
        "repeatability",
        "epoch.random",
    ),
    "an add-on by position": (addon(lambda self, f, b: size(f[:5] - 1)), "row order", "not by position"),
    "an add-on for one method": (
        ("addon", OnlyForSimGCD),
        "every method",
        "With the method 'gcd'.*one method",
    ),
    "a replaced term that is NaN": (
        addon(change_terms=lambda self, terms, e, *_: terms | {"nce": Term(1, (-size(e.features)).log())}),
        "finite loss",
        r"'nce' is nan.*See .*test_check\.py, line \d+",
    ),
    "a term that SimGCD lacks": (
        addon(change_terms=lambda self, terms, *_: terms["mean_shift"]),
        "shapes",
        r"'mean_shift'.*test_check\.py, line \d+\.$",
    ),
    "prompts before the patches": (addon(setup=prepend_a_prompt), "shapes", "Append them"),
    "patches that were not asked for": (
        addon(change_encoded=lambda self, encoded: encoded.patches.mean()),
        "shapes",
        "line .* add them to `reads`",
    ),
    "narrower features": (addon(change_features=lambda self, f: f[:, :4]), "shapes", "change_features"),
    "a gradient not returned": (addon(change_gradient=lambda *_: None), "shapes", "change_gradient.*None"),
    "labelled rows first": (("evaluator", LabelledFirst), "row order", "not the labelled ones first"),
    "unlabelled rows alone": (("evaluator", UnlabelledOnly), "shapes", "labelled ones too"),
    "an unseeded clusterer": (("evaluator", Unseeded), "repeatability", "`random` argument"),
    "renumbered classes": (("evaluator", Renumbers), "numbers", "names_known_classes = False"),
    "an estimate by place": (("estimator", ByPlace), "row order", "not by position"),
    "an FFN across tokens": (("ffn", Mixing), "fast and full", "patch_inputs"),
    "an FFN that pools": (("ffn", Pools), "shapes", "Keep the shape"),
    "an unseeded view": (("augmentation", Flips), "repeatability", "`random` argument"),
    "an unsorted listing": (("dataset", Shuffled), "repeatability", "Sort the files"),
    "a wrong depth": (("backbone", Miscounted), "shapes", "depth is 2"),
}


@pytest.mark.parametrize(
    ("faulty", "check", "advice"),
    [
        pytest.param(*fault, id=name, marks=[pytest.mark.slow] * (fault[0][0] in TRAINED))
        for name, fault in FAULTS.items()
    ],
)
def test_a_fault_fails_its_own_check_alone_with_advice(faulty, check, advice, register, monkeypatch):
    # One partner of each kind is enough here. The built-ins' test above meets them all.
    monkeypatch.setattr(training, "_built_ins", {"ffn": ["moe"], "method": ["gcd"]}.get)
    register(faulty[0], "faulty")(faulty[1])
    (failed,) = (result for result in gcdbench.check("faulty") if result.state == "failed")
    assert failed.check.startswith(check)
    assert re.search(advice, failed.message)


@pytest.mark.slow
def test_seeded_randomness_and_state_in_a_buffer_pass(register):
    def noisy(self, features, batch):
        return counting(self, features, batch) * torch.rand(()) / 10

    _, sound = with_term(
        lambda *given: noisy(*given).clone(), lambda self, _: self.register_buffer("steps", torch.zeros(()))
    )
    register("method", "sound")(sound)
    assert [each.check for each in gcdbench.check("sound") if each.state != "passed"] == ["row order"]


@pytest.mark.slow
def test_an_add_on_may_draw_numbers_keep_its_modules_mix_tokens_and_need_logits(register):
    class Sound(Addon):
        def __init__(self, params, setup):
            super().__init__(params, setup)
            attention = setup.encoder.tail.blocks[-1].attn
            self.adapter = nn.Linear(setup.width, setup.width)
            attention.proj = nn.Sequential(attention.proj, self.adapter)
            setup.encoder.tail.blocks[-1].ffn.register_forward_pre_hook(
                lambda _, given: (given[0] + given[0].mean(dim=1, keepdim=True), given[1])
            )

        def loss(self, encoded, outputs, batch):
            return {"own": Term(0.1, size(outputs["logits"] * torch.rand_like(outputs["logits"])))}

    register("addon", "sound")(Sound)
    others = {each.check: each for each in gcdbench.check("sound") if each.state != "passed"}
    assert {check: each.state for check, each in others.items()} == dict.fromkeys(
        ["every method", "row order"], "skipped"
    )
    assert "cms, which has no output 'logits'" in others["every method"].message
    assert "legogcd" not in others["every method"].message


def test_an_add_on_is_checked_on_the_method_and_settings_that_the_user_gives(register):
    def report(self, setup):
        raise InputError(f"{self.params.strength}, {type(setup.encoder.tail.blocks[0].attn.qkv).__name__}.")

    class Params(Addon.Params):
        strength: int = 1

    register("addon", "mine")(addon(setup=report, Params=Params)[1])
    first, *_ = gcdbench.check("mine", overrides=["strength=3", "addons=lora", "method=gcd"])
    assert first.message.startswith("3, LowRankLinear.")


def test_the_gpu_check_runs_only_where_there_is_one(monkeypatch, cli):
    assert "no usable GPU" in cli("check", "classifier")[1]
    assert "GPU" not in cli("check", "crop")[1]
    monkeypatch.setattr(running, "_has_gpu", lambda: True)
    said = cli("check", "classifier")[1]
    assert ("passed  on the GPU" in said, "no usable GPU" in said) == (True, False)


@pytest.mark.cuda
def test_a_tensor_without_a_device_fails_on_the_gpu_alone(register):
    register("addon", "faulty")(addon(lambda self, f, b: size(f - torch.ones(f.shape[1])))[1])
    (failed,) = (result for result in gcdbench.check("faulty") if result.state == "failed")
    assert (failed.check, "device=" in failed.message) == ("on the GPU", True)


def test_the_command_and_the_helper_report_a_failure(register, cli):
    register("evaluator", "faulty")(LabelledFirst)
    status, said = cli("check", "faulty")
    assert status == 1
    assert said.endswith("3 passed, 1 failed, 1 skipped.\n")
    with pytest.raises(AssertionError, match="evaluator faulty, row order"):
        assert_contract("faulty")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simgdc"], "Did you mean 'simgcd'"),
        (["mine"], "gcdbench check mine --plugin mine.py"),
        (["mine.py"], "gcdbench check mine --plugin mine.py"),
        (["cub"], "dataset.root: is required. Give it with --set."),
        (["moe", "--set", "K=0"], "ffn.K: 0 is too small"),
        (["moe", "--kind", "method"], "There is no method 'moe'"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, cli):
    Path("mine.py").touch()
    status, said = cli("check", *arguments)
    assert (status, message in said) == (2, True)

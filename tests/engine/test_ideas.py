"""The kinds of idea that papers have: memories, replaced terms, parts, prompts and second stages."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import gcdbench
from gcdbench import InputError, TrainingError, extend
from gcdbench.components import compiling
from gcdbench.core import registry
from gcdbench.engine import checkpoints
from gcdbench.engine.train.loop import Trainer
from gcdbench.extend import Addon, ChildParams, SimGCD, Term
from support import ROOT, assert_identical, make, stored, tiny_config, tiny_run, tiny_spec, tiny_trainer

EXAMPLES = ROOT / "docs" / "examples"
IDEAS = ["memory_bank", "replaced_term", "pooled_parts", "prompt_hooks", "second_stage"]
IDEAS += ["simplex_targets", "token_pruning"]


@pytest.fixture(autouse=True)
def examples(register):
    gcdbench.load_plugins([EXAMPLES / f"{name}.py" for name in IDEAS])


def first_step(trainer):
    return trainer.step(next(trainer.batches(0)))


def tensors(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


@pytest.mark.slow
def test_every_idea_trains_in_a_group_with_live_views_resumes_and_loads(monkeypatch):
    addons = ["memory-bank", "pooled-parts", "prompt-hooks", "vpt"]
    changes = [
        {"method": method, "addons": [each]} for method in ("simgcd", "selex", "cms") for each in addons
    ]
    changes += [
        {"addons": ["sharp-targets"]},
        {"addons": ["simplex-targets", "token-pruning"], "method": "selex"},
        {"addons": ["memory-bank"], "addons__memory-bank__every": 5},
        {"addons": ["lora", "pooled-parts", "vpt"], "ffn": "consensus"},
        {"method": "simgcd-again", "addons": ["vpt"]},
        {"method": "selex-then-simgcd", "addons": ["vpt"], "method__parent__method__output_width": 64},
    ]
    runs = [tiny_spec(training__views="live", dataset__images_per_class=5, **own) for own in changes]
    assert max(gcdbench.plan(runs, "grouped", _in_parallel=False).group_sizes) > 8
    outcome = gcdbench.run(runs, "grouped")
    assert not outcome.failures
    assert [record.warnings.keys() - {"collapsed", "uniform-masks"} for record in outcome.records] == [
        set()
    ] * len(runs)

    # Each run is now alone, and goes on from a checkpoint, in a model that is built anew.
    train = Trainer.train

    def resumed(trainer, monitor, progress, after_epoch):
        first, saved = trainer.twin, checkpoints.Checkpoints(Path("state.checkpoint"), "")
        train(first, monitor, progress, lambda: len(first.history) > 1 or saved.save(first.state()))
        trainer.restore(saved.load(progress))
        return train(trainer, monitor, progress, after_epoch)

    stage = type(tiny_run(Path("resumed")).training)
    build = stage.trainer
    monkeypatch.setattr(
        stage, "trainer", lambda self: setattr(own := build(self), "twin", build(self)) or own
    )
    monkeypatch.setattr(Trainer, "train", resumed)
    assert not gcdbench.run(runs, "resumed", together=1).failures
    assert tensors("resumed") == tensors("grouped")

    images = tiny_run(Path("grouped"), dataset__images_per_class=5).split.visible.images
    for record in outcome.records:
        model = gcdbench.load_model(Path("grouped/runs") / record.hash)
        found = model(model.preprocess([picture.open() for picture in images.pictures[:3]]))
        expected = {name: rows[:3] for name, rows in stored(Path("grouped"), record, "outputs").items()}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_wrapped_blocks_with_prompts_are_compiled_whole_and_give_the_same_step(out, monkeypatch):
    plain, trainer = (tiny_trainer(out, addons=["vpt"]) for _ in range(2))
    sizes = []

    def counting(graph, inputs):
        sizes.extend(each.shape[1] for each in inputs if each.ndim == 3)
        return graph

    monkeypatch.setattr(
        compiling, "_compile", partial(torch.compile, backend=counting, fullgraph=True, dynamic=False)
    )
    trainer.compile()
    torch.testing.assert_close(first_step(trainer), first_step(plain))
    assert set(sizes) == {1 + 5 + 16}


def test_every_built_in_method_can_be_extended():
    exported = [getattr(extend, name) for name in extend.__all__]
    built_in = (name for name in registry.names("method") if ("method", name) not in registry.plugins())
    assert [name for name in built_in if registry.get("method", name) not in exported] == []


def changing(register, change):
    members = {"change_terms": lambda self, terms, encoded, outputs, batch: change(terms)}
    register("addon", "changes")(type("Changes", (Addon,), members))
    return {"addons": ["changes"]}


def test_terms_are_replaced_reweighted_and_removed(register, out):
    def change(terms):
        del terms["nce"]
        return terms | {"entropy": terms["entropy"]._replace(weight=7), "supcon": Term(2, torch.tensor(3.0))}

    plain, changed = (first_step(tiny_trainer(out, **own)) for own in ({}, changing(register, change)))
    assert changed.keys() == plain.keys() - {"nce"}
    kept = 0.65 * plain["distillation"] + 0.35 * plain["classification"]
    torch.testing.assert_close(changed["loss"], kept + 7 * plain["entropy"] + 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda terms: terms["entropi"],
        lambda terms: terms.pop("entropi"),
        lambda terms: terms.__delitem__("entropi"),
        lambda terms: terms | {"entropi": terms["nce"]},
    ],
)
def test_a_change_to_a_term_that_the_method_lacks_is_an_error(change, register, out):
    with pytest.raises(TrainingError, match=r"'changes' changes the term 'entropi'.*Did you mean 'entropy'"):
        first_step(tiny_trainer(out, **changing(register, change)))


def test_a_filter_that_never_matches_a_term_is_reported(register, out):
    addons = changing(register, lambda terms: {name: own for name, own in terms.items() if name != "nce"})
    records = gcdbench.run(tiny_config(grid={"method": ["simgcd", "cms"]}, **addons), out).records
    assert ["unchanged-terms" in record.warnings for record in records] == [False, True]


def test_the_feature_that_an_add_on_builds_is_the_one_that_is_classified(register, out):
    class MeanPatch(Addon):
        reads = frozenset({"patch_outputs"})

        def change_encoded(self, encoded):
            return replace(encoded, features=encoded.patches.mean(dim=1))

    register("addon", "mean-patch")(MeanPatch)
    trainer = tiny_trainer(out, addons=["mean-patch"])
    model, batch = trainer.model, next(trainer.batches(0))
    encoded = model.encoder(batch.inputs)
    expected = model.method.loss(replace(encoded, features=encoded.patches.mean(dim=1)), batch)
    torch.testing.assert_close(trainer.step(batch)["classification"], expected["classification"].value)
    patches = model.encoder(trainer.source.centre_crops(torch.arange(80).numpy())).patches
    torch.testing.assert_close(trainer.embed_centre_crops()["features"], patches.mean(dim=1))


def child(register, parent, name="child", base=SimGCD, build=lambda self, setup: None):
    class Child(base):
        parent_method = parent

        class Params(base.Params, ChildParams):
            pass

        def __init__(self, params, setup):
            super().__init__(params, setup)
            build(self, setup)

    register("method", name)(Child)
    return name


def wrap_the_last_ffn(self, setup):
    setup.encoder.tail.blocks[-1].norm2 = nn.Sequential(setup.encoder.tail.blocks[-1].norm2)


@pytest.mark.parametrize(
    ("parent", "of_the_parent", "heads"),
    [
        ("simgcd", {}, {"projector": True, "prototypes": True}),
        ("simgcd", {"hidden_width": 16}, {"projector": False, "prototypes": True}),
        ("selex", {"output_width": 64}, {"head": False}),
    ],
)
def test_a_second_stage_takes_the_blocks_and_the_heads_that_fit(parent, of_the_parent, heads, register, out):
    changes = {f"method__parent__method__{name}": value for name, value in of_the_parent.items()}
    run, notes = tiny_run(out, method=child(register, parent), **changes), []
    make(*run.training.needs)
    start, trained = run.training.trainer().model.state(), run.training.parent.trained_model().state()
    taken = ("tail.", *(f"method.{name}." for name in heads if heads[name]))
    for name, value in start.items():
        if name.startswith(taken) or value.ndim > 1:
            assert (name in trained and torch.equal(value, trained[name])) == name.startswith(taken), name
    run.training.ensure(lambda share, note="", metrics=None: notes.append(note))
    make(run)
    expected = {"blocks": True} | {f"method.{name}": fits for name, fits in heads.items()}
    assert gcdbench.RunRecord.read(run.result).inherited == expected
    assert all(name in " ".join(notes) for name in expected)


def test_a_second_stage_wraps_and_copies_its_parents_blocks_and_can_be_a_parent_itself(register, out):
    def build(self, setup):
        self.teacher = setup.encoder.gradient_free_copy()
        wrap_the_last_ffn(self, setup)

    third = child(register, child(register, "simgcd", "second", build=build), "third", build=build)
    run = tiny_run(out, method=third, method__parent__training__epochs=1)
    make(run)
    _, second, first = run.training.lineage()
    model, trained = second.trainer().model, first.trained_model().encoder.tail
    assert_identical(model.method.teacher.tail.state_dict(), trained.state_dict())
    assert_identical(model.encoder.tail.blocks[-1].norm2[0].weight, trained.blocks[-1].norm2.weight)


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("frozen", "trains no weights"),
        ("child", "start from itself"),
        ("simgdc", "Did you mean 'simgcd'"),
        ("wraps", r"blocks do not fit.*norm2\.0\.weight"),
    ],
)
def test_a_parent_that_cannot_serve_is_refused_before_it_trains(parent, message, register, out):
    def build(self, params, setup):
        SimGCD.__init__(self, params, setup)
        wrap_the_last_ffn(self, setup)

    register("method", "wraps")(type("Wraps", (SimGCD,), {"__init__": build}))
    with pytest.raises(InputError, match=message):
        gcdbench.run(tiny_config(method=child(register, parent)), out)
    assert not (out / "trainings").exists()


def test_a_parent_with_adapters_of_another_size_is_refused_before_it_trains(out):
    config = tiny_config(method="sptnet", addons=["lora"], method__parent__addons__lora__rank=2)
    with pytest.raises(InputError, match="blocks do not fit"):
        gcdbench.plan(config, out)

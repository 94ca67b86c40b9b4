"""The recipes of HypCD, DebGCD and ProtoGCD, and what EAGC does beside rewriting gradients."""

import ast

import pytest
import torch

import gcdbench
from gcdbench import extend, losses
from gcdbench.core.settings import flatten
from support import ROOT, assert_identical, tiny_config, tiny_trainer, weights_of

QUICK = {"addons": ["eagc"], "addons__eagc__reference_epochs": 2, "addons__eagc__reference_views": 3}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("hyp-gcd cub dino-vitb16", {"method.clip_radius": 1.2, "evaluator.name": "ss-kmeans"}),
        ("hyp-gcd cifar10 dino-vitb16", {"method.curvature": 0.01, "method.distance_weight": 0.5}),
        ("hyp-simgcd cub dino-vitb16", {"method.clip_radius": 2.0, "method.entropy_weight": 1.0}),
        ("hyp-simgcd cars dinov2-vitb14", {"method.angle_temperature_scale": 0.35}),
        ("hyp-selex aircraft dinov2-vitb14", {"method.curvature": 0.05, "method.smoothing": 0.5}),
        ("hyp-selex cars dino-vitb16", {"backbone.trained_blocks": 2, "evaluator.restarts": 1}),
        ("debgcd cub dino-vitb16", {"method.debiased_weight": 4.0, "backbone.trained_blocks": 2}),
        ("debgcd cifar100 dino-vitb16", {"training.batch_size": 256, "training.lr": 0.2}),
        ("protogcd cifar100 dino-vitb16", {"method.separation_weight": 0.1, "method.entropy_weight": 2.0}),
        ("simgcd cars dino-vitb16 eagc", {"addons.eagc.projection_weight": 3.0}),
        ("simgcd cars dinov2-vitb14 eagc", {"addons.eagc.projection_weight": 0.5}),
        ("selex cub dino-vitb16 eagc", {"addons.eagc.neck_hidden_width": 2048, "method.coarse_restarts": 1}),
        ("simgcd cifar100 dino-vitb16 eagc", {"addons.eagc.reference_epochs": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_recipes_are_the_authors(run, expected):
    method, dataset, backbone, *addons = run.split()
    config = {"method": method, "dataset": {"name": dataset, "root": "."}, "backbone": backbone}
    settings = flatten(gcdbench.RunSpec.parse(config | {"addons": addons}).model_dump())
    assert {key: settings[key] for key in expected} == expected


def test_they_import_only_what_a_plugin_can():
    package = ROOT / "gcdbench"
    patterns = ["methods/hypcd/*.py", "methods/debgcd.py", "methods/protogcd.py"]
    patterns += ["components/addons/eagc/*.py", "components/addons/bia.py"]
    used = set()
    for path in (path for pattern in patterns for path in package.glob(pattern)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gcdbench"):
                is_own = "hypcd" in node.module or "eagc" in node.module
                # Constants, such as the names of the benchmarks, are nothing that a plugin lacks.
                names = {
                    each.name
                    for each in node.names
                    if not node.module.endswith("papers") or each.name == "Paper"
                }
                used |= set() if is_own else names
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "losses":
                used.add(node.attr)
    assert (
        {"SimGCD", "Upstream", "distances"}
        <= used
        <= {*extend.__all__, *losses.__all__, "losses", "InputError"}
    )


def test_eagc_with_every_part_off_is_the_plain_method(tmp_path):
    off = {"anchor_weight": 0.0, "projection_weight": 0.0, "neck": False, "warm_start": False}
    off = {f"addons__eagc__{name}": value for name, value in (off | {"head_lr_scale": 1.0}).items()}
    plain, control = tiny_trainer(tmp_path), tiny_trainer(tmp_path, **QUICK, **off)
    for trainer in (plain, control):
        trainer.train(None, lambda *_, **__: None)
    expected = weights_of(plain)
    assert_identical({name: weights_of(control)[name] for name in expected}, expected)


def test_eagcs_warm_start_leaves_fitted_units_as_they_are_and_sets_the_attention(tmp_path):
    plain, trainer = (tiny_trainer(tmp_path, ffn="consensus", **own) for own in ({}, QUICK))
    cold, warm = (each.model.encoder.tail.blocks[-1] for each in (plain, trainer))
    reference = trainer.model.addons["eagc"].reference.blocks[-1]
    assert torch.equal(warm.attn.qkv.weight, reference.attn.qkv.weight)
    assert not torch.equal(warm.attn.qkv.weight, cold.attn.qkv.weight)
    assert torch.equal(warm.ffn.units.w1, cold.ffn.units.w1)


@pytest.mark.parametrize("ffn", [{}, {"ffn": "consensus", "ffn__init": "beside"}])
def test_eagc_starts_from_its_reference_and_trains_the_heads_ten_times_faster(ffn, tmp_path):
    plain, trainer = tiny_trainer(tmp_path, **ffn), tiny_trainer(tmp_path, **ffn, **QUICK)
    batch, reference = next(trainer.batches(0)), trainer.model.addons["eagc"].reference
    started, anchors = trainer.model.encoder(batch.inputs).features, reference(batch.inputs.tokens).features
    torch.testing.assert_close(started, anchors)
    assert not torch.allclose(plain.model.encoder(batch.inputs).features, anchors)
    scales = {
        weight: group["scale"]
        for group in trainer.optimisers.model.param_groups
        for weight in group["params"]
    }
    assert scales[trainer.model.method.prototypes.weight] == 10
    assert scales[trainer.model.addons["eagc"].neck[0].weight] == 10
    assert scales[trainer.model.encoder.tail.blocks[0].attn.qkv.weight] == 1


@pytest.mark.parametrize(("seed", "references"), [(None, 2), (0, 1)])
def test_methods_and_the_control_share_a_reference_model_and_seeds_do_if_asked(seed, references, out):
    grid = {"method": ["simgcd", "selex"], "addons.eagc.projection_weight": [0.0, 0.5]}
    config = tiny_config(**QUICK, addons__eagc__reference_seed=seed, seeds=[0, 1], grid=grid)
    assert len(gcdbench.run(config, out).records) == 8
    assert len(list((out.parent / "cache" / "reference").glob("*/reference.json"))) == references

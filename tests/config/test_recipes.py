"""Defaults against the published recipes."""

import pytest

from gcdbench import InputError, RunSpec
from gcdbench.config.grid import GridSpec
from gcdbench.core import registry
from gcdbench.core.papers import BENCHMARKS
from support import METHODS


def config(method="simgcd", dataset="cub", backbone="dino-vitb16", **more):
    return {"dataset": {"name": dataset, "root": "."}, "backbone": backbone, "method": method, **more}


def spec(*names, **more):
    return RunSpec.parse(config(*names, **more))


def notes(*names, **more):
    return GridSpec.load(config(*names, **more)).notes()


@pytest.mark.parametrize(
    ("method", "dataset", "backbone", "more", "scale"),
    [
        ("selex", "cars", "dinov2-vitb14-reg", {}, 1),
        ("selex", "cifar100", "dinov2-vitb14", {}, 1),
        ("hyp-gcd", "cub", "dinov2-vitb14-reg", {}, 1),
        ("hyp-simgcd", "aircraft", "dinov2-vitb14", {}, 1),
        ("hyp-selex", "cub", "dinov2-vitb14", {}, 1),
        ("simgcd", "cub", "dinov2-vitb14-reg", {"addons": ["eagc"]}, 1),
        ("simgcd", "cub", "dinov2-vitb14-reg", {}, 0.1),
        ("gcd", "cub", "dinov2-vitb14-reg", {"addons": ["eagc"]}, 0.1),
        ("selex", "cub", "dinov2-vits14", {}, 0.01),
        ("selex", "cub", "dinov2-vitb14", {"ffn": "consensus"}, 0.01),
        ("selex", "folder", "dinov2-vitb14", {}, 0.01),
        ("hyp-simgcd", "cub", {"name": "dinov2-vitb14", "trained_blocks": 2}, {}, 0.01),
        ("simgcd", "cub", "dinov2-vitb14", {"recipe": "closest"}, 0.1),
        ("selex", "cub", "dinov2-vits14", {"recipe": "closest"}, 0.01),
        ("selex", "cub", "dinov2-vitb14", {"recipe": "paper"}, 1),
        ("simgcd", "cub", "dinov2-vitb14", {"recipe": "paper", "training": {"backbone_lr_scale": 0.3}}, 0.3),
    ],
)
def test_dinov2_has_the_papers_rate_where_the_authors_trained_it(method, dataset, backbone, more, scale):
    assert spec(method, dataset, backbone, **more).training.backbone_lr_scale == scale


@pytest.mark.parametrize(
    ("backbone", "more", "expected"),
    [
        ("dino-vitb16", {}, (0.02, 10)),
        ("dinov2-vits14", {}, (0.002, 1)),
        ({"name": "dinov2-vits14", "trained_blocks": 2}, {}, (0.0002, 1)),
        ("dino-vitb16", {"training": {"backbone_lr_scale": 0.5}}, (0.01, 5)),
        (
            "dinov2-vits14",
            {"addons": [{"name": "eagc", "reference_lr": 0.02, "head_lr_scale": 10}]},
            (0.02, 10),
        ),
    ],
)
def test_eagc_follows_the_backbones_rate(backbone, more, expected):
    eagc = spec("simgcd", "cub", backbone, **{"addons": ["eagc"]} | more).addons["eagc"]
    assert (eagc.reference_lr, eagc.head_lr_scale) == expected


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("dataset", ["cars", "cub"])
def test_sptnet_with_eagc_starts_from_simgcd_with_eagc(dataset, recipe):
    child, simgcd = (spec(each, dataset, addons=["eagc"], recipe=recipe) for each in ("sptnet", "simgcd"))
    assert child.parent().identity() == simgcd.identity()
    assert child.parent().addons["eagc"].projection_weight == (3 if dataset == "cars" else 0.5)
    assert (child.addons["eagc"].anchor_weight, child.addons["eagc"].projection_weight) == (0, 0)
    stored = RunSpec.from_record(child.model_dump(mode="json"))
    assert (stored.identity(), stored.parent().identity()) == (child.identity(), simgcd.identity())


def test_a_given_setting_of_an_add_on_applies_to_the_parent_too():
    child = spec("sptnet", "cars", addons=[{"name": "eagc", "projection_weight": 2}])
    assert [each.addons["eagc"].projection_weight for each in (child, child.parent())] == [2, 2]
    with pytest.raises(InputError, match=r"method\.parent\.addons: .*'bia'"):
        spec({"name": "sptnet", "parent": {"addons": {"bia": {"weight": 1}}}})


@pytest.mark.parametrize("evaluator", ["kmeans", "ss-kmeans", "balanced-ss-kmeans", "mean-shift-ward"])
@pytest.mark.parametrize("dataset", ["cub", "herbarium19"])
def test_a_named_evaluator_is_the_same_for_every_method(evaluator, dataset):
    assert len({spec(method, dataset, evaluator=evaluator).evaluator for method in METHODS}) == 1


def test_a_methods_own_evaluator_keeps_its_authors_settings():
    assert spec("gcd").evaluator.restarts == 100
    assert spec("hyp-selex").evaluator.restarts == 1
    assert spec("cms", evaluator={"rounds": 5}).evaluator.embedding == "projections"


def test_the_papers_recipe_has_what_an_add_ons_authors_changed_in_the_method():
    plain, paper = (spec(addons=["eagc"], recipe=recipe) for recipe in ("default", "paper"))
    assert (plain.method.entropy_weight, paper.method.entropy_weight) == (2, 1)
    assert (plain.training.precision, paper.training.precision) == ("auto", "float32")
    assert spec("legogcd", addons=["eagc"], recipe="paper").method.dual_view_weight == 0
    given = spec(
        {"name": "simgcd", "entropy_weight": 3}, addons=[{"name": "eagc", "neck": False}], recipe="paper"
    )
    assert (given.method.entropy_weight, given.addons["eagc"].neck) == (3, False)


def test_congcds_recipe_has_its_equations_and_evaluator_on_any_backbone():
    default, paper = (
        spec("simgcd", "cub", "dinov2-vitb14", ffn="consensus", recipe=each)
        for each in ("default", "closest")
    )
    assert (default.ffn.init, default.evaluator.name) == ("beside", "classifier")
    assert (paper.ffn.init, paper.evaluator.name) == ("slice", "balanced-ss-kmeans")
    assert spec(ffn="consensus").ffn.init == "slice"


def test_the_recipe_is_in_no_hash():
    assert spec(recipe="paper").identity() == spec(training={"precision": "float32"}).identity()


@pytest.mark.parametrize("variant", ["moe", "consensus"])
@pytest.mark.parametrize("blocks", [{}, {"trained_blocks": 2}])
def test_a_variants_baseline_has_its_gentle_rate(variant, blocks):
    backbone = {"name": "dinov2-vitb14", **blocks}
    runs = GridSpec.load(config("selex", "cub", backbone, grid={"ffn": ["standard", variant]})).runs()
    assert [run.training.backbone_lr_scale for run in runs] == [0.01, 0.01]


def test_another_rows_masks_do_not_change_a_published_run():
    grid = GridSpec.load(config(recipe="closest", grid={"ffn": ["standard", "consensus"]}))
    assert [run.backbone.trained_blocks for run in grid.runs()] == [1, 2]


@pytest.mark.parametrize(
    ("names", "more", "named"),
    [
        (("protogcd", "cars"), {}, "method.entropy_weight, method.separation_weight"),
        (("cms", "cifar10"), {}, "method.temperature"),
        (("debgcd", "herbarium19"), {}, "method.confidence_threshold"),
        (("hyp-simgcd", "cifar100"), {}, "method.angle_temperature_scale"),
        (("hyp-gcd", "cub", "tiny"), {}, "method.clip_radius"),
        (("simgcd", "folder"), {}, "method.entropy_weight"),
        (("selex", "cub", "dinov2-vits14"), {}, "training.backbone_lr_scale"),
        (("simgcd", "cub", "dinov2-vitb14"), {}, "training.backbone_lr_scale"),
        (("hyp-selex",), {}, "leaked"),
        (("selex",), {"addons": ["eagc"]}, "leaked"),
        (("cms",), {"addons": ["eagc"]}, "addons.eagc.projection_weight"),
        (("simgcd",), {"ffn": "consensus"}, "ffn.r, ffn.eta"),
        (("selex",), {"ffn": "moe"}, "leaked"),
        (("simgcd",), {"addons": ["bia"]}, "addons.bia.rows"),
        (("simgcd",), {"addons": ["lora"]}, "addons.lora.rank"),
    ],
)
def test_what_is_not_published_is_refused_or_named(names, more, named):
    with pytest.raises(InputError, match=f"recipe: .*{named}"):
        spec(*names, recipe="paper", **more)
    (note,) = notes(*names, recipe="closest", **more)
    assert named in note


def test_a_given_setting_is_no_longer_unknown():
    method = {"name": "protogcd", "entropy_weight": 1, "separation_weight": 0.1}
    assert not notes(method, "cars", recipe="paper")


def test_the_plan_says_in_one_line_how_the_defaults_depart():
    grid = {"method": ["frozen", "gcd", "simgcd", "selex"], "addons": [[], ["eagc"]]}
    (note,) = notes("simgcd", "cub", "dinov2-vitb14", grid=grid)
    assert "training.backbone_lr_scale is 0.1, not 1.0 (gcd, gcd + eagc, simgcd)" in note
    assert "method.entropy_weight is 2.0, not 1.0 (simgcd + eagc)" in note
    assert "\n" not in note


@pytest.mark.parametrize(
    "values",
    [
        config(),
        config("sptnet"),
        config(training={"epochs": 3}),
        config("selex", "cars", "dinov2-vitb14-reg"),
        config("simgcd", "folder", "dinov2-vitb14"),
        config("hyp-gcd", "cub", "dinov2-vitb14", recipe="paper"),
        config("simgcd", "cub", "dinov2-vitb14", training={"backbone_lr_scale": 0.1}),
    ],
)
def test_the_plan_is_silent_where_no_default_departs(values):
    assert not GridSpec.load(values).notes()


@pytest.mark.parametrize("dataset", BENCHMARKS)
@pytest.mark.parametrize("backbone", ["dino-vitb16", "dinov2-vitb14-reg"])
def test_reproduce_runs_on_any_benchmark_and_backbone(dataset, backbone):
    runs = GridSpec.load("reproduce", [f"dataset.name={dataset}", f"backbone={backbone}"]).runs()
    assert {run.method.name for run in runs} == set(registry.names("method")) - {
        "hyp-selex",
        "sptnet",
        "happy",
    }
    assert {(run.training.precision, run.training.views) for run in runs} == {("float32", "live")}

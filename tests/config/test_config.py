"""Configs into run specs."""

import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gcdbench import InputError, RunSpec
from gcdbench.config.grid import GridSpec
from gcdbench.config.reading import bundled_configs
from gcdbench.core import registry
from gcdbench.methods.base import Method
from support import ROOT, VARIANTS

BASE = {"dataset": "digits", "backbone": "dinov2-vits14", "method": "simgcd"}


def runs(overrides=(), **config):
    return GridSpec.load(BASE | config, overrides).runs()


def test_a_mapping_is_a_product_whose_axes_collapse_where_a_component_lacks_them():
    grid = {"ffn.name": VARIANTS, "ffn.K": [4, 8, 12], "ffn.r": [0.25, 0.5], "ffn.eta": [0.0, 1.0]}
    names = [spec.ffn.name for spec in runs(ffn="consensus", seeds=[0, 1, 2], grid=grid)]
    assert [names.count(name) // 3 for name in VARIANTS] == [1, 3, 12, 4, 12, 6]


def test_a_list_is_a_union_with_each_run_once_and_seeds_of_its_own():
    grid = [{"ffn.K": [4, 8]}, {"ffn.r": [0.25, 0.5]}, {"ffn.K": 2, "seeds": [5, 6]}]
    found = [(spec.ffn.K, spec.ffn.r, spec.seed) for spec in runs(ffn="consensus", grid=grid)]
    assert found == [(4, 0.5, 0), (8, 0.5, 0), (8, 0.25, 0), (2, 0.5, 5), (2, 0.5, 6)]


def test_an_axis_may_hold_whole_components_each_with_its_recipe(tmp_path):
    datasets = [{"name": "cub", "root": "a"}, {"name": "cub", "root": "b", "known_classes": [1, 2]}, "digits"]
    first, second, digits = runs(grid={"dataset": datasets})
    assert (first.dataset.root, second.dataset.root) == (tmp_path / "a", tmp_path / "b")
    assert (first.dataset.known_classes, second.dataset.known_classes) == (None, (1, 2))
    assert (first.method.entropy_weight, digits.method.entropy_weight) == (2, 1)
    assert (first.augmentation.flip, digits.augmentation.flip) == (True, False)


def test_unset_values_come_from_the_recipes_and_set_ones_win():
    (spec,) = runs(["backbone.trained_blocks=1"], ffn="consensus")
    assert (spec.evaluator.name, spec.training.views, spec.training.epochs) == ("classifier", "live", 200)
    assert (spec.ffn.blocks, spec.training.backbone_lr_scale, spec.training.ffn_lr_scale) == (1, 0.1, 0.1)
    (spec,) = runs(["backbone.trained_blocks=3", "training.ffn_lr_scale=1"], ffn="consensus")
    assert (spec.ffn.blocks, spec.training.backbone_lr_scale, spec.training.ffn_lr_scale) == (2, 0.01, 1)


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ({"addons": ["lora"]}, 0.1),
        ({"addons": ["bia", "lora"], "training": {"adapter_lr_scale": 1}}, 1),
        ({"addons": ["lora"], "backbone": "dino-vitb16"}, 1),
        ({"addons": ["bia"]}, 1),
        ({"addons": []}, 1),
    ],
)
def test_adapters_get_their_backbones_rate_in_a_run_and_in_its_parent(changes, rate):
    values = {"dataset": "digits", "backbone": "dinov2-vits14", "method": "sptnet"} | changes
    spec = RunSpec.parse(values)
    assert (spec.training.adapter_lr_scale, spec.parent().training.adapter_lr_scale) == (rate, rate)
    assert ("adapter_lr_scale" in spec.identity()["training"]) == ("lora" in spec.addons)


@pytest.mark.parametrize(
    ("axis", "values", "rate"),
    [("addons", [[], ["lora"]], "adapter_lr_scale"), ("ffn", ["standard", "moe"], "ffn_lr_scale")],
)
def test_an_axis_over_a_rate_that_no_weight_has_makes_one_run(axis, values, rate):
    assert len(GridSpec.load(BASE | {"grid": {axis: values, f"training.{rate}": [0.1, 0.3]}}).runs()) == 3


def test_a_spec_remembers_which_settings_were_given_and_keeps_them_out_of_its_key():
    grid = {"ffn": ["standard", "consensus"]}
    spec = GridSpec.load(BASE | {"method": "sptnet", "training.lr": 0.2, "grid": grid}).runs()[0]
    assert spec.backbone.trained_blocks == 2
    assert spec.given == ("backbone.name", "dataset.name", "ffn.name", "method.name", "training.lr")
    assert RunSpec.parse(spec.model_dump(mode="json")) == spec
    assert spec.with_parent(spec.parent()).given == spec.parent().given == spec.given
    assert spec.model_copy(update={"given": ()}).identity() == spec.identity()


def test_a_config_with_masks_trains_two_blocks_in_every_row_and_says_so():
    def blocks(*overrides, dataset="digits"):
        grid = {"method": ["frozen", "simgcd", "selex"], "ffn": ["standard", "consensus"]}
        config = GridSpec.load(BASE | {"dataset": dataset, "grid": grid}, overrides)
        return [spec.backbone.trained_blocks for spec in config.runs()], config.notes()

    found, (note,) = blocks()
    assert found == [0, 2, 2, 2, 2]
    assert "backbone.trained_blocks is not set" in note
    assert blocks("backbone.trained_blocks=1") == ([0, 1, 1, 1, 1], [])
    assert blocks("ffn=moe", "method=simgcd") == ([1], [])
    assert blocks(dataset={"name": "cars", "root": "cars"})[0] == [0, 2, 2, 3, 3]  # SelEx's recipe has three


@pytest.mark.parametrize(
    ("grid", "overrides", "without_effect"),
    [
        ({"ffn.K": [2, 4], "ffn.fit.steps": [10, 20], "seeds": [0, 1]}, [], ["ffn.fit.steps"]),
        ({"ffn.fit.steps": [10, 20]}, ["ffn.init=fitted"], []),
        ({"ffn.fit.steps": [10, 20], "ffn.init": ["beside", "fitted"]}, [], []),
        ({"ffn.beside_width": [0.1, 0.2], "ffn.init": "fitted"}, [], ["ffn.beside_width"]),
        ({"training.bank_seed": [0, 1]}, [], ["training.bank_seed"]),
        ({"training.lr": [0.1, 0.2]}, ["method=frozen"], ["training.lr"]),
        ({"training.lr": [0.1, 0.2]}, ["training.lr=0.3"], []),
        ([{"method": "frozen"}, {"method": "gcd"}, {"method": "frozen"}], ["grid.training.lr=[1, 2]"], []),
    ],
)
def test_an_axis_that_changes_no_run_is_named(grid, overrides, without_effect):
    config = BASE | {"ffn": "consensus", "backbone.trained_blocks": 2, "grid": grid}
    notes = GridSpec.load(config, overrides).notes()
    assert [note.partition(" gives the same runs")[0].split()[-1] for note in notes] == without_effect


def test_a_baseline_is_validated_and_given_as_the_commands_options():
    grid = {"method": ["simgcd", "gcd"], "ffn": ["standard", "consensus"]}
    config = BASE | {"backbone.trained_blocks": 2, "grid": grid}
    loaded = GridSpec.load(config | {"baseline": {"method": ["simgcd", "gcd"], "ffn.η": 0.5, "addons": []}})
    assert (loaded.baseline, loaded.notes()) == (
        ["method=simgcd", "method=gcd", "ffn.eta=0.5", "addons=[]"],
        [],
    )
    changed = GridSpec.load(
        config | {"baseline": {"method": "gcd", "ffn": "standard"}}, ["baseline.method=cms"]
    )
    assert changed.baseline == ["ffn=standard", "method=cms"]
    assert "no run of this config has method=cms" in changed.notes()[0]


def test_components_compete_in_select_although_a_shared_setting_collapses_for_one():
    config = {"ffn.primitives.epochs": 3, "grid": {"ffn": ["standard", "consensus"]}, "select.over": "ffn"}
    (group,) = GridSpec.load(BASE | config).candidate_groups()
    assert (len(group.candidates), group.over) == (2, ["ffn.name"])


def test_a_method_that_does_not_train_runs_once_however_training_varies():
    grid = {"method": ["simgcd", "frozen"], "ffn": ["standard", "moe"], "training.epochs": [1, 2]}
    frozen = [spec for spec in runs(grid=grid) if spec.method.name == "frozen"]
    assert [(spec.ffn.name, spec.evaluator.name, spec.training.epochs) for spec in frozen] == [
        ("standard", "kmeans", 0)
    ]


def test_set_pins_an_axis_and_can_add_one():
    grid = {"ffn.K": [4, 8], "ffn.r": [0.25, 0.5]}
    found = runs(["ffn.K=6", "grid.ffn.eta=[0, 1e-1]", "seeds=3"], ffn="consensus", grid=grid)
    assert [(spec.ffn.K, spec.ffn.r, spec.ffn.eta, spec.seed) for spec in found] == [
        (6, r, eta, 3) for r in (0.25, 0.5) for eta in (0, 0.1)
    ]


def test_setting_a_name_drops_what_only_the_old_component_had():
    (spec,) = GridSpec.load("quickstart", ["ffn=standard", "method=simgcd", "backbone=dinov2-vitb14"]).runs()
    assert (spec.ffn.name, spec.backbone.name, spec.backbone.image_size) == ("standard", "dinov2-vitb14", 42)
    with pytest.raises(InputError, match=r"ffn\.K: no chosen ffn"):
        GridSpec.load("quickstart", ["ffn.K=4", "ffn.name=standard"]).runs()


@pytest.mark.parametrize("name", ["a b: c", "run #1", "007x", "no", "2026-01-01", "*star"])
def test_set_keeps_text_as_text(name, tmp_path):
    assert runs(["dataset=cub", f"dataset.root={name}"])[0].dataset.root == tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    text = (
        "dataset: {name: cub, root: ~/birds}\nbackbone: dinov2-vits14\nmethod: simgcd\nevaluator:\n"
        "ffn: {name: consensus, η: 1}\ntraining:\n  lr: 1e-3\nseeds: 4\ngrid:\n  ffn:\n    K: [2, 3]\n"
    )
    (tmp_path / "c.yaml").write_text(text, encoding=encoding, newline="\r\n")
    found = GridSpec.load("c.yaml").runs()
    assert [(s.dataset.root, s.ffn.eta, s.training.lr, s.seed, s.ffn.K) for s in found] == [
        (tmp_path / "me" / "birds", 1.0, 0.001, 4, slots) for slots in (2, 3)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: a\nmethod: b\n", "line 2.*duplicate key"),
        ("training:\n\tepochs: 2\n", "line 2.*spaces, not tabs"),
        ("method: !!python/object/apply:os.getcwd []\n", "line 1.*could not determine a constructor"),
        ("ffn: &loop {primitives: *loop}\n", r"line 1: \*loop contains itself"),
        ("", "should hold settings"),
        ("format: 2\n", "format 1, not 2. Upgrade"),
        ("format: '1'\n", "not '1'. Write `format: 1`"),
        ("format:\xa01\nmethod: a\n", "line 2.*non-breaking spaces"),
    ],
)
def test_a_file_that_is_no_config_is_explained(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        GridSpec.load("c.yaml")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trainig": {}}, "trainig: unknown key. Did you mean 'training'"),
        ({"seed": 1}, "seed: unknown key. Did you mean 'seeds'"),
        ({"epochs": 1}, "Did you mean 'training.epochs'"),
        ({"method": None}, "method: is required. Choices: cms, debgcd, frozen, gcd"),
        ({"dataset": "cub"}, "dataset.root: is required"),
        ({"ffn": ["moe", "standard"]}, "ffn.name: expected one name.*under `grid`"),
        ({"ffn": {"name": "moe", "K": [4, 8]}}, "ffn.K: should be a valid integer.*under `grid`"),
        ({"ffn": {"name": "moe", "K": True}}, "ffn.K: should be a valid integer"),
        ({"ffn": {"name": "moe", "top_k": 11}}, "ffn.top_k: .*nearest valid value is 10"),
        ({"ffn": {"name": "moe", "init": "slise"}}, "ffn.init: .*Did you mean 'slice'"),
        ({"ffn": {"name": "moe", "blocks": 2}}, "ffn.blocks: .*backbone.trained_blocks is 1"),
        ({"ffn": {"name": "consensus", "k": 4}}, "Did you mean 'ffn.K'"),
        ({"ffn": {"name": "consensus", "r": 0}}, "ffn.r: should be greater than 0"),
        ({"ffn": {"name": "consensus", "eta": float("nan")}}, "ffn.eta: should be a finite number"),
        ({"ffn": "consensus", "ffn.primitives.epoch": 1}, "ffn.primitives.epoch: .*Did you mean 'epochs'"),
        (
            {"method": "frozen", "evaluator": "classifier"},
            "evaluator: .*reads logits.*mean-shift-ward, ss-kmeans",
        ),
        ({"method": "frozen", "training": {"epoch": 1}}, "training.epoch: .*Did you mean 'epochs'"),
        ({"training": {"views": "lve"}}, "training.views: expected 'live'"),
        ({"training": {"views": 1}}, "training.views: .*nearest valid value is 2"),
        ({"training": 5}, "training: expected a mapping"),
        ({"seeds": []}, "seeds: the list is empty"),
        ({"seeds": [-1]}, "seeds: expected whole numbers"),
        ({"grid": {"K": [1]}}, "K: unknown key. Did you mean 'ffn.K'"),
        ({"grid": {"ffn": ["moe"], "ffn.name": ["moe"]}}, "ffn is given twice"),
        ({"grid": [{"ffn": "moe", "ffn.r": [0.5]}, {"ffn": "consensus"}]}, "ffn.r: no chosen ffn"),
        ({"grid": "ffn.K"}, "grid: expected axes"),
        ({"method": "sptnet", "training": {"views": 8}}, "training.views: .*changes pixels.*Use 'live'"),
        ({"method": "sptnet", "method.parent.training.epoch": 1}, "method.parent.training.epoch: .*'epochs'"),
        ({"method": "sptnet", "method.parent.method.name": "gcd"}, "the parent is always 'simgcd'"),
        (
            {"method": "sptnet", "method.parent.method.hidden_width": 4},
            "method.hidden_width: .*parent's is 4",
        ),
        ({"method": "sptnet", "method.parent": "a"}, "method.parent: expected a mapping"),
        ({"method": "sptnet", "training": 5}, "training: expected a mapping"),
        ({"num_classes": "estimated"}, "num_classes: .*Did you mean 'estimate'"),
        ({"num_classes": 2.5}, "num_classes: expected 'given', 'estimate' or a number"),
        ({"num_classes": True}, "num_classes: expected 'given', 'estimate' or a number"),
        ({"num_classes": [5, 9]}, "num_classes: expected one value.*under `grid`"),
        ({"estimator": "cms"}, "estimator: no run estimates.*num_classes: estimate"),
        ({"num_classes": "estimate", "estimator.embedding": "logits"}, "estimator.embedding: .*'frozen'"),
        ({"evaluator": "kmeans", "evaluator.embedding": "projections"}, "evaluator.embedding: .*gives no"),
        (
            {"dataset": {"name": "table", "root": "a", "recipe": "cifar"}},
            "dataset.recipe: .*Did you mean 'cifar10'",
        ),
        ({"baseline": "simgcd"}, "baseline: expected settings such as"),
        ({"baseline": {"method": "simgdc"}}, "baseline: method.name: .*Did you mean 'simgcd'"),
        ({"baseline": {"training.epoch": 1}}, "baseline: .*Did you mean 'training.epochs'"),
        ({"held_out": "maybe"}, "held_out: should be a valid boolean"),
    ],
    ids=str,
)
def test_a_wrong_setting_names_its_field_and_the_fix(config, message):
    with pytest.raises(InputError, match=message):
        runs(**config)


def test_a_name_cannot_be_registered_twice(register):
    with pytest.raises(InputError, match=r"already registered by gcdbench\.methods\.simgcd"):
        register("method", "simgcd")(Method)


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_are_valid_and_their_specs_survive_being_stored(name):
    found = GridSpec.load(name).runs()
    assert "frozen" in {spec.method.name for spec in found}
    assert [RunSpec.parse(spec.model_dump(mode="json")) for spec in found] == found
    blocks = {(spec.dataset, spec.backbone.trained_blocks) for spec in found if spec.trains}
    # Only the published recipes may train unequally.
    assert len(blocks) == len({spec.dataset for spec in found}) or found[0].recipe != "default"


@pytest.mark.parametrize(("page", "count"), [("README.md", 15), ("docs/grids.md", 21)])
def test_the_manuals_example_configs_are_valid(page, count, tmp_path):
    example = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))[1]
    (tmp_path / "c.yaml").write_text(example)
    assert len(GridSpec.load("c.yaml").runs()) == count


def test_the_quickstart_covers_every_variant_and_two_values_of_k_r_and_eta():
    ffns = [spec.ffn for spec in GridSpec.load("quickstart").runs() if spec.trains]
    assert len(ffns) == 9
    assert {ffn.name for ffn in ffns} == set(VARIANTS)
    for setting in ("K", "r", "eta"):
        assert len({getattr(ffn, setting) for ffn in ffns if ffn.name == "consensus"}) == 2


SECTIONS = [
    *registry.KINDS,
    "training",
    "seeds",
    "grid",
    "format",
    "select",
    "addons",
    "baseline",
    "plugins",
    "extends",
    "num_classes",
    "held_out",
]
keys = st.sampled_from(
    [
        *SECTIONS,
        "name",
        "K",
        "select.over",
        "addons.lora.rank",
        "baseline.method",
        "ffn.K",
        "ffn.name",
        "ffn.primitives",
        "dataset.root",
        "training.views",
        "method.parent",
        "method.parent.training",
        "dataset.recipe",
        "ffn.",
        "",
        3,
    ]
)
scalars = st.sampled_from(
    [None, True, 0, 2, -1, 0.5, 1e400, "", "live", "moe", "consensus", "cub", "frozen", "sptnet", "estimate"]
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(keys, values, max_size=2), min_size=10, max_size=10),
    st.lists(st.builds("{}={}".format, keys, values | st.text(max_size=4)), max_size=1),
)
def test_any_config_gives_runs_or_a_message(configs, overrides):
    for config in configs:
        with contextlib.suppress(InputError):
            grid = GridSpec.load(BASE | config, overrides)
            assert grid.candidate_groups() or grid.runs()

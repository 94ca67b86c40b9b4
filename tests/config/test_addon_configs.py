"""`addons` as a config key, an axis and an override."""

from pathlib import Path

import jsonschema
import pytest
from pydantic import Field
from ruamel.yaml import YAML

import gcdbench
from gcdbench import InputError
from gcdbench.config.grid import GridSpec
from gcdbench.core.registry import ComponentSpec
from gcdbench.extend import Addon, SimGCD
from support import tiny_spec

BASE = "dataset: digits\nbackbone: dinov2-vits14\nmethod: simgcd\n"
AXIS = "grid: {addons: [[], [mine]]}\n"


class Weighted(Addon):
    """An add-on that only has settings."""

    class Params(ComponentSpec):
        weight: float = Field(1.0, ge=0)


@pytest.fixture(autouse=True)
def two_addons(register):
    for name in ("mine", "other"):
        register("addon", name)(Weighted)


def load(text, *overrides):
    Path("c.yaml").write_text(BASE + text)
    return GridSpec.load("c.yaml", overrides)


def weights(grid):
    return [{name: addon.weight for name, addon in spec.addons.items()} for spec in grid.runs()]


WRITINGS = [
    ("addons:", [{}]),
    ("addons: mine", [{"mine": 1}]),
    ("addons: [other, {name: mine, weight: 2}]", [{"mine": 2, "other": 1}]),
    ("addons: [mine]\naddons.mine.weight: 3", [{"mine": 3}]),
    (AXIS + "addons: {mine: {weight: 3}}", [{}, {"mine": 3}]),
    ("grid: {addons: [[mine, other], [other, mine]]}", [{"mine": 1, "other": 1}]),
    ("grid: {addons: [[], [mine]], addons.mine.weight: [2, 3]}", [{}, {"mine": 2}, {"mine": 3}]),
    ("addons: [mine]\ngrid: {addons: {mine: {weight: [2, 3]}}}", [{"mine": 2}, {"mine": 3}]),
    ("grid: {addons: [[{name: mine, weight: 2}], other]}", [{"mine": 2}, {"other": 1}]),
    ("addons: [mine]\ngrid: {method: [frozen, gcd]}", [{}, {"mine": 1}]),
]


@pytest.mark.parametrize(("text", "expected"), WRITINGS)
def test_add_ons_are_a_setting_and_an_axis_that_collapses(text, expected):
    assert weights(load(text)) == expected


def test_the_schema_accepts_those_and_refuses_mistakes():
    validator = jsonschema.Draft7Validator(gcdbench.config_schema())
    for text in (*dict(WRITINGS), "baseline: {addons: [], method: [gcd, cms]}", "baseline.ffn: moe"):
        validator.validate(YAML(typ="safe").load(text))
    for text in ("addons: [mien]", "addons: [{name: mine, weight: -1}]", "grid: {addons.mine.rank: [1]}"):
        assert not validator.is_valid(YAML(typ="safe").load(text)), text


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("addons.mine.weight", "5", [{}, {"mine": 5}]),
        ("addons", "{mine: {weight: 5}}", [{}, {"mine": 5}]),
        ("addons", "[]", [{}]),
        ("addons", "other", [{"other": 1}]),
        ("addons", "[mine, other]", [{"mine": 2, "other": 1}]),
        ("grid.addons.mine.weight", "[3, 4]", [{}, {"mine": 3}, {"mine": 4}]),
    ],
)
def test_set_and_extends_change_them_alike(key, value, expected):
    assert weights(load(AXIS + "addons.mine.weight: 2", f"{key}={value}")) == expected
    Path("variant.yaml").write_text(f"extends: c.yaml\n{key}: {value}")
    assert weights(GridSpec.load("variant.yaml")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("addons: [mien]", "addons: there is no add-on 'mien'. Did you mean 'mine'"),
        ("addons: [mine, mine]", "addons: 'mine' is listed twice"),
        ("addons: [[], [mine]]", "addons: expected one list.*under `grid`"),
        ("addons: [{name: mine, wieght: 1}]", "addons.mine.wieght: .*Did you mean 'addons.mine.weight'"),
        ("addons: [{name: mine, weight: -1}]", "addons.mine.weight: -1 is too small"),
        ("addons.mine.weight: 1", "addons.mine.weight: no run has the add-on 'mine'"),
        ("addons.weight: 1", "addons.weight: .*`addons.NAME.KEY`"),
    ],
)
def test_a_mistake_names_its_line_and_the_fix(text, message):
    with pytest.raises(InputError, match=f"line 4: {message}"):
        load(text).runs()


def test_each_list_of_add_ons_selects_its_own_settings_unless_the_lists_are_to_compete():
    text = "select: validation\ngrid: {addons: [[], [mine]], addons.mine.weight: [2, 3]}"
    assert [(len(group.candidates), group.over) for group in load(text).candidate_groups()] == [
        (1, []),
        (2, ["addons.mine.weight"]),
    ]
    (group,) = load(text, "select.over=addons").candidate_groups()
    assert (len(group.candidates), group.over) == (3, ["addons", "addons.mine.weight"])


def test_the_command_lists_them(cli):
    assert "mine" in cli("list")[1].partition("addon\n")[2]
    assert "weight = 1.0" in cli("list", "add-ons")[1]


@pytest.mark.parametrize("kind", ["addon", "method"])
def test_a_plugin_that_does_not_declare_its_adapters_still_gets_their_given_rate(kind, register):
    register(kind, "quiet")(type("Quiet", (Addon if kind == "addon" else SimGCD,), {}))
    plugin = {"addons": ["quiet"]} if kind == "addon" else {"method": "quiet"}
    rates = [
        tiny_spec(**own, training__adapter_lr_scale=0.3).identity()["training"].get("adapter_lr_scale")
        for own in (plugin, {})
    ]
    assert rates == [0.3, None]

"""`extends`, and the schema that editors read."""

import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import gcdbench
from gcdbench import InputError
from gcdbench.config.reading import bundled_configs
from support import ROOT, code_blocks

BASE = """\
dataset: digits
backbone: {name: tiny, image_size: 16, trained_blocks: 2}
method: simgcd
ffn: {name: consensus, r: 0.25}
training: {epochs: 3, lr: 0.5}
seeds: [0, 1]
grid: {ffn.K: [2, 3]}
"""


def specs(text, **more):
    Path("study/deep").mkdir(parents=True, exist_ok=True)
    Path("study/base.yaml").write_text(BASE)
    Path("study/deep/variant.yaml").write_text(text)
    return gcdbench.make_specs("study/deep/variant.yaml", **more)


@pytest.mark.parametrize(
    ("lines", "whole"),
    [
        ("", BASE),
        ("training: {epochs: 9}", BASE.replace("epochs: 3", "epochs: 9")),
        ("grid: {ffn: [moe]}", BASE.replace(", r: 0.25", "").replace("ffn.K: [2, 3]", "ffn: [moe]")),
        ("seeds: 5", BASE.replace("[0, 1]", "5")),
        ("ffn.K: 7", BASE.replace("[2, 3]", "[7]")),
        ("ffn: moe", BASE.replace("{name: consensus, r: 0.25}", "moe")),
        ("grid: {ffn.M: [1, 4]}", BASE.replace("ffn.K: [2, 3]", "ffn.M: [1, 4]")),
        ("grid: {ffn.M: [1, 4]}\nffn.M: 2", BASE.replace("ffn.K: [2, 3]", "ffn.M: [1, 4]")),
        ("grid.ffn.M: [1, 4]", BASE.replace("[2, 3]", "[2, 3], ffn.M: [1, 4]")),
    ],
)
def test_a_variant_equals_the_config_written_whole(lines, whole):
    assert specs(f"extends: ../base.yaml\n{lines}") == specs(whole)


def test_a_chain_keeps_each_files_plugins_and_set_comes_last():
    gcdbench.new_component("ffn", "adapter", "study")
    Path("study/middle.yaml").write_text("extends: baselines\nplugins: adapter.py\ntraining.epochs: 7")
    found = specs("extends: ../middle.yaml\nffn: adapter\nmethod: simgcd\nseeds: 1", overrides=["seeds=2"])
    assert [(spec.ffn.name, spec.training.epochs, spec.seed) for spec in found] == [("adapter", 7, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: variant.yaml", r"variant\.yaml, line 1: extends: .* would extend itself"),
        ("\nextends: basis.yaml", r"line 2: extends: 'basis\.yaml' is neither"),
        ("extends:", "extends: expected one"),
        ("extends: [a, b]", "extends: expected one"),
        ("extends: ../base.yaml\nffn.r: 7", r"variant\.yaml, line 2: ffn\.r: 7 is too large"),
        ("extends: ../base.yaml\ntrainig: {}", r"variant\.yaml, line 2: trainig: unknown key"),
        ("extends: ../base.yaml\nffn.r: 1\ngrid: {ffn: [moe]}", r"variant\.yaml, line 2: ffn\.r: no chosen"),
        ("extends: ../base.yaml\nbackbone.trained_blocks: 0", r"ffn\.blocks: 'consensus' would replace"),
    ],
)
def test_a_mistake_names_the_file_that_has_it(text, message):
    with pytest.raises(InputError, match=message):
        specs(text)


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(gcdbench.config_schema())


def test_the_schema_accepts_every_bundled_config_and_those_in_the_manual(validator):
    pages = [
        "README.md",
        *(path for path in ROOT.glob("docs/*.md") if path.name not in ("tutorial.md", "plugins.md")),
    ]
    texts = [path.read_text() for path in bundled_configs().values()]
    for text in (*texts, *(block for page in pages for block in code_blocks(page, "yaml"))):
        assert [error.message for error in validator.iter_errors(YAML(typ="safe").load(text))] == [], text


@pytest.mark.parametrize(
    "text",
    [
        "ffn: {name: standard, K: 4}\ngrid: {ffn: [standard, moe]}",
        "ffn.primitives: {epochs: 3}\nffn: {primitives.lr: 0.1, η: 1}\ntraining:",
        "grid: [{ffn: {K: [1, 2]}, seeds: 3}, {dataset: [digits, {name: cub, root: here}]}]",
        "method: {name: sptnet, parent: {training: {epochs: 3}}}\nmethod.parent.method.entropy_weight: 2",
        "select: {over: training.lr, seeds: [0]}\ngrid.training.lr: [0.1]\nnum_classes: 7",
    ],
)
def test_the_schema_accepts_every_way_to_write_a_setting(text, validator):
    validator.validate(YAML(typ="safe").load(text))


@pytest.mark.parametrize(
    "text",
    [
        "methd: simgcd",
        "method: simgdc",
        "ffn: {name: standard, K: 4}",
        "ffn: {name: consensus, K: 0}",
        "training.epochs: many",
        "training: {views: alive}",
        "grid: {ffn.k: [4]}",
        "grid: {ffn.r: [0.5, 2]}",
        "select: test",
    ],
)
def test_the_schema_refuses_a_mistake(text, validator):
    assert not validator.is_valid(YAML(typ="safe").load(text))


@pytest.mark.parametrize("name", ["adapter.py", "adapter.yaml", "record.json"])
def test_the_schema_overwrites_nothing_but_an_earlier_schema(name, cli):
    gcdbench.new_component("ffn", "adapter")
    Path("record.json").write_text("{}")
    before = Path(name).read_text()
    assert cli("schema", "--plugin", "adapter.py", "--out", name)[0] == 2
    assert Path(name).read_text() == before


def test_the_command_gives_a_valid_schema_with_a_plugins_parameters(cli):
    gcdbench.new_component("ffn", "adapter")
    for plugins in ([], ["--plugin", "adapter.py"]):
        assert cli("schema", *plugins, "--out", "schema.json")[0] == 0
    schema = json.loads(Path("schema.json").read_text())
    assert schema == json.loads(cli("schema")[1])
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    assert [validator.is_valid({"ffn": {"name": "adapter", "rank": rank}}) for rank in (4, 0)] == [
        True,
        False,
    ]

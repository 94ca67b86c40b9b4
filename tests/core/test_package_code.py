"""An edit to the package repeats the runs that it can affect, and no others."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gcdbench
from gcdbench.core import registry
from gcdbench.core.keys import key_of
from gcdbench.core.package_code import IGNORE_EDITS, PackageCode
from support import ROOT, tiny_config

METHODS = {"frozen", "gcd", "simgcd", "legogcd"}
RUNS = METHODS | {"consensus", "lora"}
GRID = [
    {"method": sorted(METHODS)},
    {"method": "gcd", "ffn": "consensus"},
    {"method": "gcd", "addons": "lora"},
]


@pytest.fixture
def checkout(monkeypatch):
    """A copy of the package, recorded as released, whose source the hashes then follow."""
    monkeypatch.delenv(IGNORE_EDITS)
    folder = Path(
        shutil.copytree(ROOT / "gcdbench", "gcdbench", ignore=shutil.ignore_patterns("__pycache__"))
    )
    PackageCode(folder).record_as_released()

    def edit(file, text="EDITED = True"):
        with (folder / file).open("a", encoding="utf-8") as source:
            source.write(f"\n{text}\n")
        monkeypatch.setattr(registry, "package_code", PackageCode(folder))

    edit("methods/simgcd.py", "")
    return edit


def keys():
    """The hash and the training's key of each run, by the component that sets it apart."""
    runs = gcdbench.plan(tiny_config(grid=GRID), "out").runs
    names = [({run.spec.ffn.name, *run.spec.addons} & RUNS or {run.spec.method.name}).pop() for run in runs]
    return {name: (run.hash, run.training) for name, run in zip(names, runs, strict=True)}


@pytest.mark.parametrize(
    ("file", "retrained", "only_rescored"),
    [
        ("methods/simgcd.py", {"simgcd", "legogcd"}, set()),
        ("components/losses.py", RUNS, set()),  # the training loop imports it too
        ("components/ffn/consensus.py", {"consensus"}, set()),
        ("components/addons/lora.py", {"lora"}, set()),
        ("components/evaluators/classifier.py", set(), {"simgcd", "legogcd"}),
        ("data/augmentations/crop.py", RUNS, set()),  # the code that renders all views imports it
        ("data/datasets/digits.py", set(), RUNS),
        ("engine/train/loop.py", RUNS, set()),
        ("engine/views/bank.py", RUNS, set()),
        ("engine/stages/scoring.py", set(), RUNS),
        ("methods/cms.py", set(), set()),
        ("report/page.py", set(), set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_repeats_just_what_depends_on_it(file, retrained, only_rescored, checkout):
    before = keys()
    checkout(file)
    after = keys()
    assert {name for name in RUNS if before[name][1] != after[name][1]} == retrained
    assert {name for name in RUNS if before[name][0] != after[name][0]} == retrained | only_rescored


def test_comments_docstrings_and_ignored_edits_keep_the_released_hashes(checkout, monkeypatch):
    before = keys()
    checkout("components/losses.py", '# A comment.\n"""A docstring."""')
    assert keys() == before
    assert registry.code_digest("method", "simgcd") == ""
    checkout("components/losses.py")
    monkeypatch.setenv(IGNORE_EDITS, "1")
    assert keys() == before


def test_a_plugin_depends_on_the_built_ins_that_it_uses(checkout):
    gcdbench.load_plugins(gcdbench.new_component("method", "mine")[0])
    digests = [registry.code_digest("method", "mine")]
    for file in ("methods/simgcd.py", "components/heads.py", "components/losses.py"):
        checkout(file)
        digests.append(registry.code_digest("method", "mine"))
    assert digests[0] == digests[1] != digests[2] != digests[3]


def test_every_module_that_computes_a_result_belongs_to_some_component():
    reached = set()
    for kind in registry.ALL_KINDS:
        modules = {registry.get(kind, name).__module__ for name in registry.names(kind)}
        reached |= registry.package_code.dependencies(kind, modules)
    for folder in ("methods", "components", "engine"):
        paths = (
            path.relative_to(ROOT).with_suffix("") for path in (ROOT / "gcdbench" / folder).rglob("*.py")
        )
        assert {".".join(path.parts).removesuffix(".__init__") for path in paths} <= reached


@pytest.mark.slow
def test_a_new_file_among_the_methods_is_found_and_keyed_by_its_code(checkout):
    text = "from gcdbench.extend import SimGCD, register\n@register('method', 'new')\nclass New(SimGCD): ..."
    checkout("methods/new.py", text)
    first = registry.package_code.edits_affecting("method", ["gcdbench.methods.new"])
    script = (
        "from gcdbench.core.registry import code_digest as d; print([d('method', m) for m in ('new', 'gcd')])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == repr([key_of(["", first]), ""])
    checkout("methods/new.py")
    assert registry.package_code.edits_affecting("method", ["gcdbench.methods.new"]) != first

"""The tutorial, the templates of `new` and the harder examples, as a user would run them."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gcdbench
from gcdbench.checks import training
from gcdbench.checks.recording import Recordings
from gcdbench.core import registry
from gcdbench.testing import assert_contract
from pages import choices, follow, save_files
from support import ROOT, code_blocks, stored, tiny_config, tiny_overrides, tiny_trainer

TUTORIAL = "docs/tutorial.md"
EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def tutorial():
    save_files(TUTORIAL)


def test_no_example_needs_a_private_name():
    texts = [path.read_text() for path in (*EXAMPLES.glob("*.py"), *ROOT.glob("gcdbench/templates/*.py"))]
    guides = [*code_blocks(TUTORIAL, "python"), *code_blocks("docs/guides/addon.md", "python")]
    for node in (node for text in (*texts, *guides) for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gcdbench"):
            module = (
                gcdbench
                if node.module == "gcdbench"
                else getattr(gcdbench, node.module.removeprefix("gcdbench."))
            )
            assert module is gcdbench or module.__name__.removeprefix("gcdbench.") in gcdbench.__all__
            assert {alias.name for alias in node.names} <= set(module.__all__)
        assert not (isinstance(node, ast.Attribute) and re.fullmatch("_[^_].*", node.attr))


@pytest.mark.slow
def test_the_tutorials_commands_work_on_a_method_of_at_most_40_lines(tutorial, cli):
    assert len(Path("sinkhorn.py").read_text().splitlines()) <= 40
    follow(TUTORIAL, cli, tiny_overrides())
    assert len(gcdbench.leaderboard("results/sinkhorn")) == 7
    assert choices("results/tuned") == {
        ("simgcd", 2, "training.lr"),
        ("sinkhorn", 6, "method.smoothness", "training.lr"),
    }


def test_the_tutorials_targets_are_balanced(tutorial):
    gcdbench.load_plugins("sinkhorn.py")
    targets = sys.modules["sinkhorn"].balanced(torch.randn(40, 5) + torch.arange(5), 20)
    torch.testing.assert_close(targets.sum(dim=1), torch.ones(40))
    torch.testing.assert_close(targets.sum(dim=0), torch.full((5,), 8.0), atol=0.01, rtol=0)


SCRIPT = """
import gcdbench
from gcdbench.extend import Field, SimGCD, Term
from helper import double

SIZE = 21

@gcdbench.register("method", "scripted")
class Scripted(SimGCD):
    class Params(SimGCD.Params):
        weight: float = Field(0.0, ge=0)

    def loss(self, encoded, batch):
        own = Term(self.params.weight, encoded.features.new_tensor(double(SIZE)))
        return super().loss(encoded, batch) | {"own": own}

gcdbench.load_plugins("extra.py")
settings = ["grid.method=[sinkhorn, scripted, packaged]", "addons=extra", "seeds=0", "training.epochs=1"]
settings += ["backbone.image_size=28", "dataset.images_per_class=4"]
outcome = gcdbench.run_grid("sinkhorn.yaml", "out", overrides=settings)
assert not outcome.failures, outcome.failures
assert outcome.records[1].history[0]["own"] == 42
assert all(record.history[0]["extra/agreement"] > 0 for record in outcome.records)
assert not gcdbench.plan("sinkhorn.yaml", "out", overrides=settings).tasks
"""
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "some-lab"
version = "1"

[project.entry-points."gcdbench.plugins"]
methods = "some_lab.packaged"
"""


@pytest.mark.slow
def test_a_file_a_scripts_class_an_installed_package_and_an_add_on_all_run_on_ray(tutorial):
    gcdbench.new_component("method", "packaged", "project/some_lab")
    gcdbench.new_component("addon", "extra")
    Path("project/some_lab/__init__.py").touch()
    Path("project/pyproject.toml").write_text(PROJECT)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", "site-packages", "./project"],
        check=True,
    )
    Path("helper.py").write_text("def double(x): return 2.0 * x")
    Path("script.py").write_text(SCRIPT)
    paths = os.pathsep.join([str(Path("site-packages").resolve()), *sys.path])
    subprocess.run(
        [sys.executable, "script.py"],
        env=os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    assert set(pd.read_csv("out/leaderboard.csv")["method"]) == {"sinkhorn", "scripted", "packaged"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", registry.ALL_KINDS)
def test_a_new_component_passes_its_checks_and_runs_beside_its_baseline(kind, cli):
    status, said = cli("new", kind, "my-idea", "--out", "my folder")
    assert status == 0
    check = shlex.split(re.search(r"gcdbench (check .*)", said)[1])
    status, said = cli(*check)
    assert status == 0, said
    overrides = [*tiny_overrides()[2:], "backbone.image_size=28"] if kind == "backbone" else tiny_overrides()
    outcome = gcdbench.run("my folder/my-idea.yaml", "out", overrides=overrides)
    assert not outcome.failures
    specs = [gcdbench.RunSpec.parse(each.spec) for each in outcome.records]
    uses_it = [(kind, "my-idea") in [(its, own.name) for its, own in spec.components()] for spec in specs]
    assert set(uses_it) == {False, True}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["method", "taken"], "taken.yaml.*exists"),
        (["method", "simgcd"], "simgcd.*already"),
        (["method", "../up"], r"\.\./up.*name"),
        (["method", "null"], "null.*name"),
        (["method", "random"], "random.*module"),
        (["method", "numpy"], "numpy.*module"),
        (["metod", "idea"], "metod.*'method'"),
        (["method", "idea", "--out", "taken.yaml"], "taken.yaml.*folder"),
    ],
)
def test_new_refuses_and_writes_nothing(arguments, cause, cli):
    Path("taken.yaml").write_text("mine")
    status, said = cli("new", *arguments)
    assert status == 2
    assert re.search(cause, said, re.DOTALL), said
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"taken.yaml": "mine"}


@pytest.mark.parametrize("name", ["term", "method", "none"])
def test_a_new_class_hides_no_name_of_its_template(name):
    code, _ = gcdbench.new_component("method", name)
    assert f"class My{name.title()}(Method)" in code.read_text()


def run_example(file, name, out, kind="method", **changes):
    assert_contract(name, plugins=EXAMPLES / file)
    outcome = gcdbench.run(tiny_config(**{kind: name}, **changes), out)
    assert not outcome.failures
    return outcome.records


@pytest.mark.slow
def test_a_mean_teacher_is_evaluated_beside_its_student(out):
    axes = {"evaluator.embedding": ["features", "teacher"], "method.teacher_momentum": [0, 0.9]}
    records = run_example("mean_teacher.py", "mean-teacher", out, evaluator="kmeans", grid=axes)
    at_once, lagging = (stored(out, record, "outputs") for record in records[2:])
    torch.testing.assert_close(at_once["teacher"], at_once["features"])
    assert (lagging["teacher"] - lagging["features"]).abs().max() > 0.01
    assert [record.spec["evaluator"]["embedding"] for record in records[2:]] == ["teacher"] * 2


@pytest.mark.slow
def test_a_loss_on_patch_tokens_trains_them(out):
    axes = {"method.patch_weight": [0, 20]}
    without, strong = run_example("patch_loss.py", "patch-match", out, ffn="consensus", grid=axes)
    assert strong.history[-1]["patches"] < without.history[-1]["patches"]


@pytest.mark.slow
def test_weak_and_strong_views_each_get_a_bank(out):
    (record,) = run_example("weak_strong.py", "weak-strong", out, method__threshold=0)
    assert_contract("strong")
    assert record.history[0]["fixmatch"] > 0
    assert {entry.about.split()[0] for entry in gcdbench.list_cache()} == {"centre", "crop", "strong"}


@pytest.mark.slow
def test_a_top_2_ffn_adds_its_balance_loss(out):
    (record,) = run_example("top2_ffn.py", "top2", out, kind="ffn", ffn__balance_weight=1)
    assert record.history[0]["ffn_loss"] > 1.9  # about 1 for each of the two blocks
    assert sum(record.history[0]["load[-1]"]) == pytest.approx(1)


IDEAS = {
    "memory_bank.py": ["memory-bank"],
    "simplex_targets.py": ["simplex-targets"],
    "replaced_term.py": ["sharp-targets"],
    "pooled_parts.py": ["pooled-parts"],
    "prompt_hooks.py": ["prompt-hooks"],
    "token_pruning.py": ["token-pruning"],
    "domain_means.py": ["domain-means"],
    "second_stage.py": ["simgcd-again", "selex-then-simgcd"],
}


@pytest.mark.slow
@pytest.mark.parametrize("file", IDEAS)
def test_each_kind_of_idea_takes_at_most_30_lines_and_passes_its_checks(file, monkeypatch):
    monkeypatch.setattr(training, "_built_ins", {"ffn": ["consensus"], "method": ["cms"]}.get)
    assert len((EXAMPLES / file).read_text().splitlines()) <= 30
    for name in IDEAS[file]:
        assert_contract(name, plugins=EXAMPLES / file)


def test_the_add_on_guides_example_never_waits_for_the_device(out):
    save_files("docs/guides/addon.md")
    gcdbench.load_plugins("ours.py")
    trainer = tiny_trainer(out, addons=["ours"])
    batch = next(trainer.batches(0))
    logs, _ = Recordings().capture(lambda: trainer.step(batch))  # which refuses a step that would wait
    assert logs["ours/uniformity"] < 0

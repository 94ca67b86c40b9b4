"""An edit repeats the stages that it can affect and no others, unless the user keeps their results."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import gcdbench
from gcdbench.core import registry
from gcdbench.core.code import COMPUTING, COMPUTING_NOTHING, PackageCode
from gcdbench.core.settings import within
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.training import Training
from gcdbench.extend import SimGCD
from gcdbench.store.records import OutputFolder, TrainingRecord
from support import METHODS, ROOT, last_event, tiny_config, tiny_run
from trees import encoded, noise, write

FEW = {"frozen", "gcd", "simgcd", "legogcd"}
RUNS = FEW | {"consensus", "lora"}
GRID = [{"method": sorted(FEW)}, {"method": "gcd", "ffn": "consensus"}, {"method": "gcd", "addons": "lora"}]


@pytest.fixture
def edit(monkeypatch):
    """Appends to a file in a copy of the package, whose source the keys then follow."""
    folder = Path(
        shutil.copytree(ROOT / "gcdbench", "gcdbench", ignore=shutil.ignore_patterns("__pycache__"))
    )

    def append(file, text="EDITED = True"):
        with (folder / file).open("a", encoding="utf-8") as source:
            source.write(f"\n{text}\n")
        monkeypatch.setattr(registry, "package_code", PackageCode(folder))

    return append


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
        ("data/augmentations/crop.py", RUNS, set()),
        ("data/datasets/digits.py", set(), RUNS),
        ("engine/train/loop.py", RUNS, set()),
        ("engine/stages/class_count.py", RUNS, set()),
        ("engine/stages/scoring.py", set(), RUNS),
        ("methods/cms.py", set(), set()),
        ("engine/nvidia.py", set(), set()),
        ("grid/planner.py", set(), set()),
        ("report/page.py", set(), set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_repeats_just_what_depends_on_it(file, retrained, only_rescored, edit):
    before = keys()
    edit(file)
    after = keys()
    assert {name for name in RUNS if before[name][1] != after[name][1]} == retrained
    assert {name for name in RUNS if before[name][0] != after[name][0]} == retrained | only_rescored


def test_comments_and_docstrings_change_no_key(edit):
    before = keys()
    edit("components/losses.py", '# A comment.\n"""A docstring."""')
    assert keys() == before


def test_an_edit_to_a_method_or_the_loop_keeps_the_bank(edit, out):
    def bank():
        return {stage.key for stage in tiny_run(out).training.needs}

    before = bank()
    edit("methods/simgcd.py"), edit("engine/train/loop.py")
    assert bank() == before
    edit("components/network/prefix.py")
    assert not bank() & before


def test_a_plugin_depends_on_the_built_ins_that_it_uses(edit):
    gcdbench.load_plugins(gcdbench.new_component("method", "mine")[0])
    found = [registry.code_of([], [("method", "mine")])]
    for file in ("methods/simgcd.py", "components/heads.py", "components/losses.py"):
        edit(file)
        found.append(registry.code_of([], [("method", "mine")]))
    assert found[0] == found[1] != found[2] != found[3]


def modules_run_by(work):
    """The modules of the package in which `work` calls a function, on any thread."""
    called = set()

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_name != "<module>":
            called.add(frame.f_globals.get("__name__", ""))

    sys.setprofile(note), threading.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None), threading.setprofile(None)
    return {name for name in called if name.startswith("gcdbench.")}


ONE_EPOCH = {"training__epochs": 1, "training__batch_size": 40, "dataset__images_per_class": 4}
CASES = [
    *({"method": name} for name in METHODS),
    {"method": "frozen", "evaluator": "ss-kmeans", "num_classes": "estimate", "estimator": "silhouette"},
    {"method": "cms", "num_classes": "estimate", "training__views": "live", "augmentation": "color-jitter"},
    {"ffn": "consensus", "ffn__init": "fitted", "num_classes": "estimate", "estimator__max_classes": 7},
    {"ffn": "moe", "addons": ["bia", "eagc", "lora"], "addons__eagc__reference_epochs": 1},
    {"method": "happy", "continual__stages": 1, "continual__epochs": 1, "training__batch_size": 8},
]
STORING_AND_READING_SETTINGS = ["gcdbench.core", "gcdbench.config", "gcdbench.store"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", CASES, ids=lambda changes: "-".join(map(str, changes.values())))
def test_a_stages_code_covers_every_module_that_it_really_runs(changes, out):
    for stage in list(tiny_run(out, **ONE_EPOCH | changes).missing(set())):
        stage.result.parent.mkdir(parents=True, exist_ok=True)
        called = modules_run_by(lambda stage=stage: stage.make(unwatched))
        assert type(stage).__module__ in called
        left_out = called - stage.code.keys()
        assert {name for name in left_out if within(name, COMPUTING)} <= set(COMPUTING_NOTHING), stage.kind
        assert all(within(name, [*COMPUTING_NOTHING, *STORING_AND_READING_SETTINGS]) for name in left_out)


@pytest.mark.slow
def test_a_new_file_among_the_methods_is_found_and_keyed_by_its_code(edit):
    edit(
        "methods/new.py", "from gcdbench.extend import *\n@register('method', 'new')\nclass New(SimGCD): ..."
    )
    script = "from gcdbench.core.registry import code_of; print(*code_of([], [('method', 'new')]))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"gcdbench.methods.new", "gcdbench.methods.simgcd"} <= set(result.stdout.split())


@pytest.fixture
def trainings(monkeypatch):
    made, make = [], Training.make
    monkeypatch.setattr(Training, "make", lambda self, p: made.append(self.spec.method.name) or make(self, p))
    return made


def test_the_plan_counts_the_runs_that_differ_only_in_code_and_names_the_modules(edit, out):
    config = tiny_config(grid={"method": ["simgcd", "legogcd", "frozen"]})
    gcdbench.run(config, out)
    edit("methods/legogcd.py"), edit("components/evaluators/classifier.py")
    (warning,) = gcdbench.plan(config, out).warnings
    for part in (
        "2 finished",
        "methods.legogcd",
        "evaluators.classifier",
        "1 will be trained",
        "--keep-results",
    ):
        assert part in warning
    assert "methods.simgcd" not in warning
    assert not gcdbench.plan(config | {"training.lr": 0.01, "grid": {}}, out).warnings


@pytest.mark.parametrize("switch", ["option", "variable"])
def test_keep_results_takes_them_as_done_and_the_row_says_so(switch, edit, trainings, cli, out, monkeypatch):
    (first,) = gcdbench.run(tiny_config(), out).records
    edit("methods/simgcd.py")
    monkeypatch.setenv("GCDBENCH_IGNORE_EDITS", "1" if switch == "variable" else "")
    file = write("c.yaml", json.dumps(tiny_config(seeds=[0, 1])))
    assert cli("run", file, "--out", out, *["--keep-results"] * (switch == "option"))[0] == 0
    assert trainings == ["simgcd"] * 2
    (row,) = gcdbench.leaderboard(out).to_dict("records")
    assert (row["seeds"], row["kept_seeds"]) == (2, 1)
    assert first.hash in {run.hash for run in gcdbench.status(out) if run.state == "done"}

    monkeypatch.delenv("GCDBENCH_IGNORE_EDITS")
    assert [run.done for run in gcdbench.plan(file, out).runs] == [False, True]


def test_a_kept_training_serves_a_new_evaluator_and_a_child_in_another_process_too(edit, trainings, out):
    live = {"training__views": "live"}
    (first,) = gcdbench.run(tiny_config(**live), out).records
    edit("engine/train/loop.py")
    config = tiny_config(**live, grid=[{"evaluator": "kmeans"}, {"method": "sptnet"}])
    plan = gcdbench.plan(config, out, keep_results=True)
    assert [run.kept for run in plan.runs] == [True, True]
    assert [last_event(task).state for task in plan.tasks] == ["done", "done"]
    rescored, child = gcdbench.run(config, out, keep_results=True).records
    assert (trainings, rescored.training) == (["simgcd", "sptnet"], first.training)
    loop = "gcdbench.engine.train.loop"
    assert rescored.code[loop] == child.code[loop] == first.code[loop]
    assert [run.done for run in gcdbench.plan(config, out).runs] == [False, False]


def test_a_new_parameter_keeps_the_runs_that_have_its_default(trainings, out):
    text = "from gcdbench.extend import *\n@register('method', 'mine')\nclass Mine(SimGCD):\n    pass\n"
    gcdbench.load_plugins(write("mine.py", text))
    (first,) = gcdbench.run(tiny_config(method="mine"), out).records
    write("mine.py", text + "    class Params(SimGCD.Params):\n        weight: float = 0.0\n")
    grid = [{"method.weight": [0.0, 1.0]}, {"addons": ["bia"]}, {"evaluator": "kmeans"}]
    outcome = gcdbench.run(tiny_config(method="mine", grid=grid), out, keep_results=True)
    assert [record.training == first.training for record in outcome.records] == [True, False, False, True]
    assert (outcome.records[0], len(trainings), len(outcome.leaderboard)) == (first, 3, 4)


def test_a_training_that_read_other_groups_is_not_kept(register, trainings, out):
    register("method", "grouped")(type("Grouped", (SimGCD,), {"uses_groups": True}))
    for n in range(16):
        write(f"{n}.png", encoded(noise(n)))
    write("all.csv", "path,label,a,b\n" + "".join(f"{n}.png,c{n % 4},{n % 2},{n // 8}\n" for n in range(16)))
    for column in "ab":
        data = {"dataset": "table", "dataset__root": "all.csv", "dataset__group_column": column}
        assert not gcdbench.run(tiny_config(method="grouped", **data), out, keep_results=True).failures
    assert len(trainings) == 2


def test_a_named_parent_serves_whichever_code_made_it(edit, trainings, out):
    (parent,) = gcdbench.run(tiny_config(training__views="live"), "parents").records
    edit("methods/simgcd.py")
    config = tiny_config(method="sptnet", method__parent__run=f"parents/runs/{parent.hash}")
    assert (len(gcdbench.run(config, out).records), trainings) == (1, ["simgcd", "sptnet"])


def test_keep_results_takes_the_runs_of_a_release_and_of_its_plugin(trainings):
    folder = Path(shutil.copytree(ROOT / "tests/stored/format-2-release", "released"))
    gcdbench.load_plugins(folder / "plugin.py")
    records = [gcdbench.RunRecord.read(path) for path in OutputFolder(folder).records()]
    specs = [gcdbench.RunSpec.from_record(record.spec) for record in records]
    assert any(
        f"{len(specs)} finished" in each and "0.1.0" in each for each in gcdbench.plan(specs, folder).warnings
    )
    outcome = gcdbench.run(specs, folder, keep_results=True)
    assert (outcome.records, trainings) == (records, [])


def test_the_output_folder_keeps_each_version_of_a_plugin_that_it_ran(out, monkeypatch):
    text = (
        "from gcdbench.extend import *\nimport helper\n@register('method', 'mine')\nclass Mine(SimGCD): ..."
    )
    write("mine.py", text)
    digests = []
    for value in (1, 2):
        write("helper.py", f"VALUE = {value}")
        gcdbench.load_plugins("mine.py")
        digests += [
            each.code["method mine"] for each in gcdbench.run(tiny_config(method="mine"), out).records
        ]
    for value, digest in enumerate(digests, start=1):
        kept = {path.name: path.read_text() for path in (out / "plugins" / f"method-mine-{digest}").iterdir()}
        assert kept == {"mine.py": text, "helper.py": f"VALUE = {value}"}


@pytest.mark.parametrize("cause", ["weights are asked for", "it was deleted"])
def test_a_training_that_is_made_again_is_scored_again(cause, out, monkeypatch):
    config = tiny_config(method="gcd", num_classes="estimate", estimator__max_classes=8, evaluator="kmeans")
    (first,) = gcdbench.run(config | {"training.keep_weights": False}, out).records
    if cause == "it was deleted":
        shutil.rmtree(out / "trainings")
        config |= {"grid": {"evaluator": ["kmeans", "ss-kmeans"]}}
    # As on a GPU, the second training ends elsewhere.
    monkeypatch.setattr("gcdbench.engine.train.loop.Trainer.train", lambda self, *_: [])
    second = gcdbench.run(config, out).records[0]
    stored = TrainingRecord.read(OutputFolder(out).training_record(first.training))
    assert (second.hash, second.history) == (first.hash, [])
    assert first.made_from != second.made_from == stored.files["outputs.safetensors"]
    assert [json.loads(path.read_text())["made_from"] for path in out.glob("estimates/*.json")] == [
        second.made_from
    ]
    assert not gcdbench.plan(config, out).tasks

"""What the planner builds, forecasts and refuses."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.engine.stages import chain
from gcdbench.engine.stages.training import Training
from gcdbench.results.plans import plans_of
from gcdbench.store.records import OutputFolder, TrainingRecord
from support import tiny_config
from trees import write

UPSTREAM_ADDON = Path(__file__).with_name("upstream_addon.py")


@pytest.fixture
def calls(monkeypatch):
    counts, load_split, build = Counter(), chain.load_split, Training.__init__
    monkeypatch.setattr(chain, "load_split", lambda *a, **k: counts.update(["split"]) or load_split(*a, **k))
    monkeypatch.setattr(Training, "__init__", lambda *a: counts.update(["training"]) or build(*a))
    return counts


def test_a_run_is_bound_once_and_its_split_is_loaded_once(calls, out):
    assert len(gcdbench.run(tiny_config(ffn="consensus", seeds=[0, 1]), out).records) == 2
    assert calls == {"split": 1, "training": 2}


def test_both_phases_of_select_share_one_split(calls, out):
    config = tiny_config(training__epochs=1, grid={"training.lr": [0.1, 0.01]}, select="validation")
    assert len(gcdbench.run(config, out).records) == 1
    assert calls["split"] == 1


def test_shared_stages_of_any_kind_are_planned_once_and_before_what_needs_them(cli, out):
    config = tiny_config(ffn="consensus", ffn__init="fitted", seeds=[0, 1], addons=["centred"])
    tasks = gcdbench.plan(config, out, plugins=UPSTREAM_ADDON).tasks
    shared = Counter(task.kind for task in tasks if task.shared)
    assert shared == {"bank": 4, "primitives": 2, "fit": 2, "centre": 1}  # one for each seed, or one for all
    done = set()
    for task in tasks:
        for key, stage in task.stages.items():
            assert done.issuperset(stage.needs)
            done.add(key)
    printed = cli("run", write("c.yaml", json.dumps(config)), "--plugin", UPSTREAM_ADDON, "--dry-run")[1]
    assert all(f"{kind}: {count}" in printed for kind, count in shared.items())


def test_a_record_has_its_peak_memory_and_the_time_of_each_kind_of_shared_stage(out):
    config = tiny_config(ffn="consensus", addons=["centred"])
    (record,) = gcdbench.run(config, out, plugins=UPSTREAM_ADDON).records
    for kind in ("bank", "masks", "primitives", "centre"):
        assert record.timings[kind] > 0
    training = TrainingRecord.read(OutputFolder(out).training_record(record.training))
    assert 10**8 < training.peak_memory["main"] < 10**11
    about = [
        entry.about.split()[0] for entry in gcdbench.list_cache() if entry.folder.parent.name == "centre"
    ]
    assert about == ["centre"]


def test_the_plan_says_that_every_row_got_two_blocks_and_that_one_block_has_no_primitives(cli):
    config = tiny_config(grid={"ffn": ["standard", "consensus"]})
    del config["backbone.trained_blocks"]
    file = write("c.yaml", json.dumps(config))
    printed = cli("run", file, "--dry-run")[1]
    assert ("trains at least two" in printed, "no primitives" in printed) == (True, False)
    printed = cli("run", file, "--dry-run", "--set", "backbone.trained_blocks=1")[1]
    assert ("trains at least two" in printed, "no primitives" in printed) == (False, True)


def test_the_configs_baseline_is_stored_with_the_plan(out):
    gcdbench.run(tiny_config(method="frozen", baseline={"method": "frozen"}), out)
    assert [plan.baseline for plan in plans_of(OutputFolder(out))] == [["method=frozen"]]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("keep_weights", [True, False])
def test_the_forecast_of_the_output_folder_is_near_its_real_size(keep_weights, out):
    config = tiny_config(method__hidden_width=512, training__keep_weights=keep_weights)
    forecast = gcdbench.plan(config, out).output_bytes
    gcdbench.run(config, out)
    assert bool(list(out.rglob("weights.safetensors"))) == keep_weights
    # The rest is a few kilobytes of plans, curves and the leaderboard.
    assert forecast == pytest.approx(size_of(out / "trainings") + size_of(out / "runs"), rel=0.1, abs=10_000)
    assert gcdbench.plan(config, out).output_bytes == 0


def test_a_grid_that_cannot_fit_is_refused_before_it_trains(out, monkeypatch):
    config = tiny_config(method__hidden_width=512, seeds=[0, 1])
    plan = gcdbench.plan(config, out)
    # Either would fit, but they share one disk.
    free = plan.output_bytes + plan.cache_bytes - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    with pytest.raises(InputError, match=r"--out: the runs will keep about .* MB.*training\.keep_weights"):
        gcdbench.run(config, out)
    assert not out.exists()
    assert gcdbench.plan(config, out, overrides=["training.keep_weights=false"]).tasks


def test_weights_that_were_not_kept_are_made_again_when_they_are_asked_for(out):
    (first,) = gcdbench.run(tiny_config(training__keep_weights=False), out).records
    assert not gcdbench.plan(tiny_config(training__keep_weights=False), out).tasks
    assert (
        "1 of the trainings of finished runs will be repeated"
        in gcdbench.plan(tiny_config(), out).warnings[0]
    )
    assert gcdbench.run(tiny_config(), out).records == [first]
    assert (out / "trainings" / first.training / "weights.safetensors").exists()


@pytest.mark.parametrize("axis", [{"method": ["simgcd", "sptnet"]}, {"held_out": [False, True]}], ids=str)
def test_weights_that_another_stage_reads_are_kept_and_trained_once(axis, fake_cub, out, monkeypatch):
    made, make = [], Training.make
    monkeypatch.setattr(
        Training, "make", lambda self, progress: made.append(self.key) or make(self, progress)
    )
    data = {"dataset": "cub", "dataset__root": fake_cub, "dataset__known_classes": 2}
    config = tiny_config(**data, training__views="live", training__keep_weights=False, grid=axis)
    outcome = gcdbench.run(config | {"training.epochs": 1, "training.batch_size": 8}, out)
    assert (outcome.failures, len(outcome.records)) == ({}, 2)
    assert sorted(made) == sorted({record.training for record in outcome.records})
    assert [path.parent.name for path in out.rglob("weights.safetensors")] == [outcome.records[0].training]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training__views": 10**8}, "over the limit of 1,000"),
        ({"training__epochs": 10**9}, "nearest valid value is 1000000"),
        ({"training__batch_size": 10**9}, "nearest valid value is 65536"),
        ({"grid": {"training.bank_seed": [0, 1, 2, 3]}}, "more than 10 token bank views"),
        (
            {"grid": {"training.lr": list(range(1, 102))}, "select": {"seeds": list(range(1000))}},
            "101,000 validation runs, over the limit of 100,000",
        ),
    ],
    ids=["views", "epochs", "batch", "arrays", "validation runs"],
)
def test_every_count_that_sizes_a_plan_has_a_limit(changes, message, out, monkeypatch):
    monkeypatch.setattr(chain, "MOST_SHARED_STAGES", 10)
    with pytest.raises(InputError, match=message):
        gcdbench.plan(tiny_config(**changes), out)

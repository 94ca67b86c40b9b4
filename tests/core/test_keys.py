"""A finished stage is neither reused for other maths nor needlessly repeated."""

import json
import shutil

import pytest
import torch
from PIL import Image

import gcdbench
from gcdbench import InputError, RunRecord, RunSpec, TrainingError
from gcdbench.core import registry
from gcdbench.data.images import Picture
from gcdbench.store.records import FORMAT
from support import METHODS, Tiny, last_event, make, tiny_config, tiny_run

STAGES = ["bank", "primitives", "training", "run"]


def keys(out, **changes):
    run = tiny_run(out, **{"ffn": "consensus"} | changes)
    training = run.training
    return [training.source.banks[0][0].key, training.upstream[0].key, training.key, run.key]


def changed(before, after):
    return [stage for stage, old, new in zip(STAGES, before, after, strict=True) if old != new]


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"training__eval_every": 1}, []),
        ({"ffn__r": 0.5, "ffn__eta": 0.5, "evaluator": "classifier"}, []),
        ({"evaluator": "kmeans"}, STAGES[3:]),
        ({"seed": 1}, STAGES[1:]),
        ({"ffn__r": 0.25}, STAGES[2:]),
        ({"method__entropy_weight": 3}, STAGES[2:]),
        ({"training__views": 4}, STAGES[2:]),
        ({"dataset__known_classes": 3}, STAGES[2:]),
        ({"ffn__K": 4}, STAGES[1:]),
        ({"ffn__primitives__seed": 1}, STAGES[1:]),
        ({"training__bank_seed": 1}, ["bank", "training", "run"]),
        ({"augmentation__flip": True}, ["bank", "training", "run"]),
        ({"training__precision": "bf16"}, STAGES),
        ({"backbone__image_size": 20}, STAGES),
        ({"backbone__trained_blocks": 3}, STAGES),
        ({"dataset__images_per_class": 9}, STAGES),
    ],
    ids=str,
)
def test_a_setting_changes_the_keys_of_just_the_stages_that_it_affects(changes, stages, out):
    assert changed(keys(out), keys(out, **changes)) == stages


def test_versions_and_weights_enter_the_keys(out, monkeypatch):
    before = keys(out)
    monkeypatch.setattr(registry.get("method", "simgcd"), "version", 2)
    assert changed(before, keys(out)) == STAGES[2:]
    monkeypatch.setattr(Tiny, "fingerprint", lambda self: "retrained")
    assert changed(before, keys(out)) == STAGES


def test_a_whole_number_and_its_float_are_one_setting(out):
    assert keys(out, ffn__eta=1) == keys(out, ffn__eta=1.0)


def cub_config(root):
    return tiny_config(dataset="cub", dataset__root=root, dataset__known_classes=2)


def test_moved_data_and_results_are_still_done_but_a_changed_image_is_not(fake_cub, tmp_path):
    gcdbench.run(cub_config(fake_cub), tmp_path / "out")
    root, out = (
        shutil.move(fake_cub, tmp_path / "moved data"),
        shutil.move(tmp_path / "out", tmp_path / "moved"),
    )
    assert not gcdbench.plan(cub_config(root), out, overrides=["training.eval_every=1"]).tasks

    Image.new("RGB", (20, 20)).save(root / "images/001.Bird/8.jpg")
    assert [task.kind for task in gcdbench.plan(cub_config(root), out).tasks] == ["bank"] * 4 + ["training"]


def test_an_image_that_changes_after_planning_fails_the_task(fake_cub, out):
    task = gcdbench.plan(cub_config(fake_cub), out).tasks[0]
    Image.new("RGB", (20, 20)).save(fake_cub / "images/001.Bird/8.jpg")
    assert "changed after the grid started" in last_event(task).note


def test_an_image_that_changes_while_a_bank_is_made_is_not_stored(fake_cub, out):
    view = tiny_run(
        out, dataset="cub", dataset__root=fake_cub, dataset__known_classes=2
    ).training.source.centre
    Image.new("RGB", (20, 20)).save(fake_cub / "images/001.Bird/8.jpg")
    with pytest.raises(TrainingError, match=r"8\.jpg changed after the grid started"):
        make(view)
    assert view.state() == "missing"


def test_a_run_copied_into_anothers_place_is_not_taken_for_it(out):
    first, second = gcdbench.run(tiny_config(seeds=[0, 1]), out).records
    shutil.copytree(out / "runs" / first.hash, out / "runs" / second.hash, dirs_exist_ok=True)
    assert [record.scores for record in gcdbench.run(tiny_config(seeds=[0, 1]), out).records] == [
        first.scores,
        second.scores,
    ]
    assert gcdbench.leaderboard(out)["seeds"][0] == 2


def test_a_failed_shared_stage_fails_what_needs_it_and_is_tried_again(fake_cub, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Picture, "open", lambda *_: 1 / 0)
        outcome = gcdbench.run(cub_config(fake_cub), out)
    assert "ZeroDivisionError" in outcome.failures["token bank, centre crops"]
    assert outcome.failures["simgcd standard"].startswith(
        "It needs 'token bank, centre crops', which failed. See "
    )
    assert not list(out.parent.rglob("*.partial"))
    assert len(gcdbench.run(cub_config(fake_cub), out).records) == 1


def test_a_second_call_runs_only_what_is_missing(out, tmp_path):
    first = gcdbench.run(tiny_config(seeds=[0, 1]), out)
    written = {
        path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.suffix in (".json", ".npy")
    }
    config = tiny_config(seeds=[0, 1, 2])
    assert [task.label for task in gcdbench.plan(config, out).tasks] == ["simgcd standard seed=2"]
    assert gcdbench.run(config, out).records[:2] == first.records
    assert {path: path.stat().st_mtime_ns for path in written} == written

    shutil.rmtree(tmp_path / "cache")
    assert not gcdbench.plan(config, out).tasks


def test_what_a_killed_writer_left_is_removed_when_its_stage_is_made(out):
    view = tiny_run(out).training.source.centre
    view.result.parent.mkdir(parents=True)
    left = view.result.with_name(f".{view.result.name}.1234.partial")
    left.touch()
    make(view)
    assert view.result.exists()
    assert not left.exists()


def test_evaluators_share_a_training_and_frozen_seeds_share_theirs(out):
    grid = [{"evaluator": ["classifier", "kmeans", "ss-kmeans"]}, {"method": "frozen", "seeds": [0, 1]}]
    records = gcdbench.run(tiny_config(grid=grid), out).records
    assert (len(records), len({record.training for record in records})) == (5, 2)
    assert len(list((out / "trainings").iterdir())) == 2


def test_a_record_holds_the_resolved_spec_which_names_the_same_run(out):
    (record,) = gcdbench.run(tiny_config(ffn="consensus", training__precision="auto"), out).records
    stored = json.loads((out / "runs" / record.hash / "record.json").read_text())
    assert stored["format"] == FORMAT
    assert stored["counts"] == {
        "labelled": 20,
        "unlabelled": 60,
        "scored": 60,
        "known_classes": 5,
        "classes": 10,
    }
    assert stored["spec"]["training"]["precision"] in ("float32", "bf16")
    assert stored["libraries"]["torch"] in torch.__version__
    assert RunSpec.parse(stored["spec"]).ffn.primitives.iterations == 3
    config = stored["spec"]
    config["seeds"] = [config.pop("seed")]
    assert [(run.hash, run.done) for run in gcdbench.plan(config, out).runs] == [(record.hash, True)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_stored_training_holds_all_that_prediction_needs_but_the_backbone(method, out, tmp_path):
    run = tiny_run(out, method=method, ffn="consensus", training__views="live")
    make(run)
    shutil.rmtree(tmp_path / "cache")
    outputs = run.training.trained_model().embed(
        80, lambda batches: map(run.training.source.centre_crops, batches)
    )
    torch.testing.assert_close(outputs, run.training.outputs())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 99}', "has format 99.*Upgrade"),
        ('{"format": 1', "is damaged"),
        ('{"format": 1}', "is damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused_by_name(text, message, tmp_path):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(InputError, match=rf"record\.json {message}"):
        RunRecord.read(tmp_path / "record.json")

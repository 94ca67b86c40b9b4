"""Checkpoints, damaged files and a full disk."""

import json
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gcdbench
from gcdbench import InputError
from gcdbench.api.watcher import Watcher
from gcdbench.engine import checkpoints
from gcdbench.engine.train.loop import Trainer
from gcdbench.store import integrity
from support import METHODS, tiny_config


@pytest.fixture(autouse=True)
def always_save(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(checkpoints, "_WORK_PER_SAVING", 0)


class Notes(Watcher):
    def __init__(self):
        self.notes = []

    def happened(self, event):
        self.notes += [event.note] * bool(event.note)


@contextmanager
def stopping_after_a_checkpoint(monkeypatch, folder=""):
    save = checkpoints.Checkpoints.save_if_due

    def save_and_stop(self, state):
        save(self, state)
        if folder in str(self.path):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "save_if_due", save_and_stop)
        yield


def stop_at(folder, config, out, monkeypatch):
    with stopping_after_a_checkpoint(monkeypatch, f"/{folder}/"), pytest.raises(KeyboardInterrupt):
        gcdbench.run(config, out)


def contents(top):
    """Every array, weight, assignment and history, and all of the leaderboard but its wall time."""

    def read(path):
        if path.name == "leaderboard.csv":
            return pd.read_csv(path, dtype=str).drop(columns="seconds").to_csv()
        return json.loads(path.read_text())["history"] if path.name == "record.json" else path.read_bytes()

    files = {path.relative_to(top): path for path in top.rglob("*") if path.is_file()}
    return {
        name: read(path)
        for name, path in files.items()
        if path.suffix in (".npy", ".safetensors", ".csv") or path.name == "record.json"
    }


@pytest.fixture(scope="module")
def contents_by_config():
    return {}


@pytest.fixture
def undisturbed(contents_by_config, tmp_path, monkeypatch):
    def run(config):
        if (key := repr(config)) not in contents_by_config:
            monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "calm/cache"))
            assert not gcdbench.run(config, "calm/out").failures
            contents_by_config[key] = contents(tmp_path / "calm")
        monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "rough/cache"))
        return contents_by_config[key]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_stopped_at_every_checkpoint_equals_an_undisturbed_one_bit_for_bit(
    method, undisturbed, monkeypatch
):
    config = tiny_config(method=method, ffn="consensus", training__epochs=3, training__eval_every=2)
    config["training.views"] = "live" if method == "sptnet" else 2
    expected, watcher, epochs, batches = undisturbed(config), Notes(), [], Trainer.batches
    monkeypatch.setattr(Trainer, "batches", lambda self, epoch: epochs.append(epoch) or batches(self, epoch))
    with stopping_after_a_checkpoint(monkeypatch):
        for _ in range(30):
            try:
                assert not gcdbench.run(config, "rough/out", _watcher=watcher).failures
                break
            except KeyboardInterrupt:
                continue
    assert contents(Path("rough")) == expected
    assert epochs == [0, 1, 2] * (2 if method == "sptnet" else 1)
    assert {"resumed after 64 images", "resumed after epoch 1", "resumed after epoch 3"} <= set(watcher.notes)
    assert not list(Path("rough").rglob("*.checkpoint"))


def test_control_without_the_optimisers_state_the_run_differs(undisturbed, monkeypatch):
    expected = undisturbed(tiny_config())
    stop_at("trainings", tiny_config(), "rough/out", monkeypatch)
    monkeypatch.setattr("gcdbench.engine.train.optimisers.Optimisers.restore", lambda *_: None)
    gcdbench.run(tiny_config(), "rough/out")
    assert contents(Path("rough")) != expected


def test_curves_show_each_epoch_once_after_a_resume(out, monkeypatch):
    config = tiny_config(ffn="moe", training__epochs=3, training__eval_every=3)
    stop_at("trainings", config, out, monkeypatch)
    assert [(run.state, run.detail) for run in gcdbench.status(out)] == [
        ("missing", "will resume from a checkpoint")
    ]
    (record,) = gcdbench.run(config, out).records
    curves = EventAccumulator(str(out / "tensorboard" / f"simgcd-moe-seed0-{record.training}")).Reload()
    assert [(each.step, each.value) for each in curves.Scalars("loss")] == [
        (entry["epoch"], pytest.approx(entry["loss"])) for entry in record.history
    ]
    assert [each.value for each in curves.Scalars("accuracy/all")] == [pytest.approx(record.scores.all)]


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def alter(path):
    """Leaves a valid file of the same size."""
    content = bytearray(path.read_bytes())
    place = (
        content.rindex(b'"all": ') + 7
        if b'"all": ' in content
        else len(content) - (6 if path.suffix == ".json" else 2)
    )
    content[place] = ord("1") if content[place] != ord("1") else ord("2")
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [pytest.param(cut, marks=pytest.mark.slow), alter])
@pytest.mark.parametrize(
    "pattern",
    [
        "cache/banks/*/view-1.npy",
        "cache/banks/*/view-1.json",
        "cache/primitives/*/weights.safetensors",
        "cache/primitives/*/masks-*-1.npy",
        "out/trainings/*/weights.safetensors",
        "out/runs/*/record.json",
        "out/runs/*/assignments.csv",
    ],
)
@pytest.mark.slow
def test_a_damaged_result_is_noticed_set_aside_and_rebuilt(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_BYTES_WORTH_A_STAMP", 0)
    config, watcher = tiny_config(ffn="consensus", training__epochs=1), Notes()
    gcdbench.run(config, "out")
    expected, (path,) = contents(tmp_path), tmp_path.glob(pattern)
    damage(path)
    damaged = path.read_bytes()
    # What is in the cache matters only once a run needs it.
    outcome = gcdbench.run(config, "other" if pattern.startswith("cache") else "out", _watcher=watcher)
    assert (len(outcome.records), len(watcher.notes)) == (1, 1)
    assert "was damaged" in watcher.notes[0]
    assert Path(f"{path}.damaged").read_bytes() == damaged
    assert contents(tmp_path).items() >= expected.items()


@pytest.mark.parametrize("damage", [cut, alter])
@pytest.mark.parametrize(
    ("folder", "pattern"), [("trainings", "*.checkpoint"), ("primitives", "*.checkpoint"), ("banks", "*.npy")]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside_and_its_stage_starts_again(
    folder, pattern, damage, undisturbed, monkeypatch
):
    config, watcher = tiny_config(ffn="consensus"), Notes()
    expected = undisturbed(config)
    stop_at(folder, config, "rough/out", monkeypatch)
    (path,) = Path("rough").glob(f"*/{folder}/*/{pattern}")
    damage(path)
    gcdbench.run(config, "rough/out", _watcher=watcher)
    assert ["was damaged" in note for note in watcher.notes] == [True]
    assert len(list(Path("rough").rglob("*.checkpoint.damaged"))) == 1
    assert contents(Path("rough")) == expected


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 9)
        stop_at("trainings", tiny_config(), out, monkeypatch)
    assert "training.checkpoint has format 9" in gcdbench.run(tiny_config(), out).failures["simgcd standard"]
    assert len(list(out.rglob("*.checkpoint"))) == 1


def test_an_unchanged_large_file_is_not_hashed_again(out, monkeypatch):
    monkeypatch.setattr(integrity, "_BYTES_WORTH_A_STAMP", 0)
    gcdbench.run(tiny_config(), out)
    monkeypatch.setattr(integrity, "file_digest", lambda path: pytest.fail(f"{path} was hashed"))
    assert len(gcdbench.plan(tiny_config(seeds=[0, 1]), out).tasks) == 1


def test_an_altered_record_is_in_no_leaderboard_and_predict_refuses_altered_weights(cli, out):
    first, second = gcdbench.run(tiny_config(seeds=[0, 1]), out).records
    alter(out / "runs" / first.hash / "record.json")
    status, printed = cli("leaderboard", out)
    assert status == 0
    assert "seeds 1 of 2" in printed
    assert f"{first.hash}/record.json is damaged, and was left out" in printed
    assert gcdbench.leaderboard(out)["all"][0] == round(second.scores.all, 2)
    alter(out / "trainings" / second.training / "weights.safetensors")
    Image.new("RGB", (16, 16)).save("new.png")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        gcdbench.predict(out / "runs" / second.hash, "new.png")


@pytest.mark.parametrize("limit", [20_000, 50_000], ids=["in a bank", "in a checkpoint"])
def test_a_full_disk_is_explained_and_damages_nothing(limit, undisturbed):
    config = tiny_config()
    expected, before = undisturbed(config), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write fails, as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        failures = gcdbench.run(config, "rough/out").failures
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert next(iter(failures.values())).startswith("The disk is full")
    assert not gcdbench.run(config, "rough/out").failures
    assert contents(Path("rough")) == expected
    assert not [*Path("rough").rglob("*.partial"), *Path("rough").rglob("*.damaged")]

"""What the last stage of a run checks and writes, and `gcdbench score`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import gcdbench
from gcdbench.extend import Evaluator, SimGCD
from gcdbench.report.classes import ClassResults
from support import tiny_config

FROZEN = tiny_config(method="frozen", evaluator="ss-kmeans")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda found: found + 0.5, "the value 0.5"),
        (lambda found: found * torch.nan, "the value nan"),
        (lambda found: found - 1, "the value -1"),
        (lambda found: found + 1, "the value 10"),
        (lambda found: found[1:], "the shape (79,)"),
        (lambda found: found[:, None], "the shape (80, 1)"),
        (lambda found: None, "a value of type NoneType"),
    ],
)
def test_an_evaluators_output_is_checked(change, fault, register, out):
    @register("evaluator", "faulty")
    class Faulty(Evaluator):
        output = "features"

        def assign(self, rows, labels, clusters, random):
            return change(torch.arange(len(rows)) % clusters)

    outcome = gcdbench.run(FROZEN | {"evaluator.name": "faulty"}, out)
    (cause,) = outcome.failures.values()
    assert f"'faulty' returned {fault}" in cause
    assert not outcome.records


@pytest.fixture
def frozen(out):
    """A finished run, and its folder."""
    (record,) = gcdbench.run(FROZEN, out).records
    return record, out / "runs" / record.hash


def test_the_per_class_files_add_up_to_the_runs_scores(frozen):
    record, folder = frozen
    classes, confusion = (
        pd.read_csv(folder / "classes.csv"),
        pd.read_csv(folder / "confusion.csv", index_col=0),
    )
    sums = classes.groupby("subset")[["correct", "images"]].sum()
    assert (100 * sums["correct"] / sums["images"]).tolist() == pytest.approx(
        [record.scores.known, record.scores.novel]
    )
    assert classes["accuracy"].mean() == pytest.approx(record.metrics["balanced_all"], abs=0.01)
    scored = pd.read_csv(folder / "assignments.csv").query("label < 0")
    assert confusion.sum().to_dict() == scored["cluster"].astype(str).value_counts().to_dict()
    for each in classes.dropna().to_dict("records"):
        assert confusion.loc[each["class"], str(int(each["cluster"]))] == each["correct"]
    assert record.peak_memory["main"] > 10**6


@pytest.mark.slow
def test_the_confusion_matrix_has_the_matched_classes_on_its_diagonal(out):
    (record,) = gcdbench.run(FROZEN | {"num_classes": 6}, out).records
    results = ClassResults.read(record, out / "runs" / record.hash)
    drawn = list(results.plots())[1].figure.axes[0].images[0].get_array()
    matched = results.classes.query("cluster != ''")
    assert len(matched) <= 6
    assert drawn.diagonal()[: len(matched)].tolist() == pytest.approx(matched["accuracy"].tolist(), abs=0.01)


def test_a_record_names_the_methods_that_its_own_extends(register, out):
    register("method", "mine")(type("Mine", (SimGCD,), {"__doc__": "SimGCD by another name."}))
    (record,) = gcdbench.run(tiny_config(method="mine", training__epochs=1), out).records
    assert record.extends[0] == "simgcd"
    assert record.timings["bank"] > 0


def test_renamed_images_and_classes_get_their_present_names_without_a_new_training(out, tmp_path):
    random = np.random.default_rng(0)
    for name in (f"photos/{kind}/{number}.png" for kind in "abcd" for number in range(4)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(name)
    config = tiny_config(method="frozen", dataset="folder", dataset__root="photos")
    (before,) = gcdbench.run(config, out).records
    shutil.rmtree(out / "trainings")
    for old, new in (("a/0.png", "a/0, copy.png"), ("d", "d\rz")):
        Path("photos", old).rename(Path("photos", new))
    (after,), _ = gcdbench.run(config, out).records, gcdbench.run(config, "fresh")
    assert (after.hash, list(out.glob("trainings/*/*.json"))) == (before.hash, [])
    for name in after.files:
        assert (out / "runs" / after.hash / name).read_bytes() == Path(
            f"fresh/runs/{after.hash}/{name}"
        ).read_bytes()
    assert after.files != before.files
    assert not gcdbench.plan(config, out).tasks

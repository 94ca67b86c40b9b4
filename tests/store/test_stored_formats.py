"""Output folders that releases wrote, which every later one must open. Never change them: add a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

import gcdbench
from support import ROOT

STORED = ROOT / "tests" / "stored"
RELEASE = STORED / "format-2-release"


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_leaderboard_keeps_every_stored_row_and_column(name):
    gcdbench.leaderboard(STORED / name, out="now.csv")
    stored = pd.read_csv(STORED / name / "leaderboard.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[stored.columns], stored)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_weights_predict_the_stored_clusters(name):
    (path,) = (STORED / name).glob("runs/*/record.json")
    stored = pd.read_csv(path.with_name("assignments.csv")).query(
        "label < 0"
    )  # the rest were held to their class
    rows = stored["image"].str.removeprefix("digit-").astype(int)
    pixels = np.round(load_digits().images[rows] * 255 / 16).astype(np.uint8)
    np.savez("new.npz", images=pixels, filenames=list(stored["image"]))
    both = gcdbench.predict(STORED / name, "new.npz").assignments.merge(
        stored, left_on="path", right_on="image"
    )
    assert len(both) == 60
    assert (
        both.groupby(["cluster", "category"]).ngroups
        == both["cluster"].nunique()
        == both["category"].nunique()
        > 1
    )


def test_the_releases_folder_keeps_its_scores_and_pairs_and_gives_a_report():
    folder = Path(shutil.copytree(RELEASE, "out"))
    stored, now = pd.read_csv(folder / "leaderboard.csv"), gcdbench.leaderboard(folder)
    columns = ["method", "ffn", "seeds", "all", "known", "novel", "delta", "nmi"]
    pd.testing.assert_frame_equal(
        *(each.set_index("hashes")[columns].sort_index() for each in (now, stored)),
        check_dtype=False,
        check_index_type=False,
    )
    names = now.set_index("method")["name"]
    assert (names["sptnet"], names["simgcd-ours"]) == (
        "sptnet standard classifier",
        "simgcd-ours standard classifier",
    )
    gcdbench.leaderboard(folder, out="t.tex")
    assert r"\quad + Ours" in Path("t.tex").read_text()
    assert gcdbench.write_report(folder).omitted == ""


def test_a_grid_goes_on_in_the_releases_folder_with_its_results_kept():
    folder = Path(shutil.copytree(RELEASE, "out"))
    before = gcdbench.leaderboard(folder).set_index("method")
    changes = ["ffn=standard", "grid={method: [simgcd]}", "seeds=[0, 1]"]
    after = gcdbench.run(folder / "config.yaml", folder, overrides=changes, keep_results=True).leaderboard
    assert len(after) == len(before)
    (mixed,) = after.query("kept_seeds > 0").to_dict("records")
    assert (mixed["method"], mixed["seeds"], mixed["kept_seeds"]) == ("simgcd", 2, 1)
    assert after.set_index("method").loc["selex", ["rank", "warnings"]].tolist() == [1, "earlier-code"]


def test_every_run_of_the_release_predicts_its_stored_clusters():
    for path in RELEASE.glob("runs/*/assignments.csv"):
        stored = pd.read_csv(path).query("label < 0")
        pixels = load_digits().images[stored["image"].str.removeprefix("digit-").astype(int)]
        np.savez(
            "new.npz", images=np.round(pixels * 255 / 16).astype(np.uint8), filenames=list(stored["image"])
        )
        found = gcdbench.predict(path.parent, "new.npz", plugins=[RELEASE / "plugin.py"]).assignments
        both = found.merge(stored, left_on="path", right_on="image")
        # Balancing moves images away from their nearest centre, where a new image goes.
        if gcdbench.RunRecord.read(path.with_name("record.json")).spec["method"]["name"] != "selex":
            assert both.groupby(["cluster", "category"]).ngroups == both["cluster"].nunique()
        assert len(both) == len(stored)


def test_a_stored_grid_has_its_states():
    assert [run.state for run in gcdbench.status(STORED / "format-2")] == ["done", "failed", "missing"]


def test_every_stored_model_gives_the_releases_features():
    expected, found = load_file(RELEASE / "features.safetensors"), {}
    images = [
        Image.fromarray(np.round(each * 255 / 16).astype(np.uint8)) for each in load_digits().images[-4:]
    ]
    for run in (RELEASE / "runs").iterdir():
        model = gcdbench.load_model(run, plugins=[RELEASE / "plugin.py"])
        found |= {f"{run.name}.{name}": value for name, value in model(model.preprocess(images)).items()}
    torch.testing.assert_close(found, expected)


def test_an_old_identity_is_todays_identity_of_the_same_settings():
    gcdbench.load_plugins([RELEASE / "plugin.py"])
    for path in STORED.glob("**/runs/*/record.json"):
        record = gcdbench.RunRecord.read(path, history=False)
        stored = json.loads(path.read_text())["spec"]
        spec = gcdbench.RunSpec.from_record(record.spec)
        assert record.identity == spec.identity()
        assert gcdbench.RunSpec.from_record(stored).identity() == spec.identity()
        assert ("method simgcd-ours" in record.code) == (spec.method.name == "simgcd-ours")


@pytest.mark.parametrize("verb", ["leaderboard", "status", "run"])
def test_a_record_of_a_newer_format_is_refused_by_name_and_left_alone(verb, cli):
    (path,) = Path(shutil.copytree(STORED / "format-2", "out")).glob("runs/*/record.json")
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    status, printed = cli(verb, *["out/config.yaml", "--out"] * (verb == "run"), "out")
    assert (status, path.read_text()) == (2, newer)
    assert f"{path} has format 99" in printed

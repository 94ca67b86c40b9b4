"""Output folders that releases wrote, which every later one must open. Never change them: add a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import gcdbench
from support import ROOT

STORED = ROOT / "tests" / "stored"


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


def test_a_stored_grid_goes_on_from_its_records_and_its_checkpoint(cli):
    folder = Path(shutil.copytree(STORED / "format-2", "out"))
    assert [(run.state, run.detail[:24]) for run in gcdbench.status(folder)] == [
        ("done", ""),
        ("failed", "The loss is not finite i"),
        ("missing", "will resume from a check"),
    ]
    status, printed = cli("run", folder / "config.yaml", "--out", folder, "--set", "ffn.init=slice")
    assert (status, printed.splitlines()[0]) == (1, "3 runs: 1 done, 2 to run.")
    assert "resumed after epoch 1" in printed
    assert [run.state for run in gcdbench.status(folder)] == ["done", "failed", "done"]


@pytest.mark.parametrize("verb", ["leaderboard", "status", "run"])
def test_a_record_of_a_newer_format_is_refused_by_name_and_left_alone(verb, cli):
    (path,) = Path(shutil.copytree(STORED / "format-2", "out")).glob("runs/*/record.json")
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    status, printed = cli(verb, *["out/config.yaml", "--out"] * (verb == "run"), "out")
    assert (status, path.read_text()) == (2, newer)
    assert f"{path} has format 99" in printed

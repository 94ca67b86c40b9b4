"""`scripts/keep_records.py`."""

import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

import gcdbench
from gcdbench.store.records import OutputFolder
from support import ROOT, tiny_config

keep_records = runpy.run_path(str(ROOT / "scripts" / "keep_records.py"))["main"]


def test_only_a_finished_grid_is_kept_and_its_records_rebuild_its_leaderboard(out, capsys):
    config = tiny_config(training__epochs=1, seeds=[0, 1], baseline={"evaluator": "kmeans"})
    Path("study").write_text(yaml.safe_dump(config | {"grid": {"evaluator": ["kmeans", "classifier"]}}))
    whole = gcdbench.run("study", out)
    lost = OutputFolder(out).record(whole.records[0].hash).parent
    shutil.move(lost, "aside")
    with pytest.raises(SystemExit):
        keep_records(["study", str(out), "--into", "kept"])
    assert "lacks 1 of its runs" in capsys.readouterr().err

    shutil.move("aside", lost)
    keep_records(["study", str(out), "--into", "kept"])
    assert not any(gcdbench.RunRecord.read(path).history for path in Path("kept").rglob("record.json"))
    columns = ["name", "all", "baseline", "hashes"]
    pd.testing.assert_frame_equal(
        pd.read_csv("kept/study.csv")[columns].fillna(""),
        whole.leaderboard[columns].fillna(""),
        check_dtype=False,
    )


def test_no_path_of_this_machine_is_kept(fake_cub, out, tmp_path):
    config = tiny_config(method="frozen", dataset="cub", dataset__root="birds", dataset__known_classes=2)
    Path("birds.yaml").write_text(yaml.safe_dump(config))
    gcdbench.run("birds.yaml", out)
    keep_records(["birds.yaml", str(out), "--into", "kept"])
    files = list(Path("kept").rglob("*.json"))
    assert {path.parent.parent.name for path in files} == {"runs", "birds.yaml"}
    assert not any(str(tmp_path) in path.read_text() for path in files)


def test_each_dataset_of_a_grid_keeps_its_own_root(fake_cub, out):
    shutil.copytree(fake_cub / "images", "photos")
    datasets = [{"name": "cub", "root": "birds", "known_classes": 2}, {"name": "folder", "root": "photos"}]
    config = tiny_config(method="frozen", dataset="cub") | {"grid": {"dataset": datasets}}
    del config["dataset.name"]
    Path("both.yaml").write_text(yaml.safe_dump(config))
    gcdbench.run("both.yaml", out)
    keep_records(["both.yaml", str(out), "--into", "kept"])
    kept = [gcdbench.RunRecord.read(path).spec["dataset"] for path in Path("kept").rglob("record.json")]
    assert {each["name"]: Path(each["root"]).name for each in kept} == {"cub": "birds", "folder": "photos"}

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


@pytest.mark.slow
def test_a_partly_run_grid_goes_on_elsewhere_and_its_kept_records_stand_alone(out, tmp_path, capsys):
    config = tiny_config(dataset="digits", training__epochs=1, seeds=[0, 1], baseline={"ffn": "moe"})
    config |= {"grid": {"ffn": ["standard", "moe"], "training.lr": [0.1, 0.01]}, "select": {"seeds": 0}}
    Path("study").write_text(yaml.safe_dump(config))
    whole = gcdbench.run("study", out)
    shutil.rmtree(OutputFolder(out).record(whole.records[0].hash).parent)

    with pytest.raises(SystemExit):
        keep_records(["study", str(out), "--into", "kept"])
    assert "1 of 4 runs are not done" in capsys.readouterr().err
    keep_records(["study", str(out), "--into", "kept", "--unfinished"])
    shutil.rmtree(out)
    shutil.rmtree(tmp_path / "cache")
    elsewhere = shutil.copytree("kept/unfinished/study", "elsewhere")
    assert [run.done for run in gcdbench.plan("study", elsewhere).runs] == [False, True, True, True]

    gcdbench.run("study", elsewhere)
    keep_records(["study", elsewhere, "--into", "kept"])
    assert not gcdbench.plan("study", "kept/study").tasks
    assert not Path("kept/unfinished/study").exists()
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

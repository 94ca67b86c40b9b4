"""The leaderboards in `leaderboards/` are what their configs and records say."""

import csv
from pathlib import Path

import pytest

import gcdbench
from gcdbench import RunRecord, RunSpec
from gcdbench.config.grid import GridSpec
from gcdbench.records import OutputFolder
from gcdbench.spec import spec_key
from support import ROOT

KEPT = [OutputFolder(path.parent) for path in sorted(ROOT.glob("leaderboards/*/runs"))]
each_kept_folder = pytest.mark.parametrize("folder", KEPT, ids=lambda folder: folder.root.name)


def key(values):
    """All were measured where `auto` is float32."""
    precision = values["training"]["precision"].replace("auto", "float32")
    return spec_key(RunSpec.parse(values | {"training": values["training"] | {"precision": precision}}))


def by_spec(folder):
    return {key(record.spec): record for record in map(RunRecord.read, folder.records())}


@each_kept_folder
def test_its_csv_is_rebuilt_from_its_records_which_hold_no_machines_path(folder):
    assert gcdbench.leaderboard(folder.root, out="rebuilt.csv").attrs["damaged"] == []
    assert Path("rebuilt.csv").read_text() == folder.root.with_suffix(".csv").read_text()
    assert not [path for path in folder.root.rglob("*.json") if '"/' in path.read_text()]


@each_kept_folder
def test_its_records_are_the_runs_of_its_config_and_under_select_the_winners_of_validation(folder):
    grid = GridSpec.load(folder.root.name)
    scores = {name: record.scores.all for name, record in by_spec(folder.validation).items()}
    winners = [spec for contest in grid.contests() for spec in contest.winner(scores)]
    assert set(by_spec(folder)) == {key(spec.model_dump()) for spec in winners or grid.runs()}


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("leaderboards/*.csv")) if not path.with_suffix("").exists()],
    ids=lambda path: path.name,
)
def test_a_csv_without_records_has_a_row_for_each_configuration_of_its_config(path):
    specs = gcdbench.make_specs(path.stem)
    with path.open() as file:
        rows = list(csv.DictReader(file))
    listed = [(row["method"], row["ffn"], row["evaluator"]) for row in rows for _ in range(int(row["seeds"]))]
    assert sorted(listed) == sorted((spec.method.name, spec.ffn.name, spec.evaluator.name) for spec in specs)

"""The leaderboards in `leaderboards/` are what their configs and records say."""

import csv
import json
import re
from pathlib import Path

import pytest

import gcdbench
from gcdbench import RunRecord, RunSpec
from gcdbench.config.grid import GridSpec
from gcdbench.config.spec import spec_key
from gcdbench.store.records import SUBSETS, OutputFolder
from support import ROOT

CSVS = sorted(ROOT.glob("leaderboards/*.csv"))
KEPT = [OutputFolder(path.with_suffix("")) for path in CSVS]
each_kept_folder = pytest.mark.parametrize("folder", KEPT, ids=lambda folder: folder.root.name)


def key(values):
    """All were measured where `auto` is bf16, for a parent too."""
    text = json.dumps(values, default=str).replace('"precision": "auto"', '"precision": "bf16"')
    return spec_key(RunSpec.parse(json.loads(text)))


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
    winners = [spec for group in grid.candidate_groups() for spec in group.winner(scores)]
    assert set(scores) == {
        key(spec.model_dump()) for group in grid.candidate_groups() for spec in group.trials()
    }
    assert set(by_spec(folder)) == {key(spec.model_dump()) for spec in winners or grid.runs()}


@pytest.mark.parametrize("page", ["README.md", "docs/study.md", "docs/results.md"])
def test_the_scores_that_a_page_quotes_are_in_a_csv(page):
    rows = [row for path in CSVS for row in csv.DictReader(path.read_text().splitlines()) if row["all_sd"]]
    scores = {f"{float(row[name]):.1f} ± {float(row[f'{name}_sd']):.1f}" for row in rows for name in SUBSETS}
    quoted = set(re.findall(r"[\d.]+ ± \d+\.\d", (ROOT / page).read_text(encoding="utf-8")))
    assert quoted
    assert quoted <= scores

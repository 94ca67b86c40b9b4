"""The leaderboards in `leaderboards/` are what their configs and records say."""

import json
from pathlib import Path

import pytest

import gcdbench
from gcdbench import RunRecord, RunSpec
from gcdbench.config.grid import GridSpec
from gcdbench.config.spec import spec_key
from gcdbench.store.records import OutputFolder, SearchRecord
from quoted_scores import misquoted
from support import ROOT

CSVS = sorted(ROOT.glob("leaderboards/*.csv"))
KEPT = [OutputFolder(path.with_suffix("")) for path in CSVS]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_kept_folder = pytest.mark.parametrize("folder", KEPT, ids=lambda folder: folder.root.name)


def key(values):
    """All were measured where `auto` is bf16, for a parent too."""
    text = json.dumps(values, default=str).replace('"precision": "auto"', '"precision": "bf16"')
    return spec_key(RunSpec.from_record(json.loads(text)))


def by_spec(folder):
    return {key(record.spec): record for record in map(RunRecord.read, folder.records())}


@each_kept_folder
def test_its_csv_is_rebuilt_from_its_records_which_hold_no_machines_path(folder):
    assert gcdbench.leaderboard(folder.root, out="rebuilt.csv").attrs["damaged"] == []
    assert Path("rebuilt.csv").read_text() == folder.root.with_suffix(".csv").read_text()
    assert not [path for path in folder.root.rglob("*.json") if '"/' in path.read_text()]


def search_winners(grid, folder):
    """The runs of each row's best finished trial. The kept searches differ in their FFN."""
    searched = [each.spec for each in by_spec(folder).values() if "selection" in each.spec]
    selections = {spec["ffn"]["name"]: spec["selection"] for spec in searched}
    for row in grid.searches()[1]:
        if not row.space:
            yield from (spec.model_dump() for spec in row.runs({}))
            continue
        selection = selections[row.runs(row.example)[0].ffn.name]
        trials = SearchRecord.read(folder.validation.search(selection["search_key"])).trials
        best = max((trial for trial in trials if trial.state == "done"), key=lambda trial: trial.curve[-1][1])
        yield from (spec.model_dump() | {"selection": selection} for spec in row.runs(best.values))


@each_kept_folder
def test_its_records_are_the_runs_of_its_config_and_under_select_the_winners_of_validation(folder):
    grid = GridSpec.load(folder.root.name)
    if grid.search:
        assert set(by_spec(folder)) == set(map(key, search_winners(grid, folder)))
        return
    scores = {name: record.scores.all for name, record in by_spec(folder.validation).items()}
    winners = [spec for group in grid.candidate_groups() for spec in group.winner(scores)]
    assert set(scores) == {
        key(spec.model_dump()) for group in grid.candidate_groups() for spec in group.trials()
    }
    assert set(by_spec(folder)) == {key(spec.model_dump()) for spec in winners or grid.runs()}


@each_kept_folder
def test_its_records_need_no_other_file_to_count_as_done(folder):
    for path in folder.records() + folder.validation.records():
        RunRecord.read(path, history=False).require_files(path.parent)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_score_that_a_page_quotes_is_that_of_its_own_row(page):
    assert misquoted(page.read_text(encoding="utf-8")) == []


TABLE = """<!-- leaderboard: cars196-methods evaluator=balanced-ss-kmeans -->

| Method | All | Known |
|---|---|---|
| `selex` | 58.0 ± 0.6 | 73.3 ± 0.6 |
| `cms` | 54.9 ± 1.0 | 70.3 ± 1.1 |
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("`selex`", "`gcd`"),
        ("All | Known", "Known | All"),
        ("± 0.6", "± 0.7"),
        (" evaluator=balanced-ss-kmeans", ""),
        (TABLE.splitlines()[0], ""),
        ("| `cms` |", "\nCMS scores"),
    ],
)
def test_a_swapped_changed_or_untied_score_is_found(old, new):
    assert not misquoted(TABLE)
    assert misquoted(TABLE.replace(old, new))

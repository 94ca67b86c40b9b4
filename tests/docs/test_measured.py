"""The leaderboards in `leaderboards/` are what their configs and records say."""

from pathlib import Path

import pytest

import gcdbench
from gcdbench import RunRecord
from gcdbench.config.grid import GridSpec
from gcdbench.core.settings import flatten
from gcdbench.store.records import OutputFolder
from pages import PAGES
from quoted_scores import misquoted
from support import ROOT

KEPT = [OutputFolder(path) for path in sorted(ROOT.glob("leaderboards/*/"))]
each_kept_folder = pytest.mark.parametrize("folder", KEPT, ids=lambda folder: folder.root.name)


@each_kept_folder
def test_its_csv_is_rebuilt_from_its_records(folder):
    assert gcdbench.leaderboard(folder.root, out="rebuilt.csv").attrs["damaged"] == []
    assert Path("rebuilt.csv").read_text() == folder.root.with_suffix(".csv").read_text()


@each_kept_folder
def test_it_is_quoted_and_holds_no_histories_validation_runs_or_machines_paths(folder):
    assert any(f"leaderboard: {folder.root.name} " in page.read_text(encoding="utf-8") for page in PAGES)
    assert not folder.validation.root.exists()
    assert not [path for path in folder.root.rglob("*.json") if '"/' in path.read_text()]
    for path in folder.records():
        record = RunRecord.read(path)
        record.require_files(path.parent)
        assert record.history == []


def settings_of(spec):
    """The settings that a run's result depends on, as a set that pytest can show the differences of."""
    settings = flatten(spec.model_copy(update={"selection": None}).identity())
    if settings.get("ffn.init") != "beside":
        settings.pop("ffn.beside_width", None)
    if settings.get("ffn.lr_reference_units") == 10:  # The kept rows without it have ten units.
        del settings["ffn.lr_reference_units"]
    return frozenset((name, repr(value)) for name, value in settings.items())


def differences(name, overrides=()):
    """Returns the names of the settings in which a config departs from its kept runs."""
    grid = GridSpec.load(name, overrides)
    kept = [gcdbench.make_specs(path)[0] for path in OutputFolder(ROOT / "leaderboards" / name).records()]
    asked = grid.runs()
    if grid.search:  # Its rows are asked for with the values that the search chose.
        chosen = [flatten(spec.model_dump()) for spec in kept if spec.selection]
        asked += [
            spec
            for row in grid.searches()[1]
            for values in chosen
            if row.space and all(path in values for path in row.space)
            for spec in row.runs({path: values[path] for path in row.space})
        ]
    offered = set(map(settings_of, asked))
    found = {
        setting
        for own in set(map(settings_of, kept)) - offered
        for setting, _ in min((own ^ other for other in offered), key=len)
    }
    if any(spec.selection and spec.selection.protocol != grid.validation.protocol for spec in kept):
        found.add("select")
    # Validation keeps one of several candidates. Without it, every run of the config is kept.
    if not (grid.select or grid.search) and len(asked) != len(kept):
        found.add("grid")
    return found


@each_kept_folder
def test_its_config_asks_for_the_settings_that_its_records_have(folder):
    """If a default has changed, name the old value in the config, or make the rows again."""
    assert differences(folder.root.name) == set()


@pytest.mark.parametrize(
    ("name", "change", "found"),
    [
        ("cars50", "ffn.primitives.seed=1", "ffn.primitives.seed"),
        ("cars50", "seeds=[0, 1, 2, 3, 4, 5]", "grid"),
        ("cars50-selex", "select.epochs_scale=3", "select"),
    ],
)
def test_a_config_that_departs_from_its_records_is_found(name, change, found):
    assert differences(name, [change]) == {found}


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


def test_a_changed_difference_in_a_sentence_is_found():
    text = "It gains +0.4 [-1.8, +2.5] <!-- leaderboard: cars50 --baseline=ffn=standard simgcd consensus -->."
    assert not misquoted(text)
    assert misquoted(text.replace("-1.8", "-0.8"))

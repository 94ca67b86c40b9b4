"""`select: validation`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gcdbench
from gcdbench import InputError
from gcdbench.config.grid import GridSpec
from gcdbench.config.validation import Validation
from gcdbench.data.datasets.digits import Digits
from gcdbench.data.images import Picture
from gcdbench.data.split import Images, Visible
from gcdbench.data.validation import validation_split
from gcdbench.engine.stages.chain import Splits
from gcdbench.extend import SimGCD
from gcdbench.grid.select import with_equal_steps
from gcdbench.results.render.table import DisplayTable
from support import ROOT, tiny_config

RATES = [1e-6, 0.05, 0.01]
ESTIMATORS = {"estimator": ["cms", "silhouette"], "num_classes": "estimate"}


def config(axes=None, select="validation", **changes):
    grid = axes or {"training.lr": RATES}
    return tiny_config(**{"dataset__images_per_class": 16} | changes) | {"grid": grid, "select": select}


@given(
    st.lists(st.integers(-1, 5), max_size=60), st.floats(0.01, 0.99), st.floats(0.01, 0.99), st.integers(0, 9)
)
def test_the_validation_split_is_the_labelled_images_with_some_classes_and_labels_hidden(
    labels, classes, share, seed
):
    labels = np.array([0, 3, *labels])
    visible = Visible(Images(range(len(labels)), list(map(str, range(len(labels))))), labels, 6, None)
    split = validation_split(
        visible, "abcdef", Validation(hidden_classes=classes, hidden_labels=share, split_seed=seed)
    )
    inner, rows = split.visible, list(split.visible.images.pictures)
    assert rows == np.flatnonzero(labels >= 0).tolist()
    assert (
        len({*zip(labels[rows], split.truth, strict=True)})
        == len({*split.truth})
        == len({*labels[rows]})
        == inner.num_classes
    )
    assert 0 < inner.num_known < inner.num_classes
    assert set(inner.labels) == {-1, *range(inner.num_known)}
    assert (inner.labels == split.truth)[inner.labels >= 0].all()
    for known in range(inner.num_known):
        members = split.truth == known
        assert (inner.labels[members] < 0).sum() == int(share * members.sum())
        assert split.known_names[known] == "abcdef"[labels[rows][members][0]]


@pytest.mark.slow
def test_each_variant_trains_its_own_winner_and_the_row_says_so(out):
    axes = {"method": ["frozen", "simgcd"], "ffn": ["standard", "moe"], "training.lr": RATES}
    # Naming the FFN makes `tiny_config` shorten its fit, as it does for `plain` below.
    settings = config(axes, ffn="moe", seeds=[0, 1])
    outcome = gcdbench.run(settings, out)
    ranking = gcdbench.load_results(out / "validation")
    assert len(ranking) == 2 * 3 * 2
    means = ranking.groupby(["ffn", "training.lr"], sort=False)["all"].mean()
    rows = outcome.leaderboard.set_index(["method", "ffn"])
    for ffn in ("standard", "moe"):
        row = rows.loc["simgcd", ffn]
        assert means[ffn].nunique() > 1
        assert means[ffn, row["training.lr"]] == means[ffn].max()
        assert (row["select"], row["seeds"]) == ("validation: best of 3 in training.lr", 2)
    assert (len(rows), rows.loc["frozen", "standard"]["select"]) == (3, None)
    assert set(gcdbench.leaderboard(out / "validation")["select"]) == {"candidate"}

    winner = outcome.records[-1]
    plain = tiny_config(
        dataset__images_per_class=16, ffn="moe", training__lr=winner.spec["training"]["lr"], seeds=1
    )
    (fixed,) = gcdbench.run(plain, "plain").records
    assert (fixed.training, fixed.scores) == (winner.training, winner.scores)
    again = gcdbench.plan(settings, out)
    assert (len(again.runs), again.tasks) == (6, [])
    assert len(gcdbench.status(out)) == 12 + 6


def test_a_choice_that_every_row_made_is_told_once_and_stays_out_of_labels_that_do_not_need_it():
    table = gcdbench.leaderboard(ROOT / "tests/stored/format-2-selected").query("seeds == 5")
    assert "select validation: best of 3" in DisplayTable(table.query("method != 'frozen'")).shared
    display = DisplayTable(table)
    assert "select" not in display.shared  # Nothing was chosen for `frozen`.
    assert sum("(validation: best of 3)" in note for note in display.notes) == 1
    (chosen,) = (column for column in display.further if column.heading == "Chosen")
    assert {chosen.cell(line).text for line in display.lines} == {"", "0.01", "0.05"}
    assert not any("lr_scale" in line["name"] for line in display.lines)


@pytest.mark.slow
def test_neither_unlabelled_images_nor_their_classes_touch_the_choice(register, monkeypatch):
    @register("dataset", "spoilt")
    class Spoilt(Digits):
        class Params(Digits.Params):
            spoil: bool = False

        def listing(self):
            listing = super().listing()
            for row, each in enumerate(listing.classes):
                if self.params.spoil and each >= 5:
                    listing.classes[row] = 5 + row % 3
                    listing.pictures[row] = Picture(str(row), 255 - listing.pictures[row].source)
            return listing

    found = []
    for spoil in (False, True):
        monkeypatch.setenv("GCDBENCH_CACHE", f"cache-{spoil}")
        settings = config(dataset__name="spoilt", dataset__spoil=spoil)
        (winner,) = gcdbench.run(settings, str(spoil)).records
        ranking = gcdbench.load_results(f"{spoil}/validation").set_index("training.lr")["all"]
        found.append((ranking.to_dict(), winner.spec["selection"], winner.scores))
    assert found[0][:2] == found[1][:2]
    assert found[0][2] != found[1][2]


def test_a_failed_candidate_is_reported_and_out(cli):
    Path("c.yaml").write_text(json.dumps(config({"training.lr": [1e30, 0.05]})))
    status, said = cli("run", "c.yaml")
    assert (status, "Failed: validation: simgcd standard lr=1e+30" in said) == (1, True)
    (row,) = gcdbench.leaderboard("results/c").to_dict("records")
    assert (row["training.lr"], row["select"]) == (0.05, "validation: best of 1 in training.lr")


def test_a_dry_run_counts_both_phases(cli, out):
    Path("c.yaml").write_text(json.dumps(config(select={"seeds": 7, "epochs_scale": 3}, seeds=[0, 1])))
    said = cli("grid", "c.yaml", "--dry-run")[1]
    assert "3 validation runs: 0 done" in said
    assert "on the whole split: about 2 runs" in said
    plan = gcdbench.plan("c.yaml", out)
    assert {(run.spec.seed, run.spec.training.epochs) for run in plan.runs} == {(7, 6)}
    assert plan.cache_bytes == 4 * (40 + 160) * 17 * 16 * 2


def test_by_default_a_candidate_trains_as_many_steps_as_on_the_whole_split(out, register):
    steps = Counter()

    @register("method", "counting")
    class Counting(SimGCD):
        def loss(self, encoded, batch):
            steps[self] += 1
            return super().loss(encoded, batch)

    gcdbench.run(config({"training.batch_size": [20, 80]}, method="counting", training__epochs=1), out)
    small, large, winner = steps.values()
    assert (small, large) == (160 // 20, 160 // 80)
    assert winner in (small, large)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (2.5, (5, 2, 10, 5, 15, 20)),
        # Of 160 and 40 images, the run takes 6 and 1 steps, its parent 20 and 5, and the primitives 8 and 4.
        ("auto", (12, 6, 16, 8, 12, 48)),
    ],
)
def test_the_scale_reaches_everything_that_is_counted_in_epochs(scale, expected):
    settings = config(method="sptnet", ffn="consensus", addons=["eagc"], select={"epochs_scale": scale})
    settings |= {"training.warmup_epochs": 1, "addons.eagc.reference_epochs": 8}
    settings |= {"method.parent.training": {"epochs": 4, "warmup_epochs": 2, "batch_size": 8}}
    settings |= {"ffn.primitives.epochs": 6, "ffn.primitives.batch_size": 10, "ffn.primitives.max_images": 80}
    trial = with_equal_steps(GridSpec.load(settings).candidate_groups()[0].trials(), Splits())[0]
    own, parents = trial.training, trial.parent().training
    assert expected == (
        *(own.epochs, own.warmup_epochs, parents.epochs, parents.warmup_epochs),
        *(trial.ffn.primitives.epochs, trial.addons["eagc"].reference_epochs),
    )


def test_a_released_winner_and_its_candidates_keep_their_protocol():
    folder = ROOT / "tests/stored/format-2-release"
    records = [path for path in folder.glob("**/runs/*/record.json") if "epochs_scale" in path.read_text()]
    specs = [gcdbench.make_specs(path)[0] for path in records]
    protocols = [spec.validation or spec.selection.protocol for spec in specs]
    assert [protocol.epochs_scale for protocol in protocols] == [1, 1, 1]


@pytest.mark.parametrize(
    ("axes", "over", "sizes"),
    [
        ({"ffn": ["standard", "consensus"], "ffn.K": [2, 3], "training.lr": RATES}, None, [3, 6]),
        ({"ffn": ["standard", "consensus"], "ffn.K": [2, 3], "training.lr": RATES}, "training.lr", [3, 3, 3]),
        ({"ffn": ["standard", "consensus"], "ffn.K": [2, 3], "training.lr": RATES}, ["ffn", "training"], [9]),
        ({"ffn": ["standard", "moe"]}, None, [2]),
        ({"method": ["frozen", "simgcd", "cms"]}, None, [3]),
        ({"method": ["frozen", "simgcd", "cms"], "num_classes": "estimate"}, None, [2, 1]),
        (ESTIMATORS | {"evaluator": ["kmeans", "ss-kmeans"]}, None, [2, 2]),
        ({"training.views": [2, 3], "dataset.split_seed": [0, 1], "training.lr": RATES}, None, [3] * 4),
        ({"method": ["simgcd", "sptnet"], "training.views": "live", "training.lr": RATES}, None, [3, 3]),
        ([{"training.lr": RATES}, {"training.lr": [0.3], "training.momentum": [0.5]}], None, [4]),
    ],
)
def test_who_competes(axes, over, sizes):
    candidate_groups = GridSpec.load(config(axes, select={"over": over})).candidate_groups()
    assert [len(group.candidates) for group in candidate_groups] == sizes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(select="test"), "select.by: 'test' is not allowed"),
        (config(select={"over": "training.rl"}), "no axis of the grid. Did you mean 'training.lr'"),
        (config({"dataset.split_seed": [0, 1]}, select={"over": "dataset"}), "part of the problem"),
        (config({"training.lr": [0.1]}), "nothing to choose"),
        (config(ESTIMATORS), "nothing to choose"),
        (config(ESTIMATORS, select={"over": "estimator"}), "part of the problem"),
        (config(select={"epochs_scale": 0}), "select.epochs_scale: expected 'auto' or a number"),
        (config(select={"hidden_classes": 1}), "select.hidden_classes"),
        (config(dataset__known_classes=1), "only one has labelled images"),
        (config(num_classes=9999), "there are only 160 images"),
    ],
)
def test_what_cannot_be_chosen_is_refused_before_any_run(settings, message, out):
    with pytest.raises(InputError, match=message):
        gcdbench.run(settings, out)
    assert not out.exists()

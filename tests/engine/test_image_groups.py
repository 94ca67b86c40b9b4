"""Groups of images, such as domains: their scores, and what training may read of them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gcdbench
from gcdbench import InputError, TrainingError
from gcdbench.data.split import Split, Visible
from gcdbench.engine.stages import scoring
from gcdbench.extend import Addon
from support import ROOT, tiny_config, tiny_run, tiny_trainer

TABLE = {"dataset": "table", "dataset__root": "all.csv"}
GROUPED = TABLE | {"dataset__group_column": "domain"}


def write_table(domain_of=lambda row: ["photo", "pen/ink"][row % 3 == 0], more=""):
    lines = [f"{row}.png,{'abcd'[row % 4]},{domain_of(row)}\n" for row in range(36)]
    Path("all.csv").write_text("".join(["path,label,domain\n", *lines, more]))


@pytest.fixture(autouse=True)
def table():
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(36, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"{row}.png")
    write_table()


def test_all_groups_are_scored_under_one_matching():
    truth, groups = np.array([0, 0, 1, 1, 0, 1]), np.array([0, 0, 0, 0, 1, 1])
    visible = Visible(None, np.full(6, -1), 1, 2, groups, ["photo", "sketch"])
    # A matching of their own would give the sketches 100.
    clusters, split = np.array([0, 0, 1, 1, 1, 0]), Split(visible, truth, ["a"], is_reference=True)
    _, metrics = scoring.measure(clusters, split, names_known_classes=False)
    assert {name: value for name, value in metrics.items() if name.startswith("group/")} == {
        f"group/{group}/{subset}": score
        for group, score in (("photo", 100), ("sketch", 0))
        for subset in ("all", "known", "novel")
    }


def test_a_group_column_adds_scores_to_the_record_and_the_leaderboard_and_repeats_no_training(out, cli):
    (plain,), (record,) = (gcdbench.run(tiny_config(**own), out).records for own in (TABLE, GROUPED))
    assert (record.training, record.scores) == (plain.training, plain.scores)
    split = tiny_run(out, **GROUPED).split
    inked = np.array([int(Path(each.name).stem) % 3 == 0 for each in split.visible.images.pictures])
    share, scores = (
        inked[split.scored].mean(),
        [record.metrics[f"group/{each}/all"] for each in ("pen/ink", "photo")],
    )
    assert share * scores[0] + (1 - share) * scores[1] == pytest.approx(record.scores.all)
    assert gcdbench.leaderboard(out)["group/photo/all"].max() == pytest.approx(scores[1], abs=0.01)
    assert cli("leaderboard", out, "--out", "table.md")[0] == 0
    assert "All (pen/ink)" in Path("table.md").read_text()


def test_training_reads_the_groups_only_if_it_says_so_and_then_depends_on_them(register, out):
    register("addon", "undeclared")(type("Undeclared", (Addon,), {}))
    with pytest.raises(TrainingError, match="uses_groups"):
        _ = next(tiny_trainer(out, addons=["undeclared"], **GROUPED).batches(0)).groups

    gcdbench.load_plugins(ROOT / "docs/examples/domain_means.py")
    declared = GROUPED | {"addons": ["domain-means"]}
    trainer, run = tiny_trainer(out, **declared), tiny_run(out, **declared)
    expected = torch.tensor([int(Path(each.name).stem) % 3 > 0 for each in run.split.visible.images.pictures])
    batch = next(trainer.batches(0))
    assert torch.equal(trainer.epoch(0).groups, expected.long())
    assert torch.equal(batch.groups, expected.long()[batch.images])
    (record,) = gcdbench.run(tiny_config(**declared), out).records
    assert gcdbench.load_model(out / "runs" / record.hash).addons["domain-means"].domains == 2

    write_table(lambda row: row % 2)
    assert tiny_run(out, **declared).training.key != run.training.key
    with pytest.raises(InputError, match=r"dataset\.group_column"):
        tiny_run(out, **TABLE, addons=["domain-means"])


@pytest.mark.parametrize(
    ("written", "column", "message"),
    [
        ({}, "label", "holds the classes"),
        ({}, "site", "site"),
        ({"domain_of": lambda row: "x" * (row != 3)}, "domain", "line 5: expected one group"),
        ({"domain_of": lambda row: ["Art", "art"][row % 2]}, "domain", "only in case"),
        ({"more": "1.png,b,pen/ink\n"}, "domain", "lines 3 and 38"),
    ],
)
def test_a_wrong_group_column_is_refused(written, column, message, out):
    write_table(**written)
    with pytest.raises(InputError, match=message):
        tiny_run(out, **TABLE, dataset__group_column=column)

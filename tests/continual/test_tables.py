"""Continual rows in leaderboards and reports."""

from pathlib import Path

import numpy as np
import pytest

import gcdbench
from gcdbench import InputError
from support import ROOT, continual_config


@pytest.fixture
def runs(out):
    """Two seeds of two continual methods, and a static run on the same images."""
    short = {"training__epochs": 1, "continual__epochs": 1, "seeds": [0, 1], "baseline": {"method": "simgcd"}}
    config = continual_config(grid={"method": ["simgcd", "happy"]}, training__lr=0.001, **short)
    found = gcdbench.run(config, out).records
    gcdbench.run(config, out, overrides=["method=frozen", "continual=none", "seeds=0", "baseline=none"])
    return {
        name: [each for each in found if each.spec["method"]["name"] == name] for name in ("simgcd", "happy")
    }


def test_rows_have_the_means_each_stage_and_paired_forgetting_and_stay_apart_from_static_ones(runs, out, cli):
    table = gcdbench.leaderboard(out)
    static, continual = (
        table[table["forgetting"].isna()],
        table.dropna(subset="forgetting").set_index("method"),
    )
    assert (list(static["rank"]), list(static["baseline"]), len(continual)) == ([1], [None], 2)
    assert min(continual["rank"]) == 1
    assert "continual in 2 stages" in continual["protocol"]["happy"]
    assert not any("old-data" in warnings for warnings in table["warnings"])

    def mean(method, measure):
        return np.mean([measure(record) for record in runs[method]])

    happy = continual.loc["happy"]
    assert happy["stage_2_new"] == pytest.approx(mean("happy", lambda each: each.stages[2].new), abs=0.01)
    for column, measure in {
        "delta": lambda r: r.scores.all,
        "forgetting_delta": lambda r: r.metrics["forgetting"],
    }.items():
        assert happy[column] == pytest.approx(mean("happy", measure) - mean("simgcd", measure), abs=0.01)

    status, text = cli("leaderboard", out, "--stages", "--out", "stages.tex")
    assert (status, "Stage 0  Stage 1" in text, "Δ Forgetting" in text) == (0, True, True)
    assert f"{happy['stage_2_new']:.1f}" in next(
        line for line in Path("stages.tex").read_text().splitlines() if line.startswith("Happy")
    )

    report = gcdbench.write_report(out, run=runs["happy"][0].hash)
    assert (report.omitted, (report.figures / "stages.png").exists()) == ("", True)


def test_rows_are_pooled_over_class_orders(out):
    config = continual_config(method="frozen", grid={"continual.order_seed": [0, 1]})
    scores = [record.scores.all for record in gcdbench.run(config, out).records]
    assert list(gcdbench.leaderboard(out)["rank"]) == [1, 1]
    assert list(gcdbench.leaderboard(out, pool=["continual.order_seed"])["all"]) == [
        round(np.mean(scores), 2)
    ]


def test_published_scores_stand_beside_their_own_rows_and_say_how_their_epoch_was_chosen():
    table = gcdbench.leaderboard(
        ROOT / "leaderboards" / "continual-cifar100-small", published=True, stages=True
    )
    quoted = table[table["origin"] == "published"]
    assert list(quoted["published_all"]) == [69.0, 56.25, 66.89, 60.51, 57.75, 37.19]
    assert ["test labels" in note for note in quoted["note"]] == [True] * 5 + [False]
    assert all("not comparable" in note for note in quoted["note"])


def test_stages_need_a_continual_row():
    with pytest.raises(InputError, match="--stages"):
        gcdbench.leaderboard(ROOT / "leaderboards" / "cars50", stages=True)

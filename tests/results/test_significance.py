"""Differences from a baseline, and their statistics."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower

import gcdbench
from gcdbench import InputError
from gcdbench.results.significance import compare, seeds_needed
from made_up import store, store_seeds
from support import tiny_config

STANDARD = [50.0, 52.5, 49.0, 55.0, 51.0]
VARIANTS = {
    "moe": [53.0, 55.0, 52.5, 57.5, 54.5],
    "consensus": [51.0, None, 48.0, 57.0, 53.0, 99.0],
    "consensus-no-dominant": [48.0, 51.0, 48.5],
}


def board(out, *baseline):
    return gcdbench.leaderboard(out, baseline=baseline).replace(np.nan, None)


def test_differences_equal_scipys_paired_test_with_holms_steps(out):
    store_seeds(out, STANDARD)
    tests = {}
    for ffn, scores in VARIANTS.items():
        store_seeds(out, scores, ffn=ffn)
        tests[ffn] = stats.ttest_rel(
            *zip(*(pair for pair in zip(scores, STANDARD, strict=False) if pair[0]), strict=True)
        )
    rows, p = board(out).set_index("ffn"), 0
    for left, ffn in zip((3, 2, 1), sorted(tests, key=lambda ffn: tests[ffn].pvalue), strict=True):
        row, interval, p = rows.loc[ffn], tests[ffn].confidence_interval(), max(p, left * tests[ffn].pvalue)
        for prefix in ("", "known_"):
            found = [row[f"{prefix}{name}"] for name in ("delta_low", "delta", "delta_high")]
            assert found == pytest.approx([interval.low, np.mean(interval), interval.high], abs=0.0051)
            assert row[f"{prefix}p_holm"] == pytest.approx(p, rel=1e-3)
        assert (row["paired_seeds"], row["novel_delta"]) == (tests[ffn].df + 1, None)
    assert rows.loc["standard", "delta"] is None


def test_students_own_example():
    """Cushny and Peebles' hours of sleep, from Student (1908): t = 4.06 on 9 degrees of freedom."""
    (found,) = compare([[1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]])
    assert (found.delta, found.low, found.high, found.p_holm) == pytest.approx(
        (1.58, 0.7001, 2.4599, 0.002833), rel=1e-3
    )


@pytest.mark.parametrize(
    ("differences", "delta"), [([], None), ([2.0], 2), ([2.0, 2.0, 2.0], 2), ([0.0, 0.0], 0)]
)
def test_one_seed_or_no_spread_gives_no_interval_and_costs_the_others_nothing(differences, delta):
    lone, other = compare([differences, [1.0, 2.0, 4.0]])
    assert (lone.delta, lone.low, lone.p_holm, lone.seeds_needed) == (delta, None, None, None)
    assert other == compare([[1.0, 2.0, 4.0]])[0]


def test_the_seeds_needed_are_statsmodels():
    deviations = np.array([0.4, 1.0, 2.0, 7.5])
    expected = [np.ceil(TTestPower().solve_power(1 / each, alpha=0.05, power=0.8)) for each in deviations]
    assert seeds_needed(deviations).tolist() == expected
    assert seeds_needed(np.array([1e-8])).tolist() == [2]


def test_with_no_true_effect_about_5_percent_of_grids_show_a_significant_row(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels calls it each time
    monkeypatch.setattr("gcdbench.results.significance.seeds_needed", lambda deviations: deviations)
    random, grids = np.random.default_rng(0), 2000
    # A baseline and five variants, whose five seeds each move all of them too.
    scores = 60 + 2 * random.normal(size=(grids, 1, 5)) + random.normal(size=(grids, 6, 5))
    results = [compare((grid[1:] - grid[0]).tolist()) for grid in scores]
    assert np.mean([any(each.p_holm < 0.05 for each in grid) for grid in results]) == pytest.approx(
        0.05, abs=0.012
    )
    assert np.mean([each.low < 0 < each.high for grid in results for each in grid]) == pytest.approx(
        0.95, abs=0.01
    )
    assert np.mean([any(each.low * each.high > 0 for each in grid) for grid in results]) > 0.15  # uncorrected


def test_the_default_baseline_is_the_same_spec_with_the_standard_ffn_or_none(out):
    store(out, 10, training__lr=0.1)
    store(out, 20, training__lr=0.2)
    store(out, 11, training__lr=0.1, ffn="consensus", ffn__K=3)
    store(out, 22, training__lr=0.2, ffn="moe")
    store(out, 23, training__lr=0.2, ffn="moe", training__ffn_lr_scale=5)
    for score, other in enumerate([{"training__lr": 0.3}, {"split": "b"}, {"evaluator": "kmeans"}], 90):
        store(out, score, **{"training__lr": 0.1, "ffn": "moe"} | other)
    deltas = board(out).set_index("all")["delta"].dropna().to_dict()
    assert deltas == {11: 1, 22: 2, 23: 3}


def test_variants_are_compared_at_the_rates_that_each_chose(out):
    for ffn, rates in (("standard", [0.01, 0.02]), ("moe", [0.03, 0.04, 0.05])):
        gcdbench.run(tiny_config(ffn=ffn) | {"grid": {"training.lr": rates}, "select": "validation"}, out)
    rows = board(out).set_index("ffn")
    assert rows.loc["moe", "delta"] == pytest.approx(
        rows.loc["moe", "all"] - rows.loc["standard", "all"], abs=0.011
    )


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (["method=frozen"], {20: 10, 30: 19, 40: 29, 50: 39, 60: 49}),
        (["method=simgcd"], {40: 10}),
        (["views=live"], {30: -20}),
        (["training.views=3", "method=simgcd"], {40: 10, 50: 20}),
        (["ffn=moe"], {30: -30}),
        (["evaluator.name=classifier"], {30: 10}),
    ],
    ids=str,
)
def test_any_setting_can_be_the_baseline(asked, expected, out):
    store(out, 10, method="frozen", evaluator="ss-kmeans")
    store(out, 11, method="frozen", evaluator="kmeans")
    store(out, 20, evaluator="ss-kmeans") if asked == ["method=frozen"] else store(out, 20)
    store(out, 30, evaluator="kmeans")
    store(out, 40, evaluator="kmeans", method="selex")
    store(out, 50, evaluator="kmeans", training__views="live")
    store(out, 60, evaluator="kmeans", ffn="moe")
    rows = board(out, *asked).set_index("all")
    assert rows["delta"].dropna().to_dict() == expected
    if asked == ["method=simgcd"]:
        assert "training.weight_decay=5e-05" in rows.loc[40, "baseline"]


def test_a_variant_that_chose_only_its_own_settings_is_compared_with_the_fixed_baseline(out):
    grid = {"ffn": ["standard", "moe"], "ffn.K": [2, 3]}
    rows = gcdbench.run(tiny_config(grid=grid, select="validation"), out).leaderboard.set_index("ffn")
    assert (rows.loc["moe", "baseline"], rows.loc["standard", "select"]) == ("ffn=standard", None)


def test_two_equally_near_baselines_give_none(out):
    store(out, 10, ffn="moe", ffn__K=2)
    store(out, 20, ffn="moe", ffn__K=3)
    store(out, 30)
    assert board(out, "ffn=moe")["delta"].isna().all()
    assert board(out, "ffn=moe", "K=3").set_index("all")["delta"].dropna().to_dict() == {10: -10, 30: 10}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (["standard"], "expected KEY=VALUE"),
        (["fnn=moe"], "no row has the setting 'fnn'. Did you mean 'ffn'"),
        (["ffn=mo"], "no row has ffn=mo. Did you mean 'moe'"),
        (["ffn=standard", "K=8"], "together"),
    ],
)
def test_a_baseline_that_no_row_has_is_refused(asked, message, out):
    store(out, 10)
    store(out, 20, ffn="moe")
    with pytest.raises(InputError, match=message):
        board(out, *asked)

"""Differences from a baseline, and their statistics."""

import itertools

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower

import gcdbench
from gcdbench import InputError
from gcdbench.config.protocol import Protocol
from gcdbench.results.significance import compare, paired, seeds_needed
from made_up import addon, ask, chosen, plugin, store, store_seeds

STANDARD = [50.0, 52.5, 49.0, 55.0, 51.0]
VARIANTS = {
    "moe": [53.0, 55.0, 52.5, 57.5, 54.5],
    "consensus": [51.0, None, 48.0, 57.0, 53.0, 99.0],
    "consensus-no-dominant": [48.0, 51.0, 48.5],
}


def board(out, *baseline):
    return gcdbench.leaderboard(out, baseline=baseline).replace(np.nan, None)


def deltas(out, *baseline):
    return board(out, *baseline).set_index("all")["delta"].dropna().to_dict()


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


@pytest.mark.slow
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
    assert deltas(out) == {11: 1, 22: 2, 23: 3}
    assert board(out).set_index("all").loc[90, "unpaired"] == "no matching row has ffn=standard"


def test_having_chosen_the_same_rate_does_not_make_a_row_the_baseline(out):
    tuned = chosen("training.lr")
    store(out, 10, training__lr=0.1, edit=tuned)
    store(out, 20, training__lr=0.1, ffn="moe", ffn__K=2, edit=tuned)
    store(out, 30, training__lr=0.2, ffn="moe", ffn__K=3, edit=tuned)
    assert (
        board(out, "ffn=moe").set_index("all").loc[10, "unpaired"]
        == "2 rows with ffn=moe tie as its baseline"
    )
    assert deltas(out, "ffn=moe", "K=3")[10] == -20


def test_variants_are_compared_at_the_rates_that_each_chose(out):
    store(out, 10, training__lr=0.01, edit=chosen("training.lr"))
    store(out, 13, training__lr=0.04, ffn="moe", edit=chosen("training.lr", candidates=3))
    assert deltas(out) == {13: 3}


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
    store(out, 10)
    store(out, 13, ffn="moe", edit=chosen("ffn.K") | {"selection.protocol.split_seed": 0})
    rows = board(out).set_index("ffn")
    assert (rows.loc["moe", "baseline"], rows.loc["standard", "select"]) == ("ffn=standard", None)


def test_a_tie_between_baselines_is_reported_and_gives_no_difference(out, cli):
    store(out, 10, ffn="moe", ffn__K=2)
    store(out, 20, ffn="moe", ffn__K=3)
    store(out, 30)
    assert board(out, "ffn=moe")["delta"].isna().all()
    assert "2 rows with ffn=moe tie" in cli("leaderboard", out, "--baseline", "ffn=moe")[1]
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


@pytest.mark.parametrize("asked", [[], ["method=simgcd", "method=selex", "method=cms"]], ids=str)
def test_each_plugin_is_compared_with_the_method_that_it_extends(asked, out):
    for gain, (method, score) in enumerate({"simgcd": 10, "selex": 20, "cms": 30}.items(), 1):
        store(out, score, method=method)
        store(out, score + gain, method=method, **plugin(f"{method}-ours", method))
    assert deltas(out, *asked) == {11: 1, 22: 2, 33: 3}


def test_a_grid_of_methods_is_compared_with_frozen_under_each_evaluator(out):
    for evaluator, score in (("kmeans", 10), ("ss-kmeans", 20)):
        for gain, method in enumerate(["frozen", "simgcd", "selex"]):
            store(out, score + gain, method=method, evaluator=evaluator)
    assert deltas(out) == {11: 1, 12: 2, 21: 1, 22: 2}


def test_an_add_on_is_compared_with_the_same_spec_without_it(out):
    for score, ffn in ((10, "standard"), (20, "moe")):
        store(out, score, ffn=ffn)
        store(out, score + 1, ffn=ffn, edit=addon("ours"))
        store(out, score + 2, ffn=ffn, addons=["lora"], training__adapter_lr_scale=0.5)
    assert deltas(out) == {11: 1, 12: 2, 20: 10, 21: 1, 22: 2}


def test_an_add_on_finds_its_baseline_although_it_changes_the_parents_defaults(out):
    for score, addons in ((10, []), (13, ["lora"])):
        store(out, score, method="sptnet", backbone="dinov2-vits14", backbone__image_size=28, addons=addons)
    assert deltas(out) == {13: 3}


def test_a_baseline_has_the_same_given_settings_whatever_the_recipes_agree_on(out):
    def store_at_its_default(score, **changes):
        spec = store(out, score, **changes).spec
        given = [path for path in spec["given"] if path != "training.lr"]
        store(out, score, fields={"spec": spec | {"given": given}}, **changes)

    store_at_its_default(10, training__lr=0.1)
    store(out, 20, training__lr=0.05)
    store_at_its_default(31, method="legogcd", training__lr=0.05)
    store(out, 42, method="protogcd", training__lr=0.05)
    store(out, 53, method="debgcd", training__lr=0.1)  # which writes out the baseline's default
    assert deltas(out, "method=simgcd") == {31: 21, 42: 22, 53: 43}


def test_pairing_compares_each_row_a_few_times_however_many_there_are(out, monkeypatch):
    for method, lr in itertools.product(["gcd", "simgcd"], range(1, 31)):
        store(out, lr, method=method, training__lr=lr / 100)
    calls, differences = [], Protocol.differences
    monkeypatch.setattr(Protocol, "differences", lambda *both: calls.append(1) or differences(*both))
    assert board(out, "method=gcd")["delta"].dropna().tolist() == [0] * 30
    assert len(calls) <= 60


def test_a_config_names_its_baseline_and_the_option_wins_over_it(out):
    runs = [store(out, score, method=method) for score, method in ((10, "simgcd"), (25, "selex"))]
    ask(out, runs, baseline=["method=selex"])
    assert (deltas(out), deltas(out, "method=simgcd")) == ({10: -15}, {25: 15})


def store_splits(out, scores, **changes):
    for split, own in enumerate(scores):
        store_seeds(out, own, split=str(split), dataset__split_seed=split, **changes)


def test_pooling_averages_over_splits_and_seeds_and_tests_with_the_split_as_its_unit(out, cli):
    base, variant = np.array([[50, 52], [60, 61], [40, 44]]), np.array([[51, 55], [64, 65], [41, 44]])
    store_splits(out, base.tolist())
    store_splits(out, variant.tolist(), ffn="moe")
    row, _ = gcdbench.leaderboard(out, pool=["dataset.split_seed"]).to_dict("records")
    test = stats.ttest_rel(variant.mean(axis=1), base.mean(axis=1))
    assert [row[name] for name in ("all", "all_sd", "delta_low", "delta_high", "p_holm")] == pytest.approx(
        [variant.mean(), variant.std(ddof=1), *test.confidence_interval(), test.pvalue], abs=0.0051
    )
    assert (row["seeds"], row["paired_units"], row["unit"]) == (6, 3, "dataset.split_seed")
    said = cli("leaderboard", out, "--pool", "dataset.split_seed")[1]
    assert "The unit of a test is one value of dataset.split_seed" in said
    two = ["dataset.split_seed=0", "dataset.split_seed=2"]
    assert gcdbench.leaderboard(out, pool=["dataset.split_seed"], where=two)["all"].tolist() == [47.75, 46.5]


def test_each_split_counts_equally_in_a_pooled_mean_and_in_the_difference_beside_it(out):
    store_splits(out, [[10, 20, 30], [40]])
    store_splits(out, [[12], [50, 54]], ffn="moe")
    table = gcdbench.leaderboard(out, pool=["dataset.split_seed"])
    assert (table["all"].tolist(), table["delta"][0]) == ([32, 30], 2)


def test_a_pool_survives_a_move_of_its_data_and_keeps_other_data_apart(out):
    for score, split, data, root in (
        (10, 0, "d", "/old/a"),
        (20, 1, "d", "/new/b"),
        (70, 0, "e", "/c"),
        (80, 1, "e", "/c"),
    ):
        changes = {"split": f"{data}{split}", "dataset__split_seed": split}
        spec = store(out, score, **changes).spec
        spec["dataset"]["root"] = root
        spec["given"].append("dataset.root")
        fingerprints = {"data": data, "split": changes["split"]}
        store(out, score, fields={"spec": spec, "fingerprints": fingerprints}, **changes)
    assert sorted(gcdbench.leaderboard(out, pool=["dataset.split_seed"])["all"]) == [15, 75]


def test_a_pool_over_datasets_merges_the_defaults_that_follow_them(out):
    for score, (dataset, lr) in enumerate(itertools.product(["cub", "cars"], [0.1, 0.2])):
        store(out, score, split=dataset, dataset=dataset, dataset__root=dataset, training__lr=lr)
    assert gcdbench.leaderboard(out, pool=["dataset"])["all"].tolist() == [2, 1]


def test_a_pooled_row_that_lacks_a_split_stands_apart_and_an_axis_with_one_value_is_refused(out):
    store_splits(out, [[50], [60], [40]])
    store_splits(out, [[51], [61]], ffn="moe")
    table = gcdbench.leaderboard(out, pool=["dataset.split_seed"])
    assert table[["dataset.split_seed", "rank", "warnings"]].to_numpy().tolist() == [
        ["0 1 2", 1, ""],
        ["0 1", 1, "partial-pool"],
    ]
    assert "(split_seed=0 1)" in table["protocol"][1]
    assert (table["delta"].count(), "same values" in table["unpaired"][1]) == (0, True)
    with pytest.raises(InputError, match="nothing to pool"):
        gcdbench.leaderboard(out, pool=["training.lr"])


def test_the_pooled_test_is_wrong_in_5_percent_of_grids_where_splits_favour_one_row_or_the_other():
    random, grids = np.random.default_rng(0), 4000
    differences = random.normal(size=(grids, 3, 1)) + random.normal(size=(grids, 3, 3))  # 3 splits, 3 seeds
    zeros = {((str(split),), seed): 0.0 for split, seed in np.ndindex(3, 3)}
    units = [paired(dict(zip(zeros, grid.ravel(), strict=True)), zeros).differences for grid in differences]
    assert np.mean([each.low * each.high > 0 for each in compare(units)]) == pytest.approx(0.05, abs=0.01)
    each_run_a_unit = stats.ttest_1samp(differences.reshape(grids, 9), 0, axis=1).pvalue
    assert np.mean(each_run_a_unit < 0.05) > 3 * 0.05

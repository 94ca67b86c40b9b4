"""A leaderboard's rows: their names, order, warnings and filters."""

import csv
import json
import os
import re
from pathlib import Path

import pytest

import gcdbench
from gcdbench import InputError, RunRecord
from gcdbench.store.records import OutputFolder
from made_up import addon, ask, chosen, plugin, store, store_seeds


def rows_of(*folders):
    path = folders[0] / "board.csv"
    gcdbench.leaderboard(*folders, out=path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def cells(text):
    return dict(pair.split("=", 1) for pair in text.split())


def test_a_row_is_a_configuration_over_its_seeds_with_the_sample_deviation(out):
    runs = [store(out, score, seed=seed, seconds=10 * seed) for seed, score in enumerate([50, 52, 57])]
    variant = store(out, 60, ffn="consensus", ffn__init="slice")
    best, other = rows_of(out)
    assert [best.pop("hashes"), other.pop("hashes")] == [variant.hash, " ".join(run.hash for run in runs)]
    names = [best.pop("name"), best.pop("baseline_name"), other.pop("name")]
    assert names == ["simgcd consensus", "simgcd standard", "simgcd standard"]
    assert ",".join(best).startswith(
        "dataset,backbone,method,ffn,K,r,eta,evaluator,views,num_classes,select,ffn.init,seeds,"
        "all,all_sd,known,known_sd,novel,novel_sd,rank,baseline,paired_seeds,delta,delta_low,delta_high,p_holm,"
    )
    shared = {
        "dataset": "digits",
        "backbone": "tiny",
        "method": "simgcd",
        "evaluator": "classifier",
        "views": "3",
    }
    shared |= {"num_classes": "given", "class_count": "10.0", "class_count_origin": "given"}
    shared |= {"class_count_error": "0.0", "trained_parameters": "7", "kept_seeds": "0", "format": "1"}
    shared |= {
        "protocol": "digits, tiny, 16 px, 3 stored views",
        "scored": "1,200 unlabelled training images",
    }
    assert {name: cell for name, cell in best.items() if cell} == shared | cells(
        "ffn=consensus K=8 r=0.5 eta=0.5 seeds=1 seeds_asked=1 all=60.0 known=70.0 nmi=30.0 rank=1 "
        "baseline=ffn=standard paired_seeds=1 delta=10.0 known_delta=10.0 unit=seed paired_units=1 "
        "ffn.init=slice unpaired_runs=2"
    )
    assert {name: cell for name, cell in other.items() if cell} == shared | cells(
        "ffn=standard seeds=3 seeds_asked=3 all=53.0 all_sd=3.61 known=63.0 known_sd=3.61 nmi=26.5 "
        "nmi_sd=1.8 rank=2 class_count_sd=0.0 class_count_error_sd=0.0 seconds=10.0"
    )


def test_every_other_setting_that_varies_gets_a_column(out):
    store(out, 30)
    store(out, 20, ffn="moe", ffn__M=1)
    store(out, 10, ffn="moe", training__epochs=9)
    assert [(row["ffn.M"], row["training.epochs"]) for row in rows_of(out)] == [
        ("", "2"),
        ("1", "2"),
        ("2", "9"),
    ]


def test_other_splits_and_versions_are_never_averaged_or_ranked_together(out):
    store(out, 10, split="a")
    store(out, 99, split="b", seed=1)
    store(out, 20, split="a", seed=2, edit={"method.version": 2})
    found = [(row["fingerprint.split"], row["method.version"], row["all"]) for row in rows_of(out)]
    assert found == [("a", "2", "20.0"), ("a", "1", "10.0"), ("b", "1", "99.0")]
    marks = [(row["rank"], row["warnings"]) for row in rows_of(out)]
    assert marks == [("1", ""), ("", "old-version"), ("1", "")]


def test_class_counts_of_different_origins_are_never_ranked_together(out):
    for score, count, ffn in ((10, "given", "standard"), (20, "estimate", "standard"), (30, "given", "moe")):
        store(out, score, num_classes=count, ffn=ffn)
    assert {row["all"]: row["rank"] for row in rows_of(out)} == {"20.0": "1", "30.0": "1", "10.0": "2"}


def test_folders_merge_with_each_run_once(tmp_path):
    for folder, seeds in (("a", (0, 1)), ("b", (1, 2))):
        for seed in seeds:
            store(tmp_path / folder, 10 * seed, seed=seed)
    (row,) = rows_of(tmp_path / "a", tmp_path / "b")
    assert (row["seeds"], row["all"]) == ("3", "10.0")


def test_the_order_of_the_folders_changes_nothing_even_where_they_disagree_or_tie(tmp_path):
    for folder, score, ffn in (("a", 50, "moe"), ("b", 51, "consensus")):
        store(tmp_path / folder, score, seconds=score)
        store(tmp_path / folder, 70, ffn=ffn)
    rows = rows_of(tmp_path / "a", tmp_path / "b")
    assert rows == rows_of(tmp_path / "b", tmp_path / "a")
    assert [row["rank"] for row in rows] == ["1", "1", "3"]


def test_the_quick_read_of_a_record_equals_the_whole_one_and_misses_no_damage(out):
    record = store(out, 50, edit={"method.note": 'é\n "history": [\n'})
    path = OutputFolder(out).record(record.hash)
    text = path.read_text()
    assert RunRecord.read(path) == record
    assert RunRecord.read(path, history=False) == record.model_copy(update={"history": []})
    path.write_text(json.dumps(json.loads(text)))
    assert RunRecord.read(path, history=False) == record
    for old, new in (
        ('"loss":0.5', '"loss":0.6'),
        ('"all": 50', '"all": 51'),
        (text[-40:], ""),
        ('"epoch":1', ""),
    ):
        path.write_text(text.replace(old, new))
        with pytest.raises(InputError, match="damaged"):
            RunRecord.read(path, history=False)


def test_text_stays_text_and_numbers_stay_numbers(out):
    for score, note in enumerate(["=1+1", 'a,"b"\né', -0.5]):
        store(out, score, edit={"method.note": note})
    assert [row["method.note"] for row in rows_of(out)] == ["-0.5", 'a,"b"\né', "'=1+1"]


def column(folder, name, **options):
    """One column, by each row's mean All."""
    table = gcdbench.leaderboard(folder, **options).astype(object)
    return table.where(table.notna(), None).set_index("all")[name].to_dict()


def test_the_latest_plan_says_which_code_is_current_whatever_the_files_times(out):
    old, new = (store_seeds(out, [score], **plugin("mine", code=str(score))) for score in (90, 40))
    store(out, 10, method="frozen")
    for plans, current, replaced in (((old, new), 40, 90), ((old,), 90, 40)):
        for records in plans:
            ask(out, records)
        for order in (1, -1):
            for time, path in enumerate(OutputFolder(out).plans()[::order]):
                os.utime(path, (time, time))
            assert column(out, "warnings") == {current: "", 10: "", replaced: "old-code"}
        assert column(out, "rank") == {current: 1, 10: 2, replaced: None}
        assert column(out, "delta") == {current: current - 10, 10: None, replaced: None}
    assert column(out, "rank", include_replaced=True) == {90: 1, 40: 2, 10: 3}


def test_a_debugging_run_of_edited_code_replaces_no_row_of_other_settings(out):
    ask(out, store_seeds(out, [90], training__epochs=200, **plugin("mine", code="1")))
    ask(out, store_seeds(out, [10], training__epochs=1, **plugin("mine", code="2")))
    assert column(out, "rank") == {90: 1, 10: 2}
    assert column(out, "warnings") == {90: "earlier-code", 10: ""}


@pytest.mark.parametrize(
    "earlier", [{"gcdbench": "0.1.0"}, {"gcdbench.losses": "1"}], ids=["released", "edited"]
)
def test_runs_of_other_code_are_seeds_of_a_row_only_while_its_plan_keeps_them(earlier, out):
    ask(out, old := store_seeds(out, [10, 20], fields={"code": earlier}))
    new = store(out, 60, seed=2, fields={"code": {"gcdbench.losses": "2"}})
    ask(out, [new], kept=old)
    assert (column(out, "warnings"), column(out, "kept_seeds")) == ({30: "kept"}, {30: 2})
    gcdbench.leaderboard(out, out="t.tex")
    assert "--keep-results" in Path("t.tex").read_text().replace("{}", "")
    ask(out, [new])
    assert column(out, "warnings") == {60: "", 15: "old-code"}


def test_held_out_scores_join_the_row_that_ran_without_them(out):
    ask(out, store_seeds(out, [10, 20], fields={"code": {"a": "1"}}))
    fields = {"code": {"a": "1", "b": "1"}, "metrics": {"held_out_all": 5}}
    ask(out, store_seeds(out, [10], held_out=True, fields=fields))
    assert (column(out, "seeds"), column(out, "held_out_all")) == ({15: 2}, {15: 5})


def test_a_row_with_a_collapsed_seed_comes_last_and_has_no_rank(out):
    store(out, 10)
    store(out, 50, ffn="moe")
    store(out, 30, ffn="moe", seed=1, fields={"warnings": {"collapsed": "..."}})
    assert list(column(out, "rank").items()) == [(10, 1), (40, None)]


def test_an_import_is_as_current_as_its_data_and_a_repeated_file_is_no_new_seed(out):
    ask(out, [store(out, 10, split="typo")])
    fields = {"imported": {"sha256": "same", "order": str(2**62)}}
    store_seeds(out, [20, 20], split="corrected", edit={"method.imported": True}, fields=fields)
    assert (column(out, "warnings"), column(out, "seeds")) == (
        {20: "imported", 10: "old-data"},
        {20: 1, 10: 1},
    )


def test_without_a_plan_no_revision_of_the_code_is_ranked(out):
    for score in (1, 2):
        store(out, score, **plugin("mine", code=str(score)))
    assert column(out, "warnings") == {1: "mixed-code", 2: "mixed-code"}
    assert set(column(out, "rank").values()) == {None}


def test_corrected_data_replaces_the_old_rows_but_another_split_seed_does_not(out):
    ask(out, [store(out, 10, split="typo"), store(out, 20, split="other", dataset__split_seed=1)])
    ask(out, [store(out, 30, split="corrected")])
    assert column(out, "warnings") == {10: "old-data", 20: "", 30: ""}


def test_a_wider_select_replaces_the_earlier_winners_and_keeps_the_differences(out):
    for candidates, lr, base in ((2, 0.1, 50), (3, 0.2, 60)):
        edit = chosen("training.lr", candidates=candidates)
        winners = [
            store(out, base + gain, ffn=ffn, training__lr=lr, edit=edit)
            for ffn, gain in (("standard", 0), ("moe", candidates))
        ]
        ask(out, winners)
    assert column(out, "warnings") == {63: "", 60: "", 52: "old-selection", 50: "old-selection"}
    assert column(out, "delta") == {63: 3, 60: None, 52: None, 50: None}


def test_a_row_whose_seeds_all_failed_is_still_listed(out):
    done, (partly, lost) = store_seeds(out, [50, 51]), store_seeds(out, [70, 71], ffn="moe")
    ask(out, [*done, partly], failed=[lost, *store_seeds(out, [1, 2], ffn="consensus")])
    assert [(row["ffn"], row["seeds"], row["seeds_asked"], row["warnings"]) for row in rows_of(out)] == [
        ("moe", "1", "2", "missing-seeds"),
        ("standard", "2", "2", ""),
        ("consensus", "0", "2", "missing-seeds"),
    ]


def test_datasets_and_files_carry_the_names_that_the_user_gave(out):
    for score, name in enumerate(["birds", "cars"]):
        edit = {"dataset.name": "folder", "method.prior": f"content:{score}"}
        spec = store(out, score, split=name, edit=edit).spec
        paths = {"dataset": {"root": f"/data/{name}"}, "method": {"prior": f"/priors/{name}.npy"}}
        spec = spec | {section: spec[section] | own for section, own in paths.items()}
        store(out, score, split=name, edit=edit, fields={"spec": spec})
    assert [(row["protocol"].split(",")[0], row["method.prior"]) for row in rows_of(out)] == [
        ("birds", "birds.npy"),
        ("cars", "cars.npy"),
    ]


def test_frozen_ranks_with_the_trained_rows_and_numbers_sort_as_numbers(out):
    store(out, 50, method="frozen")
    store(out, 40, training__views=12)
    store(out, 60, training__views=4)
    store(out, 30, training__views=4, ffn="moe")
    assert list(column(out, "rank").items()) == [(60, 1), (50, 2), (30, 3), (40, 2)]


def test_a_parents_training_time_counts(out):
    store(out, 50, fields={"timings": {"training": 2.0, "parent": 30.0, "bank": 500.0}})
    assert column(out, "seconds") == {50: 32}


def test_an_add_on_stands_under_the_row_that_it_was_added_to(out):
    for method, score, gain in (("simgcd", 50, 20), ("selex", 60, -15)):
        store(out, score, method=method)
        store(out, score + gain, method=method, edit=addon("ours"))
    assert [(row["method"], row["addons"], row["delta"]) for row in rows_of(out)] == [
        ("selex", "", ""),
        ("selex", "ours", "-15.0"),
        ("simgcd", "", ""),
        ("simgcd", "ours", "20.0"),
    ]


def test_a_row_names_how_its_units_start_and_not_what_follows_from_that(out):
    store(out, 1, ffn="consensus", ffn__init="slice")
    store(out, 2, ffn="consensus", ffn__init="beside")
    settings = {score: set(re.findall(r"\w+=\S+", name)) for score, name in column(out, "name").items()}
    assert settings == {1: {"init=slice"}, 2: {"init=beside"}}


def test_where_filters_rows_and_keeps_their_differences(out):
    store(out, 10)
    for k in (2, 3, 4):
        store(out, 10 + k, ffn="moe", ffn__K=k)
    assert column(out, "delta", where=["K=2", "ffn.K=4"]) == {14: 4, 12: 2}
    for where, message in (
        (["K=5"], "--where: no row has ffn.K=5"),
        (["K=2", "ffn=standard"], "together"),
        (["lr=0.05"], "Did you mean 'training.lr'"),
    ):
        with pytest.raises(InputError, match=message):
            gcdbench.leaderboard(out, where=where)


@pytest.mark.parametrize("function", ["leaderboard", "load_results", "write_report", "status"])
def test_a_list_in_place_of_a_folder_is_refused_with_the_fix(function, out):
    store(out, 10)
    with pytest.raises(InputError, match=r"not list.*its own argument"):
        getattr(gcdbench, function)([out])


@pytest.mark.parametrize(("name", "message"), [("t.xlsx", "cannot write a .xlsx"), ("", "overwritten")])
def test_out_is_never_another_format_or_a_stored_result(name, message, out):
    own = OutputFolder(out).record(store(out, 10).hash).with_name("assignments.csv")
    own.write_text("kept")
    with pytest.raises(InputError, match=message):
        gcdbench.leaderboard(out, out=name or own)
    assert own.read_text() == "kept"

import csv
import json

import pytest

import gcdbench
from gcdbench import InputError, RunRecord
from gcdbench.store.records import OutputFolder
from made_up import store


def rows_of(*folders):
    path = folders[0] / "board.csv"
    gcdbench.leaderboard(*folders, out=path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def cells(text):
    return dict(pair.split("=", 1) for pair in text.split())


def test_a_row_is_a_configuration_over_its_seeds_with_the_sample_deviation(out):
    for seed, score in enumerate([50, 52, 57]):
        store(out, score, seed=seed, seconds=10 * seed)
    store(out, 60, ffn="consensus")
    best, other = rows_of(out)
    assert ",".join(best).startswith(
        "dataset,backbone,method,ffn,K,r,eta,evaluator,views,num_classes,select,seeds,"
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
    shared |= {"class_count_error": "0.0", "trained_parameters": "7", "format": "1"}
    assert {name: cell for name, cell in best.items() if cell} == shared | cells(
        "ffn=consensus K=8 r=0.5 eta=0.5 seeds=1 seeds_asked=1 all=60.0 known=70.0 nmi=30.0 rank=1 "
        "baseline=ffn=standard paired_seeds=1 delta=10.0 known_delta=10.0"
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
    assert [row["rank"] for row in rows_of(out)] == ["1", "2", "1"]


def test_class_counts_of_different_origins_are_never_ranked_together(out):
    for score, count, ffn in ((10, "given", "standard"), (20, "estimate", "standard"), (30, "given", "moe")):
        store(out, score, num_classes=count, ffn=ffn)
    assert [row["all"] for row in rows_of(out)] == ["20.0", "30.0", "10.0"]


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

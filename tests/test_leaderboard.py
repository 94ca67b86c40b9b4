import csv

import pytest

import gcdbench
from gcdbench import RunRecord
from gcdbench.keys import key_of
from gcdbench.records import ClassCount, OutputFolder, Scores
from support import ROOT, tiny_spec


def store(folder, score, split="a", edit=None, **changes):
    identity = tiny_spec(**changes).identity()
    identity["method"] |= edit or {}
    record = RunRecord(
        hash=key_of([identity, split]),
        training="",
        spec={},
        identity=identity,
        fingerprints={"data": "d", "split": split},
        counts={},
        scores=Scores(all=score, known=score + 10, novel=None),
        class_count=ClassCount(value=10, origin="given", error=0),
        metrics={"nmi": score / 2},
        trained_parameters=7,
        history=[],
        diagnostics={},
        warnings={},
        timings={},
        libraries={},
        hardware={},
    )
    record.write(OutputFolder(folder).record(record.hash))


def rows_of(*folders):
    path = folders[0] / "board.csv"
    gcdbench.leaderboard(*folders, out=path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_is_a_configuration_over_its_seeds_with_the_sample_deviation(out):
    for seed, score in enumerate([50, 52, 57]):
        store(out, score, seed=seed)
    store(out, 60, ffn="consensus")
    best, other = rows_of(out)
    assert ",".join(best) == (
        "dataset,backbone,method,ffn,K,r,eta,evaluator,views,num_classes,select,seeds,"
        "all,all_sd,known,known_sd,novel,novel_sd,"
        "class_count,class_count_sd,class_count_origin,class_count_error,class_count_error_sd,nmi,nmi_sd,"
        "seeds_asked,trained_parameters,warnings,format"
    )
    assert (
        ",".join(best.values())
        == "digits,tiny,simgcd,consensus,8,0.5,0.5,classifier,3,given,,1,60.0,,70.0,,,,"
        "10.0,,given,0.0,,30.0,,1,7,,1"
    )
    assert (
        ",".join(other.values())
        == "digits,tiny,simgcd,standard,,,,classifier,3,given,,3,53.0,3.61,63.0,3.61,,,"
        "10.0,0.0,given,0.0,0.0,26.5,1.8,3,7,,1"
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
    store(out, 20, split="a", seed=2, edit={"version": 2})
    found = [(row["fingerprint.split"], row["method.version"], row["all"]) for row in rows_of(out)]
    assert found == [("a", "2", "20.0"), ("a", "1", "10.0"), ("b", "1", "99.0")]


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


def test_text_stays_text_and_numbers_stay_numbers(out):
    for score, note in enumerate(["=1+1", 'a,"b"\né', -0.5]):
        store(out, score, edit={"note": note})
    assert [row["method.note"] for row in rows_of(out)] == ["-0.5", 'a,"b"\né', "'=1+1"]


@pytest.mark.parametrize("path", sorted((ROOT / "leaderboards").glob("*.csv")), ids=lambda path: path.name)
def test_a_committed_leaderboard_has_a_row_for_each_configuration_of_its_config(path):
    specs = gcdbench.make_specs(path.stem)
    with path.open() as file:
        rows = list(csv.DictReader(file))
    listed = [(row["method"], row["ffn"], row["evaluator"]) for row in rows for _ in range(int(row["seeds"]))]
    assert sorted(listed) == sorted((spec.method.name, spec.ffn.name, spec.evaluator.name) for spec in specs)

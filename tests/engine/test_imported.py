"""`gcdbench score`: another program's clusters or features."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gcdbench
from gcdbench import InputError
from support import LeavesAMark, stored, tiny_config
from trees import encoded, noise, write

FROZEN = tiny_config(method="frozen", evaluator="ss-kmeans")


def exported(config=FROZEN):
    gcdbench.prepare_data(write("c.json", pd.Series(config).to_json()), export="split.csv")
    return pd.read_csv("split.csv")


@pytest.fixture
def split():
    return exported()


@pytest.fixture
def theirs(split):
    """The scored images in reverse, with digit 9 in the cluster of digit 0, and so with a known accuracy."""
    rows = split[split["label"].isna()][::-1]
    return pd.DataFrame({"image": rows["image"], "cluster": rows["truth"] % 9})


def accuracy_of(theirs):
    """Of the digits 0 and 9, only the more frequent can be right. All eight nines are scored."""
    return pytest.approx(100 * (1 - ((theirs["cluster"] == 0).sum() - 8) / len(theirs)))


def score(table, config=FROZEN, **options):
    write("theirs.csv", table if isinstance(table, str) else table.to_csv(index=False))
    return gcdbench.score(config, "theirs.csv", **{"name": "theirs", "out": "out"} | options)


def accuracy(table, **options):
    return score(table, replace=True, **options).records[0].scores.all


def test_a_runs_own_assignments_and_features_get_its_scores(out):
    (record,) = gcdbench.run(FROZEN, out).records
    assignments = out / "runs" / record.hash / "assignments.csv"
    outcome = gcdbench.score(FROZEN, assignments, name="theirs", out=out)
    assert outcome.records[0].scores == record.scores
    row = outcome.leaderboard.set_index("name").loc["theirs"]
    assert (row["warnings"], row["rank"], row["delta"]) == ("imported", 1, 0)
    with pytest.raises(InputError, match="made on another split"):
        gcdbench.score(FROZEN | {"dataset.split_seed": 1}, assignments, name="other", out=out)

    names = pd.read_csv(assignments)["image"][::-1]
    features = stored(out, record, "outputs")["features"].numpy()[::-1]
    np.savez("theirs.npz", features=features, images=np.array(names, dtype=str))
    np.save("theirs.npy", features)
    names.to_csv("names.csv")
    for file, images in (("theirs.npz", None), ("theirs.npy", "names.csv")):
        outcome = gcdbench.score(FROZEN, file, name=file, out=out, images=images)
        assert outcome.records[0].scores == record.scores
    with pytest.raises(InputError, match="no new seed"):
        gcdbench.score(FROZEN, "theirs.npz", name="theirs.npy", out=out, seed=1)


def test_rows_are_matched_by_name_however_the_file_was_saved(theirs):
    for content in (
        theirs.to_csv(),
        "\ufeffMy results\r\n\r\n" + theirs.to_csv(index=False, sep=";", lineterminator="\r\n"),
        theirs.assign(cluster=theirs["cluster"] * 7.0).rename(columns=str.title),
        theirs.assign(cluster="group " + theirs["cluster"].astype(str)).to_csv(quoting=csv.QUOTE_ALL),
        theirs.rename(columns={"image": "path", "cluster": "category"}).assign(novel=True, confidence=1),
    ):
        assert accuracy(content) == accuracy_of(theirs)


def test_a_column_is_taken_by_its_name_only_where_one_fits(theirs, split):
    both = theirs.rename(columns={"cluster": "prediction"}).assign(category=split["truth"])
    assert accuracy(both) == accuracy_of(theirs)
    for unclear in (both.rename(columns={"prediction": "y_hat"}), both.assign(cluster=0)):
        with pytest.raises(InputError, match="Set --cluster-column"):
            score(unclear)
    assert accuracy(both.assign(cluster=0), cluster_column="prediction") == accuracy_of(theirs)
    renamed = theirs.rename(columns={"image": "file"}).assign(filename="x")
    with pytest.raises(InputError, match="Set --image-column"):
        score(renamed)
    assert accuracy(renamed, image_column="file") == accuracy_of(theirs)


def test_cluster_names_are_exact_values(theirs):
    names = ["7", "07", "007", "1000", "1e3", str(2**60), str(2**60 + 1), "+7", "-7"]
    assert accuracy(theirs.assign(cluster=[names[each] for each in theirs["cluster"]])) == accuracy_of(theirs)
    for word in ("unknown_", "unlabeled ", "test"):
        assert accuracy(theirs.assign(cluster=word + theirs["cluster"].astype(str))) == accuracy_of(theirs)


@pytest.mark.parametrize(
    "word", ["", "NA", "nan", "<NA>", "None", "NULL", "#N/A", "#REF!", "-1", "-1.0", "inf", "Unknown"]
)
def test_a_missing_prediction_is_refused_unless_the_image_is_not_scored(word, split):
    table = split[["image"]].assign(cluster=split["truth"].astype(str))
    with pytest.raises(InputError, match="8 scored images have no cluster"):
        score(table.replace("9", word))
    assert accuracy(table.assign(cluster=table["cluster"].where(split["label"].isna(), word))) == 100


def test_any_labels_in_the_file_must_agree_with_the_split(split):
    assert accuracy(split.assign(cluster=split["truth"])) == 100
    assert accuracy(split.assign(label="digit " + split["truth"].astype(str), cluster=split["truth"])) == 100
    for table, cause in (
        (exported(FROZEN | {"dataset.split_seed": 1}), "'label' has labels for .* unlabelled here"),
        (exported(FROZEN | {"dataset.labelled_fraction": 0.25}), "'label' has no label for 10 images"),
        (split.assign(truth=split["truth"] % 9), "'truth' divides the images into other classes"),
    ):
        with pytest.raises(InputError, match=f"another split: {cause}"):
            score(table.assign(cluster=0))


@pytest.mark.parametrize(
    ("heading", "yes", "no"),
    [
        ("labelled", True, False),
        ("Labeled", "yes", ""),
        ("is_labeled", 1, 0),
        ("mask_lab", 1.0, 0.0),
        ("is_unlabelled", False, True),
        ("split", True, False),
        ("part", "labeled", "unlabeled"),
    ],
)
def test_a_column_that_marks_the_labelled_images_must_agree_with_the_split(heading, yes, no, split):
    def marked(table):
        flags = {heading: np.where(table["label"].notna(), yes, no)}
        return table[["image"]].assign(label=table["truth"], cluster=table["truth"], fold=0, **flags)

    assert accuracy(marked(split)) == accuracy(marked(split)[split["label"].isna()]) == 100
    other = marked(exported(FROZEN | {"dataset.split_seed": 1}))
    arrays = {"images": np.array(other["image"], dtype=str), heading: np.array(other[heading].tolist())}
    np.savez("a.npz", features=np.eye(len(other)), **arrays)
    for file in (write("a.csv", other.to_csv()), "a.npz"):
        with pytest.raises(InputError, match=f"another split: '{heading}' has labels for"):
            gcdbench.score(FROZEN, file, name="x", out="out")


def test_the_labels_beside_features_must_agree_too():
    other = exported(FROZEN | {"dataset.split_seed": 1})
    features, names = np.eye(len(other)), np.array(other["image"], dtype=str)
    np.savez("a.npz", features=features, images=names, labels=other["label"].fillna(-1))
    np.save("a.npy", features)
    for file, images in (("a.npz", None), ("a.npy", "split.csv")):
        with pytest.raises(InputError, match="made on another split"):
            gcdbench.score(FROZEN, file, name="x", out="out", images=images)


def test_a_wrong_table_is_explained(theirs):
    first = theirs["image"].iloc[0]
    for table, message in (
        (theirs.replace(first, "stranger"), rf"(?s)lacks 1 of .*{first}.*1 names.*stranger"),
        (pd.concat([theirs, theirs[:1]]), "twice"),
        (theirs.assign(cluster=0.5), "not a probability"),
        (theirs.assign(cluster="0,5"), "not a probability"),
        (theirs[["image"]], "has no cluster column"),
        (theirs.to_csv(index=False, sep=" "), "Spaces do not separate columns"),
    ):
        with pytest.raises(InputError, match=message):
            score(table)
    extra = pd.DataFrame({"image": ["stranger"], "cluster": [0]})
    assert "stranger" in score(pd.concat([theirs, extra])).records[0].warnings["unknown-images"]


def test_a_seed_needs_its_own_predictions_and_is_not_replaced_silently(theirs):
    renamed, another = theirs.assign(cluster=9 - theirs["cluster"])[::-1], theirs.replace(1, 2)
    score(theirs)
    for repeat in (theirs, renamed):
        with pytest.raises(InputError, match=r"same predictions as seed 0 .* no new seed"):
            score(repeat, seed=1, replace=True)
    with pytest.raises(InputError, match="--seed 1, or add --replace"):
        score(another)
    score(renamed)
    assert score(another, seed=1).leaderboard["seeds"].tolist() == [2]


def test_an_imported_row_is_as_current_as_the_data_that_it_was_scored_on():
    config = tiny_config(method="frozen", dataset="folder", dataset__root="photos")

    def add_images(seeds):
        for seed in seeds:
            write(f"photos/{'abcd'[seed % 4]}/{seed}.png", encoded(noise(seed)))

    def replaced(table):
        return set(table.loc[table["warnings"].fillna("").str.contains("old-data"), "method"])

    add_images(range(16))
    gcdbench.run(config, "out")
    add_images([16])
    split = exported(config)
    score(split.assign(cluster=split["truth"]), config)
    assert replaced(gcdbench.leaderboard("out", include_replaced=True)) == {"frozen"}
    add_images([17])
    gcdbench.run(config, "out")
    assert "theirs" in replaced(gcdbench.leaderboard("out", include_replaced=True))


def test_a_twin_of_a_labelled_image_needs_no_prediction_and_earns_nothing():
    np.savez("d.npz", images=np.stack([noise(seed) for seed in range(4)] * 6), labels=np.tile(range(4), 6))
    config = tiny_config(method="frozen", dataset="table", dataset__root="d.npz")
    novel = exported(config).query("truth >= 2")
    (record,) = score(novel[["image"]].assign(cluster=0), config).records
    assert (record.scores.all, record.scores.known, record.counts["scored"]) == (50, None, 12)


def test_only_the_configs_split_must_be_one(theirs):
    config = {key: value for key, value in FROZEN.items() if not key.startswith("method")}
    assert accuracy(theirs, config=config | {"grid": {"method": ["cms", "simgcd"]}}) == accuracy_of(theirs)
    with pytest.raises(InputError, match=r"several values of dataset\.split_seed"):
        score(theirs, FROZEN | {"grid": {"dataset.split_seed": [0, 1]}})
    with pytest.raises(InputError, match="--set held_out=false"):
        score(theirs, overrides=["held_out=true"])


def test_pickled_arrays_are_refused():
    np.savez("theirs.npz", features=np.array([LeavesAMark()]))
    with pytest.raises(InputError, match="never loaded"):
        gcdbench.score(FROZEN, "theirs.npz", name="x", out="out")
    assert not Path("unpickled").exists()

"""Identical images, long-tailed draws, and splits that are exported or given by a table."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.config.validation import Validation
from gcdbench.data.split import load_split
from gcdbench.data.validation import validation_split
from support import build, tiny_config
from trees import encoded, noise, write


@pytest.fixture
def photos():
    for seed in range(24):
        write(f"photos/{['wren', '=1+1', 'owl', 'é'][seed % 4]}/{seed}.png", encoded(noise(seed)))


def split_of(name, **params):
    return load_split(build("dataset", name, **params))


def by_image(split):
    """Each image's true class, and whether it is labelled."""
    rows = zip(split.visible.images.digests, split.truth, split.visible.labels, strict=True)
    return {digest: (split.class_names[truth], label >= 0) for digest, truth, label in rows}


def copies_of_ten_images():
    images = np.stack([noise(seed) for seed in range(10)] * 4)
    np.savez("copies.npz", images=images, labels=np.tile(range(10), 4))
    return split_of("table", root="copies.npz")


def test_an_image_with_a_labelled_twin_is_not_scored():
    split = copies_of_ten_images()
    labels = split.visible.labels
    seen = np.isin(split.truth, labels)  # each class is one image
    assert split.scored.tolist() == (~seen).tolist()
    assert split.summary[-1].endswith(f"are not scored: {(seen & (labels < 0)).sum()}.")
    official = replace(split, is_reference=True)
    assert official.scored.tolist() == (labels < 0).tolist() != split.scored.tolist()
    assert official.fingerprint != split.fingerprint


def test_twins_are_not_scored_in_validation_either():
    split = copies_of_ten_images()
    smaller = validation_split(split.visible, split.known_names, Validation())
    assert smaller.scored.tolist() == (smaller.truth >= smaller.visible.num_known).tolist()
    assert smaller.scored.sum() < (smaller.visible.labels < 0).sum()


def test_a_held_out_copy_of_a_labelled_image_is_left_out(fake_cub):
    dataset = build("dataset", "cub", root=fake_cub, known_classes=2, labelled_fraction=1.0)
    for bird in ("001.Bird", "004.Bird"):  # a labelled image, and an unlabelled one
        shutil.copy(fake_cub / "images" / bird / "8.jpg", fake_cub / "images" / bird / "9.jpg")
    held_out = load_split(dataset, held_out=True).held_out
    birds = [int(each.name[:3]) - 1 for each in held_out.images.pictures]
    assert (sorted(birds), held_out.truth.tolist()) == ([1, 2, 3], birds)


def test_copies_that_cannot_inflate_a_score_are_only_reported(photos):
    shutil.copy("photos/é/3.png", "photos/é/copy.png")
    split = split_of("folder", root="photos")
    assert (split.warnings(), split.summary[-1].endswith("é/copy.png of é/3.png.")) == ({}, True)


def test_imbalance_draws_a_seeded_exponential_tail():
    first, again, other = (
        split_of("digits", images_per_class=100, imbalance=10, split_seed=seed) for seed in (0, 0, 1)
    )
    assert sorted(np.bincount(first.truth)) == [10, 13, 17, 22, 28, 36, 46, 60, 77, 100]
    assert by_image(first) == by_image(again)
    assert np.bincount(first.truth).tolist() != np.bincount(other.truth).tolist()
    assert np.bincount(split_of("digits", images_per_class=2, imbalance=1000).truth).min() == 1


def test_imbalance_leaves_the_held_out_images_alone(fake_cub):
    params = {"root": fake_cub, "known_classes": 2, "imbalance": 3}
    split = load_split(build("dataset", "cub", **params), held_out=True)
    assert (sorted(np.bincount(split.truth)), len(split.held_out.images)) == ([2, 3, 4, 6], 4)


def test_two_tables_on_an_axis_give_two_runs_and_a_moved_copy_gives_none(photos, out):
    gcdbench.prepare_data("folder", "photos", export="a.csv")
    gcdbench.prepare_data("folder", "photos", export="b.csv", overrides=["split_seed=1"])
    shutil.copy("a.csv", "copy.csv")
    config = tiny_config(dataset="table", dataset__truth_column="truth", method="frozen")
    hashes = gcdbench.plan(config | {"grid": {"dataset.root": ["a.csv", "b.csv", "copy.csv"]}}, out).hashes
    assert hashes[0] == hashes[2] != hashes[1]


def test_an_exported_split_loads_as_the_same_split(cli, photos):
    write(
        "c.yaml",
        "method: frozen\nbackbone: tiny\n"
        "dataset: {name: folder, root: photos, known_classes: [wren, '=1+1']}",
    )
    for _ in range(2):
        status, printed = cli("data", "c.yaml", "--export", "photos/split.csv")
        assert (status, "Wrote photos/split.csv" in printed) == (0, True)
    original = split_of("folder", root="photos", known_classes=["wren", "=1+1"])
    loaded = split_of("table", root="photos/split.csv", truth_column="truth")
    assert by_image(loaded) == by_image(original)
    assert (sorted(loaded.known_names), loaded.visible.num_classes) == (["=1+1", "wren"], 4)
    with Path("photos/split.csv").open(encoding="utf-8") as file:
        names = [row["image"].lstrip("'") for row in csv.DictReader(file)]
    assert names == [picture.name for picture in original.visible.images.pictures]
    assert split_of("table", root="photos/split.csv").truth is None


def test_images_without_files_are_exported_by_name():
    gcdbench.prepare_data("digits", overrides=["images_per_class=2"], export="split.csv")
    rows = Path("split.csv").read_text().splitlines()
    assert (rows[0], len(rows)) == ("image,path,label,truth", 21)
    assert "digit-0009,,,9" in rows


@pytest.mark.parametrize("row", ["owl,wren", "owl,", ","])
def test_a_label_must_agree_with_its_true_class(row, photos):
    write("t.csv", f"path,label,truth\nphotos/wren/0.png,wren,wren\nphotos/owl/2.png,{row}\n")
    with pytest.raises(InputError, match=r"line 3: .* Every image needs a true class"):
        split_of("table", root="t.csv", truth_column="truth")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "table --root t.csv --export t.csv",
            "is the input, and would be overwritten. Choose another --export",
        ),
        ("folder --root . --export t.csv", "belongs to the input"),
        ("digits --export t.csv/s.csv", "is not a folder. Choose another --export"),
        ("digits --export t.xlsx", "--export: this command cannot write a .xlsx file"),
        ("c.yaml --export s.csv", "has 2 datasets or splits. Choose one with --set"),
    ],
)
def test_a_wrong_export_is_refused_and_nothing_is_written(arguments, message, cli):
    write("t.csv", "path,label\n")
    write("c.yaml", "method: frozen\nbackbone: tiny\ndataset: digits\ngrid: {dataset.split_seed: [0, 1]}")
    status, printed = cli("data", *arguments.split())
    assert (status, message in printed) == (2, True), printed
    assert (sorted(map(str, Path().iterdir())), Path("t.csv").read_text()) == (
        ["c.yaml", "t.csv"],
        "path,label\n",
    )

"""Which classes a user's folders and labels stand for, and in which order."""

import json
import re
import shutil

import pandas as pd
import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.data.split import load_split
from support import build, tiny_config
from trees import encoded, noise, write


def put(*names):
    for seed, name in enumerate(names):
        write(name, encoded(noise(seed)))


def split_of(root="d", **params):
    return load_split(build("dataset", "table" if "." in root else "folder", root=root, **params))


def class_folders(names):
    put(*(f"d/{name}/{n}.png" for name in names for n in range(2)))


def test_numbered_classes_sort_as_numbers_unless_they_are_text():
    class_folders([*range(12), "other"])
    assert split_of().class_names == [*map(str, range(12)), "other"]
    assert split_of(known_classes=[0, 1, 2, 3]).known_names == ["0", "1", "2", "3"]
    assert split_of(known_classes=[0, 1, 2, 3], numeric_labels=False).known_names == ["0", "1", "10", "11"]


def test_a_stored_run_from_before_the_numeric_order_keeps_its_split():
    class_folders(range(12))
    (spec,) = gcdbench.make_specs(
        tiny_config(dataset="folder", dataset__root="d", dataset__known_classes=[1, 2])
    )
    stored = spec.model_dump(mode="json", exclude={"given": True, "dataset": {"numeric_labels"}})
    dataset = gcdbench.RunSpec.from_record(stored).dataset
    assert split_of(**dataset.model_dump(exclude={"name", "root"})).known_names == ["1", "10"]


def test_indices_that_could_be_names_of_other_classes_are_refused():
    class_folders(["01", "02", "03", "10"])
    with pytest.raises(InputError, match=r'dataset.known_classes: .* \["01", "02"\]'):
        split_of(known_classes=[1, 2])
    assert split_of(known_classes=["01", "02"]).known_names == ["01", "02"]
    assert split_of(known_classes=[0, 1]).known_names == ["01", "02"]


@pytest.mark.parametrize("form", [{}, {"sep": ";", "decimal": ","}, {"float_format": "%.18e"}])
def test_the_decimals_that_pandas_writes_in_a_column_with_gaps_are_dropped(form):
    put(*(paths := [f"{n}.png" for n in range(4)]))
    pd.DataFrame({"path": paths, "label": [2, 10, None, None], "truth": [2, 10, 2, 11]}).to_csv(
        "t.csv", **form
    )
    assert split_of("t.csv", truth_column="truth").class_names == ["2", "10", "11"]
    assert split_of("t.csv").known_names == ["2", "10"]
    as_written = pd.read_csv("t.csv", dtype=str, sep=form.get("sep", ","))["label"][:2]
    assert split_of("t.csv", numeric_labels=False).known_names == sorted(as_written)


def test_wide_digits_are_the_same_number():
    put("0.png", "1.png", "2.png")
    write("t.csv", "path,label\n0.png,\uff12\n1.png,2\n2.png,\n")
    assert split_of("t.csv").known_names == ["2"]


def test_the_advice_on_a_doubtful_name_keeps_the_other_markers():
    class_folders(["a", "unknown", "untagged"])
    with pytest.raises(InputError, match=r"'unknown' may be a class.*dataset\.unlabelled") as caught:
        split_of()
    if_no_label, if_class = map(json.loads, re.findall(r"\[.*?\]", str(caught.value)))
    assert split_of(unlabelled=if_no_label).known_names == ["a"]
    assert split_of(unlabelled=if_class).known_names == ["a", "unknown"]


@pytest.mark.parametrize(
    "folders",
    [
        ["images", "annotations/trimaps"],
        ["JPEGImages", "SegmentationClass"],
        ["train", "train_masks"],
        ["img", "gt"],
        ["covid/images", "covid/masks", "normal/images"],
        ["cat", "dog", "unlabelled", "Ground Truth"],
    ],
    ids=lambda folders: folders[1],
)
def test_masks_are_no_class_and_no_part_of_one(folders):
    class_folders(folders)
    with pytest.raises(InputError, match=r"masks or annotations.*dataset\.layout"):
        split_of()
    assert len(split_of(layout="classes").visible.images) == 2 * len(folders)


def test_a_class_may_be_called_mask_and_annotations_may_hold_no_images():
    class_folders(["mask", "no_mask"])
    write("d/annotations/0.xml", "<annotation/>")
    assert split_of().class_names == ["mask", "no_mask"]


def test_masks_beside_a_table_are_not_taken_for_unlabelled_images():
    class_folders(["images", "masks"])
    write("d/labels.csv", "path,label\nimages/0.png,cat\n")
    split = split_of()
    assert sorted(each.name for each in split.visible.images.pictures) == ["images/0.png", "images/1.png"]
    assert any("masks or annotations" in line for line in split.summary)


def test_copies_in_two_classes_are_refused_or_left_out_before_the_draw():
    class_folders("abcd")
    clean = split_of()
    write("d/a/copy.png", encoded(noise(99)))
    shutil.copy("d/a/copy.png", "d/c/copy.png")
    with pytest.raises(InputError, match=r"dataset.skip_conflicts.*\n  a/copy.png \(a\), c/copy.png \(c\)"):
        split_of()
    split = split_of(skip_conflicts=True)
    assert (split.fingerprint, list(split.left_out)) == (clean.fingerprint, ["a/copy.png", "c/copy.png"])
    assert "different labels" in split.warnings()["left-out"]


@pytest.mark.parametrize("root", ["d", "d/t.csv"])
@pytest.mark.parametrize("label", ["b", ""])
def test_a_file_that_a_table_lists_with_two_labels_can_be_left_out(label, root):
    put("d/0.png", "d/1.png", "d/2.png")
    write("d/t.csv", f"path,label\n0.png,a\n1.png,a\n2.png,\n./1.png,{label}\n")
    with pytest.raises(InputError, match=r"dataset.skip_conflicts.*\n  lines 3 and 5"):
        split_of(root)
    split = split_of(root, skip_conflicts=True)
    assert (list(split.left_out), split.known_names, len(split.visible.images)) == (["1.png"], ["a"], 2)


@pytest.mark.parametrize(
    ("root", "content", "message"),
    [
        ("d/train.txt", "images/0.png\nimages/1.png\n", "plain list with no header.*`path,label`.$"),
        ("d/train.txt", "images/0.png 0\nimages/1.png 1\n", "plain list with no header.*Spaces do not"),
        ("d/train.txt", "path label\nimages/0.png 0\n", "Spaces do not separate"),
        ("d/train.txt", "path,label\nimages/0.png 0\n", "more than a path.*Spaces do not separate"),
        ("d", "images/0.png 0\nimages/1.png 1\n", r"(?s)in the one folder.*train\.txt is a plain list"),
    ],
)
def test_a_plain_list_of_paths_is_named_as_the_cause(root, content, message):
    class_folders(["images"])
    write("d/train.txt", content)
    with pytest.raises(InputError, match=message):
        split_of(root)

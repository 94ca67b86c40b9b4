from pathlib import Path

import numpy as np
import pytest

from gcdbench import InputError
from gcdbench.data.split import load_split
from support import SHARED_DATA, LeavesAMark, build, needs_shared_data

IMAGES = np.random.default_rng(0).integers(256, size=(8, 5, 6, 3), dtype=np.uint8)
LABELS = np.arange(8) // 2


def split_of(**arrays):
    np.savez_compressed("t.npz", **{"images": IMAGES, "labels": LABELS} | arrays)
    return load_split(build("dataset", "table", root="t.npz"))


@needs_shared_data
def test_the_cifar100_subset_with_80_known_classes():
    visible = load_split(
        build("dataset", "table", root=SHARED_DATA / "cifar100-subset.npz", known_classes=80)
    ).visible
    assert (len(visible.images), (visible.labels >= 0).sum(), visible.num_classes) == (4000, 1600, 100)


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], LABELS.astype(np.uint8), LABELS * 1.0, 10 * LABELS + 1, np.array(list("aabbccdd"))],
    ids=["a column", "bytes", "floats", "gaps", "names"],
)
def test_labels_in_any_plain_form_give_the_same_split(labels):
    clean = split_of()
    assert (clean.visible.num_known, clean.visible.num_classes) == (2, 4)
    assert split_of(labels=labels).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "images", [IMAGES, IMAGES[..., 0], IMAGES[..., :1]], ids=["rgb", "grey", "one channel"]
)
def test_each_image_keeps_its_pixels_name_and_class(images):
    split = split_of(images=images, filenames=[f"é {row}.png" for row in range(8)])
    for picture, target in zip(split.visible.images.pictures, split.truth, strict=True):
        row = int(picture.name[2])
        assert (np.asarray(picture.open()) == images[row].reshape(5, 6, -1)).all()
        assert target == LABELS[row]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "with the channels last"),
        ({"images": IMAGES[:0]}, r"has the shape \(0,"),
        ({"images": IMAGES / 255}, "holds float64. Scale it"),
        ({"labels": LABELS[:7]}, "8 images and 7 labels"),
        ({"filenames": ["a"]}, "8 images and 1 filenames"),
        ({"labels": np.eye(4)[LABELS]}, "one class for each image"),
        ({"labels": LABELS - 2}, "whole numbers from 0 with -1 for no label"),
        ({"labels": LABELS / 2}, "whole numbers from 0 with -1 for no label"),
        ({"class_names": ["a"]}, "1 class_names, and the label 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arrays_are_explained(arrays, message):
    with pytest.raises(InputError, match=message):
        split_of(**arrays)


@pytest.mark.parametrize("labels", [LABELS - 1, list("  aabbcc")])
def test_minus_one_or_an_empty_name_is_no_label(labels):
    split = split_of(labels=labels)
    assert (split.truth, sorted(split.visible.labels)) == (None, [-1, -1, 0, 0, 1, 1, 2, 2])


def test_objects_are_never_unpickled():
    with pytest.raises(InputError, match=r"`labels` .* holds Python objects"):
        split_of(labels=np.array([LeavesAMark()] * 8))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("data.npx", r"does not exist. Did you mean .*data\.npz"),
        (".", "is a folder"),
        ("data.npz", "has no array `images`, only: x, y"),
        ("cut.npz", "is not a complete .npz file"),
    ],
)
def test_a_wrong_file_is_explained(root, message):
    np.savez("data.npz", x=IMAGES, y=LABELS)
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    with pytest.raises(InputError, match=message):
        build("dataset", "table", root=root).listing()

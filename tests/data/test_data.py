import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

import gcdbench
from gcdbench import InputError
from gcdbench.data.augmentations.base import centre_crop
from gcdbench.data.split import load_split
from support import SHARED_DATA, build, needs_shared_data


@pytest.mark.slow
@needs_shared_data
def test_frozen_kmeans_on_real_birds_scores_about_66(out):
    config = {
        "dataset": {"name": "cub", "root": SHARED_DATA / "cub50", "known_classes": 25},
        "backbone": {"name": "dinov2-vits14", "image_size": 112},
        "method": "frozen",
        "seeds": [0, 1, 2],
    }
    outcome = gcdbench.run(config, out, cpus_per_trial=1)
    assert outcome.leaderboard["all"][0] == pytest.approx(66, abs=2)


def test_known_classes_as_a_list_are_renumbered_first(fake_cub):
    split = load_split(build("dataset", "cub", root=fake_cub, known_classes=[3, 1]))
    birds = np.array([int(picture.name[:3]) - 1 for picture in split.visible.images.pictures])
    assert split.truth.tolist() == [{3: 0, 1: 1, 0: 2, 2: 3}[bird] for bird in birds]
    labelled = split.visible.labels >= 0
    assert (len(birds), labelled.sum(), set(birds[labelled])) == (24, 6, {1, 3})
    assert (split.visible.labels[labelled] == split.truth[labelled]).all()


def test_the_order_of_images_says_nothing_of_class(fake_cub):
    split = load_split(build("dataset", "cub", root=fake_cub, known_classes=2))
    assert (np.diff(split.truth) != 0).sum() > 12  # 3 in the order of the listing
    assert list(split.visible.images.digests) == sorted(split.visible.images.digests)


def test_the_splits_seed_is_its_own():
    first, second = (load_split(build("dataset", "digits", split_seed=seed)).visible for seed in (0, 1))
    assert first.images.fingerprint == second.images.fingerprint
    assert (first.labels >= 0).sum() == (second.labels >= 0).sum() == 450
    assert (first.labels != second.labels).any()


@pytest.mark.parametrize("shape", [(500, 333), (224, 301), (8, 8), (37, 90)])
@pytest.mark.parametrize("size", [112, 224])
def test_the_centre_crop_equals_torchvisions(shape, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    resized = transforms.Resize(int(size / 0.875), transforms.InterpolationMode.BICUBIC)(image)
    assert np.array_equal(centre_crop(image, size), transforms.CenterCrop(size)(resized))


@pytest.mark.parametrize("flip", [True, False])
def test_the_crop_reaches_every_offset_and_flips_only_if_asked(flip):
    pixels = np.arange(16 * 16, dtype=np.uint8).reshape(16, 16)
    crop, random = build("augmentation", "crop", flip=flip), np.random.default_rng(0)
    seen = {crop(Image.fromarray(pixels), 14, random).tobytes() for _ in range(300)}
    windows = [pixels[top : top + 14, left : left + 14] for top in range(3) for left in range(3)]
    assert seen == {window[:, ::step].tobytes() for window in windows for step in ((1, -1) if flip else (1,))}


def test_unreadable_images_are_all_listed_before_any_work(fake_cub):
    (fake_cub / "images/001.Bird/8.jpg").unlink()
    (fake_cub / "images/002.Bird/8.jpg").write_text("not a picture")
    with pytest.raises(
        InputError, match=r"(?s)2 images.*001.Bird/8.jpg: missing.*002.Bird/8.jpg: not a readable"
    ):
        load_split(build("dataset", "cub", root=fake_cub.parent, known_classes=2))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, r"has 4 classes \(0 to 3\).*standard split.*such as 2"),
        ({"known_classes": 9}, "nearest valid value is 4"),
        ({"known_classes": [0, 7]}, "lacks 1 of the list, such as 7"),
        ({"known_classes": 1, "labelled_fraction": 0.1}, "0 of 24 images would be labelled"),
        ({"known_classes": 4, "labelled_fraction": 1.0}, "24 of 24 images would be labelled"),
    ],
)
def test_an_impossible_split_is_explained(params, message, fake_cub):
    with pytest.raises(InputError, match=message):
        load_split(build("dataset", "cub", root=fake_cub, **params))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("images.txt", "1 a.jpg\nsecond\n", "images.txt, line 2"),
        ("image_class_labels.txt", "1 1\n", "no number for image 2"),
        ("images.txt", "", "lists no training image"),
    ],
)
def test_a_damaged_list_is_explained(name, text, message, fake_cub):
    (fake_cub / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_split(build("dataset", "cub", root=fake_cub, known_classes=2))

"""Views that are cut from resized images, against the augmentation itself."""

import numpy as np
import pytest
import torch

import gcdbench
from gcdbench import InputError
from gcdbench.data.augmentations.base import centre_crop
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.engine import hardware
from gcdbench.engine.views import resident
from gcdbench.engine.views.pixels import Pick, Pixels
from gcdbench.grid import memory
from support import assert_identical, build, tiny_config
from trees import noise

SHAPES = [(24, 24), (37, 91), (130, 47), (9, 14), (18, 18), (19, 400)]
PICTURES = [Picture(str(row), np.asarray(noise(row, SHAPES[row % 6]))) for row in range(70)]
IMAGES = Images(PICTURES, [picture.digest() for picture in PICTURES])
ROWS = [np.array([69, 0, 64, 63, 0, 1, 2]), np.array([3, 4, 5])]


def plain(rows, view, backbone):
    """Opens each image, and normalises what `view` makes of it."""
    views = np.array([view(PICTURES[row].open(), place) for place, row in enumerate(rows)])
    mean, std = torch.tensor(
        [backbone.architecture.mean, backbone.architecture.std], device=hardware.device()
    )
    return ((torch.from_numpy(views).to(hardware.device()) / 255 - mean) / std).permute(0, 3, 1, 2)


@pytest.fixture(params=["card", "main memory", "disk"])
def place(request, monkeypatch):
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 10**9 * (request.param == "card"))
    monkeypatch.setattr(hardware, "room_in_main_memory", lambda: 10**9 * (request.param != "disk"))
    return request.param


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("params", "is_indexed"),
    [
        ([{}, {"flip": False}], True),
        ([{"crop_fraction": 0.5}] * 2, True),
        ([{"crop_fraction": 1.0}] * 3, True),
        ([{}, {"crop_fraction": 0.5}], False),
        ([{}, {"name": "randaugment"}], False),
    ],
    ids=str,
)
def test_a_view_has_the_pixels_that_its_augmentation_gives(params, is_indexed, place, device):
    backbone = build("backbone", "tiny", image_size=16)
    augmentations = [build("augmentation", **{"name": "crop"} | own) for own in params]
    pixels, random = Pixels(IMAGES, backbone, augmentations), np.random.default_rng(0)
    picks = [Pick(rows, random.integers(2**63, size=(len(rows), len(params)))) for rows in ROWS]
    for (rows, seeds), batch in zip(picks, pixels.read(picks), strict=True):
        expected = [
            plain(rows, lambda image, n, a=each, s=own: a(image, 16, np.random.default_rng(s[n])), backbone)
            for each, own in zip(augmentations, seeds.T, strict=True)
        ]
        assert_identical(batch, torch.cat(expected))
    for rows, batch in zip(ROWS, pixels.read(list(map(Pick, ROWS))), strict=True):
        assert_identical(batch, plain(rows, lambda image, _: centre_crop(image, 16), backbone))
    kept = resident.get(pixels.resized_key)
    assert bool(kept) == is_indexed
    if kept:
        assert (kept.on_the_card is not None, kept._file._rolled) == (place == "card", place == "disk")


def test_a_grid_decodes_each_image_once(out, monkeypatch):
    opened, open_picture = [], Picture.open
    monkeypatch.setattr(
        Picture, "open", lambda self, side=None: opened.append(self) or open_picture(self, side)
    )
    config = tiny_config(training__views="live", seeds=[0, 1], grid={"method": ["simgcd", "selex"]})
    assert len(gcdbench.run(config, out).records) == 4
    assert len(opened) == len(set(opened)) == 80


def test_a_run_that_reads_each_image_once_keeps_none(out, monkeypatch):
    monkeypatch.setattr(resident, "keep", lambda *_, **__: pytest.fail("it kept the images"))
    assert len(gcdbench.run(tiny_config(method="frozen"), out).records) == 1


def test_images_that_fit_neither_in_memory_nor_on_the_disk_are_refused_at_the_start(out, monkeypatch):
    monkeypatch.setattr(memory, "expected_bytes", lambda *_: 10**15)
    with pytest.raises(InputError, match="GCDBENCH_CACHE: the resized images"):
        gcdbench.run(tiny_config(training__views="live"), out)

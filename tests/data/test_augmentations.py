"""A view depends on its image and its seed alone, whichever generator its augmentation draws from."""

import os
import random as python_random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from gcdbench import InputError
from gcdbench.data.images import Picture
from gcdbench.engine import hardware
from gcdbench.engine.views.ahead import in_workers
from gcdbench.engine.views.pixels import render
from gcdbench.extend import Crop
from support import build
from trees import noise

PICTURES = [Picture("", np.asarray(noise(0, (24, 24))))] * 12


def after_the_crop(change):
    class Plugin(Crop):
        def __call__(self, image, size, random):
            return change(super().__call__(image, size, np.random.default_rng(0)))

    return Plugin(Crop.Params(name="plugin"))


def with_noise(draw):
    return after_the_crop(lambda view: Image.fromarray((np.asarray(view) * draw()).astype(np.uint8)))


AUGMENTATIONS = {
    "color-jitter": build("augmentation", "color-jitter"),
    "randaugment": build("augmentation", "randaugment"),
    "torchvision": after_the_crop(
        transforms.Compose([transforms.ColorJitter(0.4), transforms.RandAugment()])
    ),
    "torchvision v2": after_the_crop(v2.Compose([v2.RandomResizedCrop(16), v2.TrivialAugmentWide()])),
    "torch": with_noise(lambda: torch.rand_like(torch.empty(16, 16, 3)).numpy()),
    "python": with_noise(python_random.random),
    "numpy": with_noise(np.random.rand),
}


def views(augmentation, workers=1, seeds=range(12)):
    def one(seed):
        return render(PICTURES[:1], [augmentation], np.array([[seed]]), 16)[0, 0]

    with hardware.using(workers, gpu=0):
        return np.stack(list(in_workers(one, seeds)))


def global_states():
    return torch.get_rng_state().tolist(), python_random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("augmentation", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_views_repeat_on_any_number_of_workers_and_leave_the_global_generators_alone(augmentation):
    before = global_states()
    first = views(augmentation, workers=2)
    assert global_states() == before
    torch.rand(1), python_random.random(), np.random.rand()
    assert np.array_equal(views(augmentation), first)
    assert np.array_equal(views(augmentation, seeds=[7]), first[7:8])
    assert len({view.tobytes() for view in first}) > 9


@pytest.mark.parametrize(
    ("name", "params", "transform"),
    [
        ("color-jitter", {"contrast": 0.2, "saturation": 0.3}, transforms.ColorJitter(0.4, 0.2, 0.3, 0.1)),
        ("randaugment", {"num_ops": 3, "magnitude": 20}, transforms.RandAugment(3, 20)),
    ],
)
def test_the_built_ins_equal_the_crop_followed_by_torchvisions_transform(name, params, transform):
    for seed in range(5):
        random = np.random.default_rng(seed)
        cropped = build("augmentation", "crop")(noise(0), 16, random)
        torch.manual_seed(int(random.integers(2**63)))
        assert build("augmentation", name, **params)(noise(0), 16, np.random.default_rng(seed)) == transform(
            cropped
        )


def test_workers_are_other_processes_and_their_errors_keep_their_message(tmp_path):
    with hardware.using(2, gpu=0):
        assert len(set(in_workers(lambda _: os.getpid(), range(4))) - {os.getpid()}) == 2
        with pytest.raises(InputError, match=r"^Cannot decode .*gone\.png: missing\.$"):
            list(in_workers(Picture.open, [PICTURES[0], Picture("gone", tmp_path / "gone.png")]))

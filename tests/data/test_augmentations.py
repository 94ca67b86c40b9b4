"""A view depends on its image and its seed alone, whichever generator its augmentation draws from."""

import random as python_random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from gcdbench import InputError
from gcdbench.data.images import Picture
from gcdbench.data.views import render, render_in_processes
from gcdbench.extend import Augmentation, Crop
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


def views(augmentation, threads=1, seeds=range(12)):
    return render(PICTURES[: len(seeds)], [[(augmentation, seed)] for seed in seeds], 16, threads)[0]


def global_states():
    return torch.get_rng_state().tolist(), python_random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("augmentation", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_views_repeat_on_any_number_of_threads_and_leave_the_global_generators_alone(augmentation):
    before = global_states()
    first = views(augmentation, threads=4)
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


@pytest.mark.parametrize("shape", [(24, 24), (37, 91), (130, 47), (9, 14)])
@pytest.mark.parametrize("second_fraction", [0.875, 0.5])
def test_views_that_share_one_resizing_equal_those_made_alone(shape, second_fraction):
    picture = Picture("", np.asarray(noise(0, shape)))
    crops = [Crop(Crop.Params(name="crop", crop_fraction=each)) for each in (0.875, second_fraction)]
    together = render([picture], [[(crop, seed) for seed, crop in enumerate(crops)]], 16, 1)[:, 0]
    alone = [crop(picture.open(), 16, np.random.default_rng(seed)) for seed, crop in enumerate(crops)]
    assert np.array_equal(together, np.stack(alone))


@pytest.mark.slow
def test_worker_processes_make_the_same_views_and_leave_a_plugin_to_threads(tmp_path):
    class InThisProcess(Augmentation):
        def __call__(self, image, size, random):
            seen.append(image)
            return image.resize((size, size))

    seen, crop = [], build("augmentation", "crop")
    for views in ([[(crop, seed), None] for seed in range(5)], [[(InThisProcess(None), 0)]] * 5):
        in_processes = render_in_processes(PICTURES[:5], views, 16, 2)
        assert np.array_equal(in_processes, render(PICTURES[:5], views, 16, 1))
    assert len(seen) == 2 * 5
    with pytest.raises(InputError, match=r"gone\.png: missing"):
        render_in_processes([Picture("gone", tmp_path / "gone.png")], [[None]], 16, 2)

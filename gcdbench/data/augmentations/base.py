"""The base class of augmentations, and the centre crop that evaluation uses."""

from abc import ABC, abstractmethod

import numpy as np
from PIL import Image

from gcdbench.core.registry import Component, ComponentSpec

STANDARD_CROP_FRACTION = 224 / 256


class Augmentation(Component, ABC):
    """The base class of augmentations, which make the random views that a method trains on.

    Args:
        params: The augmentation's settings, an instance of its `Params`.
    """

    kind = "augmentation"

    def __init__(self, params: ComponentSpec) -> None:
        self.params = params

    @abstractmethod
    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        """Makes one random view of an image. It may be called from several threads at once.

        torch's generator is seeded for every view too, so torchvision's transforms are repeatable. So are
        Python's and NumPy's global generators, but an augmentation that uses those runs on one thread.

        Args:
            image: The whole RGB image. Other views are made from it too, so it must not be changed.
            size: The side of the view, in pixels.
            random: A generator that is seeded for this view.

        Returns:
            An RGB image of `size` x `size` pixels.
        """


def resize_for_crop(image: Image.Image, size: int, crop_fraction: float) -> Image.Image:
    """Resizes the shorter side to `size / crop_fraction`, rounding as torchvision does."""
    shorter, wanted = min(image.size), int(size / crop_fraction)
    width, height = (wanted * side // shorter for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    """Makes the view on which an image is evaluated."""
    image = resize_for_crop(image, size, STANDARD_CROP_FRACTION)
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))

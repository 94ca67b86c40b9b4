"""The base class of augmentations, and the centre crop that evaluation uses."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from gcdbench.core.registry import Component, ComponentSpec

STANDARD_CROP_FRACTION = 224 / 256


class Place(NamedTuple):
    """Where a square view is cut from a resized image."""

    left: int
    top: int
    mirrored: bool = False

    def cut(self, image: Image.Image, size: int) -> Image.Image:
        view = image.crop((self.left, self.top, self.left + size, self.top + size))
        return ImageOps.mirror(view) if self.mirrored else view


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
        """Makes one random view of an image. It may be called in a worker process.

        The global generators of torch, NumPy and Python are seeded for every view too, so torchvision's
        transforms are repeatable.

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
    return centre_place(*image.size, size).cut(image, size)


def centre_place(width: int, height: int, size: int) -> Place:
    return Place(round((width - size) / 2), round((height - size) / 2))

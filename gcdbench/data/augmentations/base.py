"""What an augmentation is, and the centre crop that evaluation uses."""

from abc import ABC, abstractmethod

import numpy as np
from PIL import Image

from gcdbench.core.registry import Component, ComponentSpec

STANDARD_CROP_FRACTION = 224 / 256


class Augmentation(Component, ABC):
    kind = "augmentation"

    def __init__(self, params: ComponentSpec) -> None:
        self.params = params

    @abstractmethod
    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        """A square RGB view, drawn from `random` alone."""


def resize_for_crop(image: Image.Image, size: int, crop_fraction: float) -> Image.Image:
    """Make the shorter side `size / crop_fraction`, rounding as torchvision does."""
    shorter, wanted = min(image.size), int(size / crop_fraction)
    width, height = (wanted * side // shorter for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    image = resize_for_crop(image, size, STANDARD_CROP_FRACTION)
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))

"""The papers' crop followed by one of torchvision's transforms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image
from pydantic import Field

from gcdbench.core.registry import register
from gcdbench.data.augmentations.crop import Crop

Transform = Callable[[Image.Image], Image.Image]


class _CropThenTransform(Crop, ABC):
    @abstractmethod
    def make_transform(self) -> Transform:
        """Imports torchvision, which takes too long to do whenever a config is read."""

    @cached_property
    def _transform(self) -> Transform:
        return self.make_transform()

    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        import torch

        view, transform = super().__call__(image, size, random), self._transform
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(int(random.integers(2**63)))
            return transform(view)


@register("augmentation", "color-jitter")
class ColorJitter(_CropThenTransform):
    """The papers' crop, then torchvision's random changes of brightness, contrast, saturation and hue."""

    citation = "TorchVision maintainers and contributors, TorchVision, 2016"

    class Params(Crop.Params):
        brightness: float = Field(0.4, ge=0, le=1, description="The largest relative change of brightness.")
        contrast: float = Field(0.4, ge=0, le=1, description="The largest relative change of contrast.")
        saturation: float = Field(0.4, ge=0, le=1, description="The largest relative change of saturation.")
        hue: float = Field(0.1, ge=0, le=0.5, description="The largest shift of hue, in turns.")

    params: Params

    def make_transform(self) -> Transform:
        from torchvision import transforms

        p = self.params
        return transforms.ColorJitter(p.brightness, p.contrast, p.saturation, p.hue)


@register("augmentation", "randaugment")
class RandAugment(_CropThenTransform):
    """The papers' crop, then torchvision's RandAugment."""

    citation = "Cubuk et al., RandAugment: Practical Automated Data Augmentation, NeurIPS 2020"

    class Params(Crop.Params):
        num_ops: int = Field(2, ge=1, le=10, description="The number of random operations on each view.")
        magnitude: int = Field(9, ge=0, le=30, description="The strength of every operation, from 0 to 30.")

    params: Params

    def make_transform(self) -> Transform:
        from torchvision import transforms

        return transforms.RandAugment(self.params.num_ops, self.params.magnitude)

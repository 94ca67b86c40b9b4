"""The augmentation of the GCD papers."""

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from gcdbench.core.registry import ComponentSpec, register
from gcdbench.data.augmentations.base import STANDARD_CROP_FRACTION, Augmentation, resize_for_crop


@register("augmentation", "crop")
class Crop(Augmentation):
    """A random crop and a horizontal flip, with no colour change, as in the GCD papers."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"

    class Params(ComponentSpec):
        crop_fraction: float = Field(
            STANDARD_CROP_FRACTION,
            ge=0.1,
            le=1,
            description="The side of the crop, as a fraction of the image's shorter side.",
        )
        flip: bool = Field(True, description="Whether to mirror half of the views.")

    params: Params

    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        """Resizes the image, cuts a square at a random place, and mirrors it half of the time."""
        image = resize_for_crop(image, size, self.params.crop_fraction)
        left, top = (int(random.integers(side - size + 1)) for side in image.size)
        view = image.crop((left, top, left + size, top + size))
        return ImageOps.mirror(view) if self.params.flip and random.random() < 0.5 else view

"""The augmentation of the GCD papers."""

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from gcdbench.core.registry import ComponentSpec, register
from gcdbench.data.augmentations.base import STANDARD_CROP_FRACTION, Augmentation, resize_for_crop


@register("augmentation", "crop")
class Crop(Augmentation):
    """Resize, crop at random and flip, with no colour change: the papers' protocol."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"

    class Params(ComponentSpec):
        crop_fraction: float = Field(
            STANDARD_CROP_FRACTION, ge=0.1, le=1, description="the crop's share of the shorter side"
        )
        flip: bool = Field(True, description="mirror half of the views")

    params: Params

    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        image = resize_for_crop(image, size, self.params.crop_fraction)
        left, top = (int(random.integers(side - size + 1)) for side in image.size)
        view = image.crop((left, top, left + size, top + size))
        return ImageOps.mirror(view) if self.params.flip and random.random() < 0.5 else view

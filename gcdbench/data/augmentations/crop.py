"""The augmentation of the GCD papers."""

import numpy as np
from PIL import Image
from pydantic import Field

from gcdbench.core.registry import ComponentSpec, register
from gcdbench.data.augmentations.base import STANDARD_CROP_FRACTION, Augmentation, Place, resize_for_crop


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
        return self.draw_place(*image.size, size, random).cut(image, size)

    def draw_place(self, width: int, height: int, size: int, random: np.random.Generator) -> Place:
        """Draws where a view is cut.

        Args:
            width: The width of the resized image.
            height: Its height.
            size: The side of the view.
            random: The view's generator.

        Returns:
            The view's left and top edges, and whether it is mirrored.
        """
        left, top = (int(random.integers(side - size + 1)) for side in (width, height))
        return Place(left, top, self.params.flip and random.random() < 0.5)

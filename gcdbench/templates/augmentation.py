import numpy as np
from PIL import Image, ImageEnhance

from gcdbench.extend import Crop, Field, register


@register("augmentation", "new-component")
class NewComponent(Crop):
    """The papers' crop, with a random change of brightness and contrast."""

    # Each parameter is a config key and can be a grid axis, as augmentation.strength.
    class Params(Crop.Params):
        strength: float = Field(0.4, ge=0, le=1, description="The largest change, as a fraction.")

    params: Params

    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        # Return an RGB image of size x size. Draw from `random`, or use torchvision's transforms, which are
        # seeded for you.
        view = super().__call__(image, size, random)
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast):
            view = change(view).enhance(1 + self.params.strength * random.uniform(-1, 1))
        return view

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from PIL import Image, ImageEnhance

from gcdbench import losses
from gcdbench.extend import Batch, Crop, Encoded, Field, SimGCD, Term, register


@register("augmentation", "strong")
class Strong(Crop):
    """A crop with a change of colour, and a grey square over a part of it."""

    def __call__(self, image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
        view = super().__call__(image, size, random)
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            view = change(view).enhance(random.uniform(0.5, 1.5))
        left, top = random.integers(size - size // 3, size=2).tolist()
        view.paste("grey", (left, top, left + size // 3, top + size // 3))
        return view


@register("method", "weak-strong")
class WeakStrong(SimGCD):
    """SimGCD in which a confident prediction on the weak view is the label of the strong one."""

    citation = "Sohn et al., FixMatch, NeurIPS 2020"
    # None is the run's own augmentation. With `training.views: V`, each of the two gets a bank.
    views: ClassVar[Mapping[str, Any]] = {"weak": None, "strong": {"name": "strong", "crop_fraction": 0.7}}

    class Params(SimGCD.Params):
        threshold: float = Field(0.5, ge=0, le=1, description="Least confidence of a pseudo-label.")

    params: Params

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        weak, strong = (self.prototypes(encoded.features) / self.params.student_temperature).chunk(2)
        confidence, guess = weak.detach().softmax(dim=1).max(dim=1)
        errors = F.cross_entropy(strong, guess, reduction="none")
        fixmatch = losses.mean_where(errors, confidence >= self.params.threshold)
        return {**super().loss(encoded, batch), "fixmatch": Term(1.0, fixmatch)}

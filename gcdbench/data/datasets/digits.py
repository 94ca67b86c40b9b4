"""Handwritten digits that come with scikit-learn."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from gcdbench.core.registry import register
from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture

_BRIGHTEST = 16


@register("dataset", "digits")
class Digits(Dataset):
    """1,797 handwritten digits of 8 x 8 pixels, with 0 to 4 known. Needs no download."""

    citation = "Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI, 1998"
    recipe: ClassVar[Mapping[str, Any]] = {"augmentation": {"flip": False}}  # mirrored, a 2 looks like a 5

    class Params(DatasetParams):
        images_per_class: int | None = Field(
            None, ge=2, description="Keep only this many images of each digit. By default all are kept."
        )

    params: Params

    def listing(self) -> Listing:
        from sklearn.datasets import load_digits

        images, classes = load_digits(return_X_y=True)
        pixels = np.round(images.reshape(-1, 8, 8) * 255 / _BRIGHTEST).astype(np.uint8)
        by_class = [np.flatnonzero(classes == digit) for digit in range(10)]
        kept = np.sort(np.concatenate([rows[: self.params.images_per_class] for rows in by_class]))
        return Listing(
            pictures=[Picture(f"digit-{row:04d}", pixels[row]) for row in kept],
            classes=classes[kept].tolist(),
            standard_known_classes=range(5),
        )

"""Images into batches of pixels."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from gcdbench.data.augmentations.base import Augmentation, centre_crop
from gcdbench.data.images import Picture

View = tuple[Augmentation, int] | None
"""An augmentation with the seed of its draw, or None for the centre crop."""


def render(
    pictures: Sequence[Picture], views: Sequence[Sequence[View]], size: int, threads: int
) -> NDArray[np.uint8]:
    """The views of each picture, decoding it once: (views, pictures, size, size, 3)."""

    def render_one(picture: Picture, wanted: Sequence[View]) -> NDArray[np.uint8]:
        image = picture.open(size)
        crops = [
            view[0](image, size, np.random.default_rng(view[1])) if view else centre_crop(image, size)
            for view in wanted
        ]
        return np.stack([np.asarray(crop) for crop in crops])

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        return np.stack(list(pool.map(render_one, pictures, views)), axis=1)

"""Makes views of images as normalised pixels on the device. Each depends on its image and seed alone."""

import random
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.core.keys import key_of, stream_seed
from gcdbench.data.augmentations.base import (
    STANDARD_CROP_FRACTION,
    Augmentation,
    Place,
    centre_crop,
    centre_place,
)
from gcdbench.data.augmentations.crop import Crop
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.engine import hardware
from gcdbench.engine.views import resident
from gcdbench.engine.views.ahead import in_workers
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.resized import ResizedImages


class Pick(NamedTuple):
    """Says which views make up a batch.

    Attributes:
        rows: The numbers of its B images.
        draws: One number for each of an image's V views, (B, V): a live view's seed, or a stored view's
            place in its bank. None stands for the centre crops.
    """

    rows: Rows
    draws: NDArray[np.int64] | None = None


class Pixels:
    """Makes the views of some images. The papers' crop is cut from resized images, and any other is decoded.

    Args:
        images: The images.
        backbone: Gives the size and the normalisation.
        augmentations: The augmentation of each view of a batch.
    """

    def __init__(self, images: Images, backbone: Backbone, augmentations: Sequence[Augmentation]) -> None:
        self.images, self.backbone, self.augmentations = images, backbone, augmentations
        self.size = backbone.params.image_size
        self._crops = [
            each for each in augmentations if isinstance(each, Crop) and type(each).__call__ is Crop.__call__
        ]
        fractions = {crop.params.crop_fraction for crop in self._crops}
        resizes_once = len(self._crops) == len(augmentations) and len(fractions) == 1
        self.crop_fraction = fractions.pop() if resizes_once else None
        """The fraction for which the images are kept resized, or None if every view is decoded."""

    @property
    def resized_key(self) -> str:
        return self._key(self.crop_fraction or STANDARD_CROP_FRACTION)

    def _key(self, crop_fraction: float) -> str:
        return key_of([self.images.fingerprint, self.size, crop_fraction])

    def read(self, picks: Sequence[Pick]) -> Iterator[Tensor]:
        """Yields each batch as (V·B, 3, H, W), with all first views first. All must have the same views."""
        architecture = self.backbone.architecture
        mean, std = hardware.upload(torch.tensor([architecture.mean, architecture.std]))
        if resized := self._resized(for_centre_crops=picks[0].draws is None):
            batches = resized.crops([(pick.rows, partial(self._places, pick.draws)) for pick in picks])
        else:
            batches = self._decoded(picks)
        for batch in batches:
            yield (batch / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)

    def _resized(self, *, for_centre_crops: bool) -> ResizedImages | None:
        if for_centre_crops:  # one pass is not worth keeping the images, but training may have kept them
            return resident.get(self._key(STANDARD_CROP_FRACTION)) if self.images.digests else None
        if self.crop_fraction is None:
            return None
        if (resized := resident.get(self.resized_key)) is None:
            resized = ResizedImages(self.images, self.size, self.crop_fraction)
            resident.keep(self.resized_key, resized, on_the_card=resized.on_the_card is not None)
        return resized

    def _places(self, seeds: NDArray[np.int64] | None, shapes: NDArray[np.int64]) -> list[list[Place]]:
        sizes = shapes.tolist()
        if seeds is None:
            return [[centre_place(width, height, self.size) for width, height in sizes]]
        return [
            [
                crop.draw_place(width, height, self.size, np.random.default_rng(seed))
                for (width, height), seed in zip(sizes, own, strict=True)
            ]
            for crop, own in zip(self._crops, seeds.T.tolist(), strict=False)
        ]

    def _decoded(self, picks: Sequence[Pick]) -> Iterator[Tensor]:
        def views(pick: Pick) -> NDArray[np.uint8]:
            pictures = [self.images.pictures[row] for row in pick.rows]
            return render(pictures, self.augmentations, pick.draws, self.size)

        for pick, batch in zip(picks, in_workers(views, picks), strict=True):
            self.images.require_unchanged(pick.rows)
            yield hardware.upload(torch.from_numpy(batch)).flatten(0, 1)


def centre_crops(pictures: Sequence[Picture], backbone: Backbone) -> Tensor:
    """Returns the centre crops of B pictures as one batch (B, 3, H, W)."""
    return next(Pixels(Images(pictures, digests=()), backbone, []).read([Pick(np.arange(len(pictures)))]))


def render(
    pictures: Sequence[Picture],
    augmentations: Sequence[Augmentation],
    seeds: NDArray[np.int64] | None,
    size: int,
) -> NDArray[np.uint8]:
    """Decodes B pictures, and returns their V views as (V, B, size, size, 3).

    Args:
        pictures: The pictures.
        augmentations: The augmentation of each view.
        seeds: The seed of each view, (B, V), or None for the centre crops.
        size: The side of a view.
    """

    def views(image: Image.Image, row: int) -> list[Image.Image]:
        if seeds is None:
            return [centre_crop(image, size)]
        return [
            _augment(image, size, *view) for view in zip(augmentations, seeds[row].tolist(), strict=False)
        ]

    with hardware.generators_restored(gpu=False), warnings.catch_warnings(action="ignore"):
        return np.stack([np.array(views(each.open(size), row)) for row, each in enumerate(pictures)], axis=1)


def _augment(image: Image.Image, size: int, augmentation: Augmentation, seed: int) -> Image.Image:
    """Seeds every generator that an augmentation may draw from, and calls it."""
    random.seed(number := stream_seed(seed, "global"))
    np.random.seed(divmod(number, 2**32))
    torch.default_generator.manual_seed(stream_seed(seed, "torch"))
    return augmentation(image, size, np.random.default_rng(seed))

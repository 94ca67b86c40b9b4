"""Where a batch's views come from: fresh pixels, or the token bank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import repeat
from typing import Self

import numpy as np

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.inputs import Inputs
from gcdbench.core import registry
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import key_of
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images
from gcdbench.engine.stage import Stage
from gcdbench.engine.views.arrays import ArrayStage, Part, Rows, read_batches
from gcdbench.engine.views.bank import BankView, frozen_blocks
from gcdbench.engine.views.pixels import Pick, Pixels


class Source(ABC):
    """Gives the encoder's inputs for images by number. `needs` lists the stages that it reads."""

    needs: Sequence[Stage] = ()
    _rows: Rows | None = None

    def only(self, rows: Rows) -> Self:
        """Returns a source of some of the images, numbered from 0. It reads the same stored views."""
        part = copy(self)
        part._rows = rows
        return part

    def _among_all(self, picks: Sequence[Pick]) -> Sequence[Pick]:
        return picks if self._rows is None else [Pick(self._rows[rows], draws) for rows, draws in picks]

    @abstractmethod
    def draw(self, rows: Rows, random: np.random.Generator, count: int) -> Pick:
        """Draws the method's first `count` views of some images."""

    @abstractmethod
    def read(self, picks: Sequence[Pick]) -> Iterator[Inputs]:
        """Yields the inputs of each batch, with all first views first."""

    def centre_crops(self, rows: Rows) -> Inputs:
        return next(self.read([Pick(rows)]))


class LiveSource(Source):
    """Augments the images anew for every batch."""

    def __init__(self, images: Images, backbone: Backbone, augmentations: Sequence[ComponentSpec]) -> None:
        self.pixels = Pixels(
            images, backbone, [registry.build("augmentation", each) for each in augmentations]
        )
        self._augmentations = augmentations

    def key(self) -> str:
        """Sources with the same key give the same tokens for a pick, after any number of frozen blocks."""
        augmentations = [registry.identity("augmentation", each) for each in self._augmentations]
        images = [self.pixels.images.fingerprint, None if self._rows is None else self._rows.tolist()]
        return key_of([images, frozen_blocks(self.pixels.backbone), augmentations])

    def draw(self, rows: Rows, random: np.random.Generator, count: int) -> Pick:
        return Pick(rows, random.integers(2**63, size=(len(rows), min(count, len(self._augmentations)))))

    def read(self, picks: Sequence[Pick]) -> Iterator[Inputs]:
        return (Inputs(pixels=pixels) for pixels in self.pixels.read(self._among_all(picks)))


class BankSource(Source):
    """Reads stored tokens.

    Args:
        centre: The centre crops.
        banks: For each view of a batch, the stored views to choose from.
        masks: The masks of each of those arrays by its key, or nothing if the run reads no masks.
    """

    def __init__(
        self, centre: BankView, banks: Sequence[Sequence[BankView]], masks: Mapping[str, ArrayStage]
    ) -> None:
        self.centre, self.banks, self._masks = centre, banks, masks
        tokens = {view.key: view for bank in ([centre], *banks) for view in bank}
        self.needs = [*tokens.values(), *masks.values()]

    def draw(self, rows: Rows, random: np.random.Generator, count: int) -> Pick:
        # Each image gets one permutation, so that its views in a batch are never the same crop.
        draws = random.permuted(np.tile(np.arange(len(self.banks[0])), (len(rows), 1)), axis=1)
        return Pick(rows, draws[:, : min(count, len(self.banks))])

    def read(self, picks: Sequence[Pick]) -> Iterator[Inputs]:
        batches = [self._parts(pick) for pick in self._among_all(picks)]
        of_masks = [
            [part._replace(array=self._masks[part.array.key]) for part in each]
            for each in batches
            if self._masks
        ]
        masks = read_batches(of_masks) if self._masks else repeat(None)
        return (Inputs(None, *pair) for pair in zip(read_batches(batches), masks, strict=False))

    def any_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        """Draws `count` different views of each image from the first bank, for an upstream stage."""
        if count > (stored := len(self.banks[0]) if self.banks else 0):
            raise TrainingError(
                f"An upstream stage drew {count} views, but it stores {stored}. Raise its `views`."
            )
        repeated = BankSource(self.centre, [self.banks[0]] * count, self._masks)
        return next(repeated.read([repeated.draw(rows, random, count)]))

    def _parts(self, pick: Pick) -> list[Part]:
        if pick.draws is None:
            return [Part(self.centre, pick.rows, np.arange(len(pick.rows)))]
        by_view = zip(self.banks, pick.draws.T.tolist(), strict=False)
        keys = np.array([bank[draw].key for bank, draws in by_view for draw in draws])
        rows = np.tile(pick.rows, pick.draws.shape[1])
        arrays = {view.key: view for bank in self.banks for view in bank}
        places = {key: np.flatnonzero(keys == key) for key in np.unique(keys)}
        return [Part(arrays[key], rows[own], own) for key, own in places.items()]

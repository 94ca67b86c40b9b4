"""Where a batch's views come from: fresh pixels, or the token bank."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.encoder import Inputs
from gcdbench.core import registry
from gcdbench.core.errors import TrainingError
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images
from gcdbench.engine.stage import Stage
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.bank import BankView, pixels
from gcdbench.engine.views.feeding import ArrayReader
from gcdbench.engine.views.masks import MaskView

if TYPE_CHECKING:
    from gcdbench.engine.stages.upstream import UpstreamStage


class Source(ABC):
    """Gives the encoder's inputs for images by number. `needs` lists the stages that it reads."""

    needs: Sequence[Stage] = ()

    @abstractmethod
    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        """Draws the method's first `count` views of some images, with all first views first."""

    @abstractmethod
    def centre_crops(self, rows: Rows) -> Inputs: ...


class LiveSource(Source):
    """Decodes and augments the images anew for every batch."""

    def __init__(self, images: Images, backbone: Backbone, augmentations: Sequence[ComponentSpec]) -> None:
        self.images, self.backbone = images, backbone
        self.augmentations = [registry.build("augmentation", spec) for spec in augmentations]

    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        views = [[(each, int(random.integers(2**63))) for each in self.augmentations[:count]] for _ in rows]
        return Inputs(pixels=pixels(self.images, rows, views, self.backbone))

    def centre_crops(self, rows: Rows) -> Inputs:
        return Inputs(pixels=pixels(self.images, rows, [[None]] * len(rows), self.backbone))


class BankSource(Source):
    """Reads stored tokens.

    Args:
        centre: The centre crops.
        banks: For each view of a batch, the stored views to choose from.
        masks: The upstream stage whose masks are stored beside every view, if there is one.
    """

    def __init__(
        self, centre: BankView, banks: Sequence[Sequence[BankView]], masks: "UpstreamStage | None"
    ) -> None:
        self.centre, self.banks = centre, banks
        tokens = {view.key: view for bank in ([centre], *banks) for view in bank}
        stored_masks = {key: MaskView(masks, view) for key, view in tokens.items() if masks}
        self.needs = [*tokens.values(), *stored_masks.values()]
        self._tokens, self._masks = ArrayReader(tokens), ArrayReader(stored_masks) if masks else None

    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        return self._draw(self.banks[:count], rows, random)

    def any_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        """Draws `count` different views of each image from the first bank, for an upstream stage."""
        if count > (stored := len(self.banks[0]) if self.banks else 0):
            raise TrainingError(
                f"An upstream stage drew {count} views, but it stores {stored}. Raise its `views`."
            )
        return self._draw([self.banks[0]] * count, rows, random)

    def _draw(self, banks: Sequence[Sequence[BankView]], rows: Rows, random: np.random.Generator) -> Inputs:
        # Each image gets one permutation, so that its views in a batch are never the same crop.
        draws = random.permuted(np.tile(np.arange(len(banks[0])), (len(rows), 1)), axis=1)
        return self._read(
            [
                (bank[view].key, row)
                for position, bank in enumerate(banks)
                for row, view in zip(rows, draws[:, position], strict=True)
            ]
        )

    def centre_crops(self, rows: Rows) -> Inputs:
        return self._read([(self.centre.key, row) for row in rows])

    def _read(self, picks: Sequence[tuple[str, int]]) -> Inputs:
        return Inputs(tokens=self._tokens.take(picks), masks=self._masks.take(picks) if self._masks else None)

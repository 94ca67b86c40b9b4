"""Where a batch's views come from: fresh pixels, or the token bank."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from gcdbench import registry
from gcdbench.components.backbones.base import Backbone
from gcdbench.components.encoder import Inputs
from gcdbench.data.split import Images
from gcdbench.engine import arrays
from gcdbench.engine.arrays import ArrayStage, Rows
from gcdbench.engine.bank import BankView, pixels
from gcdbench.engine.masks import MaskView, Primitives
from gcdbench.engine.stage import Stage
from gcdbench.registry import ComponentSpec


class Source(ABC):
    needs: Sequence[Stage] = ()

    @abstractmethod
    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        """The method's first `count` views of some images, view-major."""

    @abstractmethod
    def centre_crops(self, rows: Rows) -> Inputs: ...


class LiveSource(Source):
    def __init__(self, images: Images, backbone: Backbone, augmentations: Sequence[ComponentSpec]) -> None:
        self.images, self.backbone = images, backbone
        self.augmentations = [registry.build("augmentation", spec) for spec in augmentations]

    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        views = [[(each, int(random.integers(2**63))) for each in self.augmentations[:count]] for _ in rows]
        return Inputs(pixels=pixels(self.images, rows, views, self.backbone))

    def centre_crops(self, rows: Rows) -> Inputs:
        return Inputs(pixels=pixels(self.images, rows, [[None]] * len(rows), self.backbone))


class BankSource(Source):
    """`banks` has the stored views to choose from, for each view that the method asks for."""

    def __init__(
        self, centre: BankView, banks: Sequence[Sequence[BankView]], primitives: Primitives | None
    ) -> None:
        self.centre, self.banks = centre, banks
        self._tokens = {view.key: view for bank in ([centre], *banks) for view in bank}
        self._masks = {key: MaskView(primitives, view) for key, view in self._tokens.items() if primitives}
        self.needs = [*self._tokens.values(), *self._masks.values()]

    def training_views(self, rows: Rows, random: np.random.Generator, count: int) -> Inputs:
        # One permutation an image, so that its views in a batch are never the same crop.
        draws = random.permuted(np.tile(np.arange(len(self.banks[0])), (len(rows), 1)), axis=1)
        return self._read(
            [
                (bank[view].key, row)
                for position, bank in enumerate(self.banks[:count])
                for row, view in zip(rows, draws[:, position], strict=True)
            ]
        )

    def centre_crops(self, rows: Rows) -> Inputs:
        return self._read([(self.centre.key, row) for row in rows])

    def _read(self, picks: Sequence[tuple[str, int]]) -> Inputs:
        def gathered(stages: Mapping[str, ArrayStage]) -> Tensor | None:
            return (
                arrays.to_device(np.stack([stages[key].rows[row] for key, row in picks])) if stages else None
            )

        return Inputs(tokens=gathered(self._tokens), masks=gathered(self._masks))

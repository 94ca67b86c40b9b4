"""Where a batch's views come from: fresh pixels, or the token bank."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import MaskParams
from gcdbench.components.network.encoder import Inputs
from gcdbench.config.spec import RunSpec, TrainingSpec
from gcdbench.core import registry
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images
from gcdbench.engine.stage import Stage
from gcdbench.engine.train.model import mask_params
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.bank import BankView, pixels
from gcdbench.engine.views.feeding import ArrayReader
from gcdbench.engine.views.primitives import MaskView, Primitives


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
        tokens = {view.key: view for bank in ([centre], *banks) for view in bank}
        masks = {key: MaskView(primitives, view) for key, view in tokens.items() if primitives}
        self.needs = [*tokens.values(), *masks.values()]
        self._tokens, self._masks = ArrayReader(tokens), ArrayReader(masks) if masks else None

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
        return Inputs(tokens=self._tokens.take(picks), masks=self._masks.take(picks) if self._masks else None)


class Sources:
    """For the runs on one set of images. Most of a grid's runs have the same source, which is built once."""

    def __init__(self, cache: Path, images: Images) -> None:
        self.cache, self.images = cache, images
        self._built: dict[str, tuple[Source, Primitives | None]] = {}

    def of(self, spec: RunSpec, backbone: Backbone) -> tuple[Source, Primitives | None]:
        """With the primitive model that makes the run's masks, if it has any."""
        settings, masks = spec.training, mask_params(spec)
        augmentations = [
            registry.get("augmentation", own["name"]).Params(**own) if own else spec.augmentation
            for own in spec.component("method").views.values()
        ]
        views = settings.views, settings.precision, settings.bank_seed
        wanted = repr([spec.backbone, augmentations, views, masks and (masks.K, masks.primitives)])
        if wanted not in self._built:
            self._built[wanted] = self._build(backbone, settings, augmentations, masks)
        return self._built[wanted]

    def _build(
        self,
        backbone: Backbone,
        settings: TrainingSpec,
        augmentations: Sequence[ComponentSpec],
        masks: MaskParams | None,
    ) -> tuple[Source, Primitives | None]:
        primitives = None
        if masks:
            sample = self.images.first(masks.primitives.max_images)
            primitives = Primitives(
                self.cache, BankView(self.cache, sample, backbone, settings.precision), masks
            )
        if settings.views == "live":
            return LiveSource(self.images, backbone, augmentations), primitives
        prefix = (self.cache, self.images, backbone, settings.precision)
        banks = [
            [BankView(*prefix, augmentation, settings.bank_seed, view) for view in range(settings.views)]
            for augmentation in augmentations
        ]
        return BankSource(BankView(*prefix), banks, primitives), primitives

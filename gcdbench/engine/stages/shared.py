"""Builds the stages that runs share: the token banks, and the upstream models that components declare."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Self

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.upstream import MaskStage, Upstream
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images, Visible
from gcdbench.engine.stages.masks import MaskView
from gcdbench.engine.stages.upstream import UpstreamStage
from gcdbench.engine.train.model import declared_upstream
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.bank import BankView
from gcdbench.engine.views.sources import BankSource, LiveSource, Source


class SharedStages:
    """Serves the runs on one set of images. Most runs of a grid read the same banks, which are built once."""

    def __init__(self, cache: Path, images: Images) -> None:
        self.cache, self.images = cache, images
        self._banks: dict[str, BankSource] = {}
        self._stage: tuple[Rows, Visible] | None = None

    def for_stage(self, rows: Rows, first: Visible) -> Self:
        """Serves one stage of a continual run, which sees only some rows of the same banks.

        Args:
            rows: The places of the stage's images.
            first: Stage 0's images. The upstream models train on those, and so see nothing that is to come.
        """
        part = copy(self)
        part._stage = rows, first
        return part

    def centre_crops(self, spec: RunSpec, backbone: Backbone, images: Images) -> Source:
        """Returns the source of other images that a run only embeds."""
        if spec.training.views == "live":
            return LiveSource(images, backbone, [])
        return self._bank(spec, backbone, images, len(images), [], 0, None)

    def of(self, spec: RunSpec, backbone: Backbone, data: Visible) -> tuple[Source, list[UpstreamStage]]:
        """Returns the source of a run's views, and its upstream stages in the order in which they apply."""
        stages: dict[Upstream, UpstreamStage] = {}
        rows, data = self._stage or (None, data)
        for kind, owner, declared in declared_upstream(spec, data.num_known):
            masks = stages[declared.masks_from] if declared.masks_from else None
            count = min(declared.max_images or len(data.images), len(data.images))
            augmentations = [spec.augmentation] if declared.views else []
            source = self._bank(spec, backbone, data.images, count, augmentations, declared.views, masks)
            labels = data.labels[:count] if declared.uses_labels else None
            stages[declared] = UpstreamStage(declared, source, labels, (kind, owner), self.cache)

        augmentations = [
            registry.get("augmentation", own["name"]).Params(**own) if own else spec.augmentation
            for own in spec.component("method").views.values()
        ]
        if (views := spec.training.views) == "live":
            whole: Source = LiveSource(self.images, backbone, augmentations)
        else:
            masks = next((stage for each, stage in stages.items() if isinstance(each, MaskStage)), None)
            whole = self._bank(spec, backbone, self.images, len(self.images), augmentations, views, masks)
        return whole if rows is None else whole.only(rows), list(stages.values())

    def _bank(
        self,
        spec: RunSpec,
        backbone: Backbone,
        images: Images,
        count: int,
        augmentations: Sequence[ComponentSpec],
        views: int,
        masks: UpstreamStage | None,
    ) -> BankSource:
        """The centre crops and `views` draws of each augmentation, for the first `count` images."""
        precision, seed = spec.training.precision, spec.training.bank_seed
        pictures = images.fingerprint, count
        wanted = repr([spec.backbone, pictures, augmentations, views, precision, seed, masks and masks.key])
        if wanted not in self._banks:
            shared = (self.cache, images.first(count), backbone, precision)
            banks = [[BankView(*shared, each, seed, view) for view in range(views)] for each in augmentations]
            centre = BankView(*shared)
            arrays = {view.key: view for bank in ([centre], *banks) for view in bank}
            stored_masks = {key: MaskView(masks, view) for key, view in arrays.items() if masks}
            self._banks[wanted] = BankSource(centre, banks, stored_masks)
        return self._banks[wanted]

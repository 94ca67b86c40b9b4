"""Builds the stages that runs share: the token banks, and the upstream models that components declare."""

from collections.abc import Sequence
from pathlib import Path

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.upstream import MaskStage, Upstream
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images, Visible
from gcdbench.engine.stages.masks import MaskView
from gcdbench.engine.stages.upstream import UpstreamStage
from gcdbench.engine.train.model import declared_upstream
from gcdbench.engine.views.bank import BankView
from gcdbench.engine.views.sources import BankSource, LiveSource, Source


class SharedStages:
    """Serves the runs on one set of images. Most runs of a grid read the same banks, which are built once."""

    def __init__(self, cache: Path, images: Images) -> None:
        self.cache, self.images = cache, images
        self._banks: dict[str, BankSource] = {}

    def of(self, spec: RunSpec, backbone: Backbone, data: Visible) -> tuple[Source, list[UpstreamStage]]:
        """Returns the source of a run's views, and its upstream stages in the order in which they apply."""
        stages: dict[Upstream, UpstreamStage] = {}
        for kind, owner, declared in declared_upstream(spec, data.num_known):
            masks = stages[declared.masks_from] if declared.masks_from else None
            count = min(declared.max_images or len(self.images), len(self.images))
            augmentations = [spec.augmentation] if declared.views else []
            source = self._bank(spec, backbone, count, augmentations, declared.views, masks)
            labels = data.labels[:count] if declared.uses_labels else None
            stages[declared] = UpstreamStage(declared, source, labels, (kind, owner), self.cache)

        augmentations = [
            registry.get("augmentation", own["name"]).Params(**own) if own else spec.augmentation
            for own in spec.component("method").views.values()
        ]
        if (views := spec.training.views) == "live":
            return LiveSource(self.images, backbone, augmentations), list(stages.values())
        masks = next((stage for each, stage in stages.items() if isinstance(each, MaskStage)), None)
        return self._bank(spec, backbone, len(self.images), augmentations, views, masks), list(
            stages.values()
        )

    def _bank(
        self,
        spec: RunSpec,
        backbone: Backbone,
        count: int,
        augmentations: Sequence[ComponentSpec],
        views: int,
        masks: UpstreamStage | None,
    ) -> BankSource:
        """The centre crops and `views` draws of each augmentation, for the first `count` images."""
        precision, seed = spec.training.precision, spec.training.bank_seed
        wanted = repr([spec.backbone, count, augmentations, views, precision, seed, masks and masks.key])
        if wanted not in self._banks:
            shared = (self.cache, self.images.first(count), backbone, precision)
            banks = [[BankView(*shared, each, seed, view) for view in range(views)] for each in augmentations]
            centre = BankView(*shared)
            arrays = {view.key: view for bank in ([centre], *banks) for view in bank}
            stored_masks = {key: MaskView(masks, view) for key, view in arrays.items() if masks}
            self._banks[wanted] = BankSource(centre, banks, stored_masks)
        return self._banks[wanted]

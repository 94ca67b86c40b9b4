"""The token bank, which stores the frozen blocks' output for fixed views of every image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.prefix import Prefix
from gcdbench.config.spec import Precision
from gcdbench.core import registry
from gcdbench.core.keys import stream_seed
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images
from gcdbench.engine import hardware
from gcdbench.engine.views.arrays import ArrayStage, Rows
from gcdbench.engine.views.pixels import Pick, Pixels


def frozen_blocks(backbone: Backbone) -> list[Any]:
    """Identifies what a backbone's blocks compute, however many of them are frozen."""
    settings = registry.identity("backbone", backbone.params)
    return [backbone.fingerprint(), {name: own for name, own in settings.items() if name != "trained_blocks"}]


class BankView(ArrayStage):
    """Stores one view of every image: draw number `view` of the augmentation, or else the centre crop."""

    kind = "bank"

    def __init__(
        self,
        cache: Path,
        images: Images,
        backbone: Backbone,
        precision: Precision,
        augmentation: ComponentSpec | None = None,
        seed: int = 0,
        view: int = 0,
    ) -> None:
        self.images, self.backbone, self.precision = images, backbone, precision
        self.augmentation, self.seed, self.view = augmentation, seed, view
        components = [("backbone", backbone.params.name)]
        content = [images.fingerprint, frozen_blocks(backbone), backbone.cut, precision]
        if augmentation:
            components += [("augmentation", augmentation.name)]
            content += [registry.identity("augmentation", augmentation), seed]
        self.set_key(content, components)
        shape = (len(images), backbone.tokens, backbone.architecture.width)
        super().__init__(
            cache / "banks" / self.key / f"view-{view}.npy", shape
        )  # a bank's views share a folder
        self.key += f"-{view}"

    def __str__(self) -> str:
        return f"token bank, view {self.view + 1}" if self.augmentation else "token bank, centre crops"

    @property
    def about(self) -> str:
        params, views = self.backbone.params, self.augmentation.name if self.augmentation else "centre"
        images = f"{len(self.images):,} images, {params.name} at {params.image_size} px"
        return f"{views} views of {images}, {self.backbone.cut} blocks"

    def compute(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        prefix = Prefix(self.backbone.load(), self.backbone.cut).to(hardware.device())
        prefix = prefix.with_bf16_matrices() if self.precision == "bf16" else prefix
        augmentations = [registry.build("augmentation", self.augmentation)] if self.augmentation else []

        def pick(rows: Rows) -> Pick:
            seeds = [[stream_seed(self.seed, "bank", self.images.digests[row], self.view)] for row in rows]
            return Pick(rows, np.array(seeds) if augmentations else None)

        for pixels in Pixels(self.images, self.backbone, augmentations).read(list(map(pick, batches))):
            with hardware.autocast(self.precision):
                tokens = prefix(pixels)
            yield tokens

"""The token bank, which stores the frozen blocks' output for fixed views of every image."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.encoder import Prefix
from gcdbench.config.spec import Precision
from gcdbench.core import registry
from gcdbench.core.keys import key_of, stream_seed
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Images
from gcdbench.data.views import View, render, render_in_processes
from gcdbench.engine import hardware
from gcdbench.engine.stage import VERSION, Progress
from gcdbench.engine.views.arrays import ArrayStage, Rows


def pixels(images: Images, rows: Rows, views: Sequence[Sequence[View]], backbone: Backbone) -> Tensor:
    """Renders views of B images as normalised pixels (V·B, 3, H, W) on the device, all first views first."""
    pictures = [images.pictures[row] for row in rows]
    decode = render_in_processes if hardware.gpus() else render
    rendered = decode(pictures, views, backbone.params.image_size, torch.get_num_threads())
    images.require_unchanged(rows)
    batch = hardware.upload(torch.from_numpy(rendered)).flatten(0, 1) / 255
    mean, std = hardware.upload(torch.tensor([backbone.architecture.mean, backbone.architecture.std]))
    return ((batch - mean) / std).permute(0, 3, 1, 2)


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
        prefix = registry.identity("backbone", backbone.params) | {"cut": backbone.cut}
        del prefix["trained_blocks"]
        bank = key_of(
            {
                "version": VERSION,
                "images": images.fingerprint,
                "weights": backbone.fingerprint(),
                "prefix": prefix,
                "precision": precision,
                "augmentation": augmentation and [registry.identity("augmentation", augmentation), seed],
            }
        )
        shape = (len(images), backbone.tokens, backbone.architecture.width)
        super().__init__(f"{bank}-{view}", cache / "banks" / bank / f"view-{view}.npy", shape)

    def __str__(self) -> str:
        return f"token bank, view {self.view + 1}" if self.augmentation else "token bank, centre crops"

    def make(self, progress: Progress) -> None:
        prefix = Prefix(self.backbone.load(), self.backbone.cut).to(hardware.device())
        augmentation = self.augmentation and registry.build("augmentation", self.augmentation)

        def view_of(row: int) -> View:
            seed = stream_seed(self.seed, "bank", self.images.digests[row], self.view)
            return (augmentation, seed) if augmentation else None

        def tokens(rows: Rows) -> Tensor:
            with hardware.autocast(self.precision):
                return prefix(pixels(self.images, rows, [[view_of(row)] for row in rows], self.backbone))

        params, views = self.backbone.params, self.augmentation.name if self.augmentation else "centre"
        about = f"{views} views of {len(self.images):,} images, {params.name} at {params.image_size} px"
        self.write_rows(tokens, f"{about}, {self.backbone.cut} blocks", progress)

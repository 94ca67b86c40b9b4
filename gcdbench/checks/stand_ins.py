"""A dataset and a backbone that are tiny and need no download. They are registered only during a check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gcdbench.components.backbones.base import Architecture, Backbone
from gcdbench.core import registry
from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture

NAME, SIZE, CLASSES = "stand-in", 16, 6
_IMAGES_PER_CLASS = 12


class Patterns(Dataset):
    """Noisy copies of one random pattern for each class."""

    class Params(DatasetParams):
        scrambled: bool = False
        """Whether to shuffle the true classes of the novel images, which are all unlabelled."""

    params: Params

    def listing(self) -> Listing:
        random = np.random.default_rng(0)
        classes, patterns = (
            np.arange(CLASSES).repeat(_IMAGES_PER_CLASS),
            random.integers(192, size=(CLASSES, 5, 5, 3)),
        )
        pixels = (patterns[classes] + random.integers(64, size=(len(classes), 5, 5, 3))).astype(np.uint8)
        if self.params.scrambled:
            random.shuffle(classes[len(classes) // 2 :])
        pictures = [Picture(str(row), each) for row, each in enumerate(pixels)]
        return Listing(pictures, classes.tolist(), groups=["abc"[row % 3] for row in range(len(pictures))])


class TinyViT(Backbone):
    """A ViT with a register token and no two equal sizes, so that a wrong axis or token count shows."""

    architecture = Architecture(patch_size=4, width=32, depth=3, prefix_tokens=2)

    def fingerprint(self) -> str:
        return NAME

    def load(self) -> Any:
        from timm.models.vision_transformer import VisionTransformer

        shape = self.architecture
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = VisionTransformer(
                img_size=self.params.image_size,
                patch_size=shape.patch_size,
                embed_dim=shape.width,
                depth=shape.depth,
                num_heads=2,
                reg_tokens=shape.prefix_tokens - 1,
                num_classes=0,
            )
            for weight in model.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
        return model.eval()


@contextmanager
def standing_in() -> Iterator[None]:
    """Registers the two for the duration of the block."""
    registry.register("dataset", NAME)(Patterns)
    registry.register("backbone", NAME)(TinyViT)
    try:
        yield
    finally:
        registry.remove("dataset", NAME)
        registry.remove("backbone", NAME)

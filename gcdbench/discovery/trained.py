"""A finished run's network, for use outside the harness."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from gcdbench.components.network.encoder import Inputs
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.files import absolute
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.engine.train.model import Model
from gcdbench.engine.views.bank import pixels
from gcdbench.store.records import RunRecord


class TrainedModel(nn.Module):
    """In evaluation mode, on the GPU if there is one. `spec` and `record` are its run's."""

    def __init__(self, model: Model, spec: RunSpec, record: RunRecord) -> None:
        super().__init__()
        self.encoder, self.method, self._model = model.encoder, model.method, model
        self.spec, self.record = spec, record
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """The method's outputs, such as `features` and `logits`."""
        inputs = Inputs(pixels=pixels)
        return dict(self.method.predict(self._model.encode(inputs), inputs))

    def preprocess(self, images: Iterable[str | Path | Image.Image]) -> Tensor:
        """Files or images as a batch of normalised centre crops."""
        pictures = [
            Picture("", np.asarray(each.convert("RGB")) if isinstance(each, Image.Image) else absolute(each))
            for each in ([images] if isinstance(images, str | Path | Image.Image) else images)
        ]
        backbone, rows = registry.build("backbone", self.spec.backbone), np.arange(len(pictures))
        batch = pixels(Images(pictures, digests=()), rows, [[None]] * len(rows), backbone)
        return batch.to(next(self.parameters()))

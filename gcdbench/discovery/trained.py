"""A finished run's network, for use outside the harness."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from gcdbench.components.network.inputs import Inputs
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute
from gcdbench.data.images import Picture, in_rgb
from gcdbench.engine.train.model import Model
from gcdbench.engine.views.pixels import centre_crops
from gcdbench.store.records import RunRecord


class TrainedModel(nn.Module):
    """The network of a finished run, in evaluation mode and on the GPU if there is one.

    `load_model` returns it.

    Args:
        model: The run's model, with its trained weights.
        spec: The run's settings.
        record: The run's record.

    Attributes:
        encoder: The backbone, with the run's FFN and trained blocks.
        method: The method, with its heads.
        addons: The run's add-ons, by name.
    """

    def __init__(self, model: Model, spec: RunSpec, record: RunRecord) -> None:
        super().__init__()
        self.encoder, self.method, self._model = model.encoder, model.method, model
        self.addons, self.spec, self.record = nn.ModuleDict(model.addons), spec, record
        self.requires_grad_(False).eval()

    def forward(
        self, pixels: Tensor, *, patches: bool = False, attention: bool = False, masks: bool = False
    ) -> dict[str, Tensor]:
        """Computes the method's outputs, and on request what lies behind them. N is the number of patches.

        Args:
            pixels: Normalised images of shape `(B, 3, S, S)`, as `preprocess` makes them.
            patches: Adds `patches`, the patch tokens after the final norm, `(B, N, D)`, row by row.
            attention: Adds `attention`, that of the class token in the last block, `(B, heads, tokens)`. Its
                last N columns are the patches.
            masks: Adds `masks`, those of ConGCD's K primitives, `(B, N, K)`.

        Returns:
            The outputs by name, such as `features` of shape `(B, D)` and `logits` of shape `(B, classes)`.

        Raises:
            InputError: If the run has no primitives, or a backbone that cannot give its attention.
        """
        encoder, inputs = self.encoder, Inputs(pixels=pixels)
        if masks and encoder.primitives is None:
            raise InputError(
                "masks: this run has no primitives. Use one with `ffn: consensus` in two blocks."
            )
        if attention and not encoder.tail.gives_attention:
            raise InputError("attention: this run's backbone cannot give the class token's attention.")
        reads = encoder.tail.reads
        encoder.tail.reads |= {"patch_outputs"} if patches else set()
        encoder.tail.reads |= {"attention"} if attention else set()
        try:
            encoded = self._model.encode(inputs)
        finally:
            encoder.tail.reads = reads
        outputs: dict[str, Any] = dict(self.method.predict(encoded, inputs))
        outputs |= {"patches": encoded.patches} if patches else {}
        outputs |= {"attention": encoded.attention} if attention else {}
        if masks and encoded.tokens is not None:
            outputs["masks"] = encoder.primitives.masks(encoded.tokens[:, encoder.prefix_tokens :])
        return outputs

    def preprocess(self, images: Iterable[str | Path | Image.Image]) -> Tensor:
        """Crops and normalises images as the run's evaluation did.

        Args:
            images: Image files or PIL images.

        Returns:
            A batch of shape `(B, 3, S, S)` on the model's device, where S is the run's image size.
        """
        depth = self.record.bit_depth
        pictures = [
            Picture(
                "",
                np.asarray(in_rgb(each, depth)) if isinstance(each, Image.Image) else absolute(each),
                depth,
            )
            for each in ([images] if isinstance(images, str | Path | Image.Image) else images)
        ]
        batch = centre_crops(pictures, registry.build("backbone", self.spec.backbone))
        return batch.to(next(self.parameters()))

"""Runs a finished run's network on a few of its images, and records what happens inside."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from timm.layers import Attention
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.spectrum import eigenvalues
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.data.augmentations.base import centre_crop
from gcdbench.data.split import Split
from gcdbench.discovery.predictor import Predictor
from gcdbench.engine.stages.chain import split_of
from gcdbench.engine.views.pixels import centre_crops

IMAGES = 6
_SHOWN_SIZE = 160

Array = NDArray[Any]


@dataclass(frozen=True)
class Sample:
    """A run's split and its first few unlabelled images. Their order is independent of their classes."""

    split: Split
    rows: Array

    @classmethod
    def of(cls, predictor: Predictor) -> "Sample":
        split = split_of(predictor.spec.model_copy(update={"held_out": False}))
        if (
            split.fingerprint != predictor.record.fingerprints["split"]
            or split.visible.images.fingerprint != predictor.record.fingerprints["data"]
        ):
            raise InputError("The dataset has changed since the run. Run the grid again.")
        return cls(split, np.flatnonzero(split.visible.labels < 0)[:IMAGES])

    @property
    def pictures(self) -> list[Array]:
        return [
            np.asarray(centre_crop(self.split.visible.images.pictures[row].open(), _SHOWN_SIZE))
            for row in self.rows
        ]


@dataclass(frozen=True)
class Probe:
    """Each map has shape (images, side, side). It is None or empty if the network has no such part."""

    features: Array
    """The features of every image of the run, with shape (N, D)."""
    eigenvalues: Array
    clusters: Array
    attention: Array | None
    masks: Array | None
    """Shape (images, side, side, K)."""
    received: dict[str, Array]


@torch.no_grad()
def probe(predictor: Predictor, sample: Sample) -> Probe:
    predictor.require_backbone()
    model, backbone = predictor.model(), registry.build("backbone", predictor.spec.backbone)
    model.set_training(False)
    encoder, last = model.encoder, model.encoder.tail.blocks[-1]
    side, first = backbone.params.image_size // backbone.architecture.patch_size, encoder.prefix_tokens

    def as_maps(values: Tensor) -> Array:
        return values.unflatten(1, (side, side)).cpu().numpy()

    batch = centre_crops([sample.split.visible.images.pictures[row] for row in sample.rows], backbone)
    # An add-on may wrap the attention's linear layers, which `class_attention` allows for.
    is_wrapped = type(last.attn) is Attention and isinstance(last.attn.q_norm, nn.Identity)
    if first and (last.has_plain_attention or is_wrapped):
        encoder.tail.reads |= {"attention"}
    last.ffn_reads |= {"patch_inputs"}  # under `rank: within-token` training does not need them
    received: dict[str, Tensor] = {}
    for ffn in (module for module in last.modules() if isinstance(module, FFN)):
        ffn.register_forward_pre_hook(lambda ffn, given: received.update(ffn.received(*given)))
    tokens: list[Tensor] = []
    encoder.prefix.register_forward_hook(lambda prefix, given, output: tokens.append(output))
    attention = model.encode(Inputs(pixels=batch)).attention
    features = predictor.stored("outputs").get("features", predictor.rows)
    return Probe(
        features.numpy(),
        eigenvalues(features).numpy(),
        predictor.clusters.numpy(),
        None if attention is None else as_maps(attention.mean(dim=1)[:, first:]),
        None if encoder.primitives is None else as_maps(encoder.primitives.masks(tokens[0][:, first:])),
        {name: as_maps(values) for name, values in received.items()},
    )

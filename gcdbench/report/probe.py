"""Runs a finished run's network on a few of its images, and records what happens inside."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.components.ffn.base import FFN
from gcdbench.components.spectrum import eigenvalues
from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.data.augmentations.base import centre_crop
from gcdbench.data.continual import ContinualSplit
from gcdbench.data.split import Split
from gcdbench.discovery.predictor import Predictor
from gcdbench.discovery.trained import TrainedModel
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
        split = split.stages[-1] if isinstance(split, ContinualSplit) else split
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
    model = TrainedModel(predictor.model(), predictor.spec, predictor.record)
    backbone = registry.build("backbone", predictor.spec.backbone)
    encoder, last = model.encoder, model.encoder.tail.unwrapped[-1]
    side = backbone.params.image_size // backbone.architecture.patch_size

    def as_maps(values: Tensor) -> Array:
        return values.unflatten(1, (side, side)).cpu().numpy()

    batch = centre_crops([sample.split.visible.images.pictures[row] for row in sample.rows], backbone)
    last.ffn_reads |= {"patch_inputs"}  # under `rank: within-token` training does not need them
    received: dict[str, Tensor] = {}
    for ffn in (module for module in last.modules() if isinstance(module, FFN)):
        ffn.register_forward_pre_hook(lambda ffn, given: received.update(ffn.received(*given)))
    try:
        found = model(batch, attention=encoder.tail.gives_attention, masks=encoder.primitives is not None)
    except TrainingError:  # an add-on has replaced the attention
        found = model(batch, masks=encoder.primitives is not None)
    features = predictor.stored("outputs").get("features", predictor.rows)
    return Probe(
        features.numpy(),
        eigenvalues(features).numpy(),
        predictor.clusters.numpy(),
        as_maps(found["attention"].mean(dim=1)[:, -side * side :]) if "attention" in found else None,
        as_maps(found["masks"]) if "masks" in found else None,
        {name: as_maps(values) for name, values in received.items()},
    )

"""EAGC's reference model: the trained blocks, fine-tuned on the labelled images alone."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components import losses
from gcdbench.components.backbones.base import Backbone
from gcdbench.components.heads import Prototypes
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.upstream import Upstream, UpstreamData
from gcdbench.core.registry import ComponentSpec

REFERENCE_LR = 0.02
_TEMPERATURE, _MOMENTUM, _WEIGHT_DECAY, _FINAL_LR_FRACTION = 0.1, 0.9, 1e-4, 1e-3


class ReferenceParams(ComponentSpec):
    """The settings of the reference model."""

    warm_start: bool = Field(True, description="Whether the run starts from the reference model's weights.")
    reference_epochs: int = Field(
        30, ge=1, description="Number of epochs of the reference model. The default depends on the dataset."
    )
    reference_batch_size: int = Field(
        32, ge=1, description="Number of images in one of its steps. The default depends on the dataset."
    )
    reference_lr: float = Field(
        REFERENCE_LR,
        ge=0,
        description=f"Peak learning rate of the reference model. The default is {REFERENCE_LR} times "
        "training.backbone_lr_scale.",
    )
    reference_views: int = Field(
        4,
        ge=2,
        le=1000,
        description="Number of stored views of each image that the reference model draws from.",
    )
    reference_seed: int | None = Field(
        None,
        ge=0,
        lt=2**32,
        description="Seed of the reference model. By default it is the run's, so that intervals over seeds "
        "hold this model's noise too. With a number, all seeds share one reference model.",
    )


class ReferenceModel(nn.Module):
    """The blocks after the frozen prefix, with a cosine classifier over the known classes."""

    correlation: Tensor
    """The mean of f fᵀ over the labelled images' features f, `(D, D)`."""
    unit_correlation: Tensor
    """The same for those features at unit length."""

    def __init__(self, tail: nn.Module, width: int, known: int) -> None:
        super().__init__()
        self.tail, self.classifier = tail, Prototypes(width, known)
        self.register_buffer("correlation", torch.zeros(width, width))
        self.register_buffer("unit_correlation", torch.zeros(width, width))

    def store_correlations(self, features: Tensor) -> None:
        """Keeps what EAGC needs of the labelled images' features `(N, D)`, for any aperture."""
        unit = F.normalize(features, dim=1)
        self.correlation.copy_(features.T @ features / len(features))
        self.unit_correlation.copy_(unit.T @ unit / len(unit))


class Reference(Upstream):
    """Trains the reference model by cross-entropy, once for every method and every other setting of EAGC."""

    kind = "reference"
    uses_labels = True

    def __init__(self, params: ReferenceParams) -> None:
        self.params = params
        self.epochs, self.views = params.reference_epochs, params.reference_views
        self.seed, self.follows_run_seed = params.reference_seed or 0, params.reference_seed is None

    def __str__(self) -> str:
        return "EAGC's reference model"

    def identity(self) -> Any:
        return [self.params.reference_batch_size, self.params.reference_lr, self.num_known]

    def build(self, backbone: Backbone) -> ReferenceModel:
        tail = Encoder(backbone, ComponentSpec(name="standard"), frozenset(), None).tail
        if backbone.params.trained_blocks == 0:
            # Such a run has the frozen prefix of a run with one trained block, and so shares its reference.
            tail.blocks.requires_grad_(True)
        return ReferenceModel(tail, backbone.architecture.width, self.num_known)

    def optimiser(self, model: ReferenceModel) -> torch.optim.Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [weight for weight in weights if weight.ndim <= 1]},
        ]
        return torch.optim.SGD(groups, self.params.reference_lr, _MOMENTUM)

    def train_epoch(
        self, model: ReferenceModel, optimiser: torch.optim.Optimizer, data: UpstreamData, epoch: int
    ) -> float:
        assert data.labels is not None
        cosine = (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        for group in optimiser.param_groups:
            group["lr"] = self.params.reference_lr * (_FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * cosine)

        random, history = np.random.default_rng([self.seed, epoch]), []
        labelled = np.flatnonzero(data.labels.numpy() >= 0)
        for images in self._batches(random.permutation(labelled)):
            with data.autocast():
                logits = model.classifier(model.tail(data.augmented_views(images, random, 2).tokens).features)
            labels = data.labels[images].repeat(2).to(logits.device)
            loss = losses.labelled_cross_entropy(logits, labels, _TEMPERATURE)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            history.append(loss.detach())

        if epoch == self.epochs - 1:
            with torch.no_grad(), data.autocast():
                crops = (data.centre_crops(images).tokens for images in self._batches(labelled))
                # A copy, since a view of the class token could keep every patch alive.
                features = [model.tail(tokens).features.to(torch.float32, copy=True) for tokens in crops]
            model.store_correlations(torch.cat(features))
        return float(torch.stack(history).mean())

    def initialise(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> None:
        """Gives the reference's values to the pretrained weights that the run's network still has."""
        pretrained = set(encoder.pretrained_weights() if self.params.warm_start else ())
        for name, weight in encoder.tail.named_parameters("tail"):
            # An FFN variant may keep the pretrained MLP under a name of its own, as in `ffn.units.kept.fc1`.
            stored = re.sub(r"\.ffn\..*?(\w+\.\w+)$", r".ffn.mlp.\1", name)
            if weight in pretrained and stored in weights:
                weight.detach().copy_(weights[stored])

    def _batches(self, images: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        size = self.params.reference_batch_size
        return [images[start : start + size] for start in range(0, len(images), size)]

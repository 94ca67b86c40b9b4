"""What a method declares, is given and gives. The engine owns the loop, the device and the optimiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gcdbench.components.encoder import Encoder, Inputs
from gcdbench.components.tail import Encoded
from gcdbench.registry import Component, ComponentSpec, Read


@dataclass(frozen=True)
class Setup:
    encoder: Encoder
    """The model in training. Keep `encoder.gradient_free_copy()` if need be, never the encoder itself."""
    width: int
    num_known: int
    num_classes: int
    epochs: int


@dataclass(frozen=True)
class Batch:
    """Rows are view-major: the first view of every image, then the next."""

    inputs: Inputs
    images: Tensor
    """Each row's image, by an id that says nothing of its class."""
    labels: Tensor
    """Each row's class, or -1 if it is unlabelled."""
    epoch: int


@dataclass(frozen=True)
class Epoch:
    index: int
    labels: Tensor
    """Every image's class, or -1, by id."""
    embed_all: Callable[[], Mapping[str, Tensor]]
    """The method's outputs for the centre crop of every image, by id, without gradient."""


class Term(NamedTuple):
    """The loss is the weighted sum of its terms. The history holds their unweighted values."""

    weight: float
    value: Tensor


class Method(Component, nn.Module):
    """Keeps all its state in parameters and buffers."""

    trains: ClassVar[bool] = True
    reads: ClassVar[frozenset[Read]] = frozenset({"class_token"})
    views: ClassVar[Mapping[str, Mapping[str, Any] | None]] = {"first": None, "second": None}
    """The views of a batch, in order, each with its own augmentation or None for the run's."""
    outputs: ClassVar[frozenset[str]] = frozenset({"features"})
    """The keys that `predict` gives, which decide the evaluators that fit."""
    default_evaluator: ClassVar[str] = "kmeans"

    def __init__(self, params: ComponentSpec, setup: Setup) -> None:
        super().__init__()
        self.params = params

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Defaults for any part of a spec on this dataset."""
        return {}

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        raise NotImplementedError(f"{type(self).__name__} trains, so it must define loss().")

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        return {"features": encoded.features}

    def sampling_weights(self, labelled: Tensor) -> Tensor:
        """Each image's weight in the draw. By default a batch is half labelled on average."""
        return torch.where(labelled, 1.0, labelled.sum() / (~labelled).sum())

    def before_epoch(self, epoch: Epoch) -> None:
        pass

    def after_step(self, encoder: Encoder) -> None:
        pass

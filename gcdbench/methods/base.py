"""What a method declares, is given and gives. The engine owns the loop, the device and the model's SGD."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.components.network.encoder import Encoder, Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.core.errors import TrainingError
from gcdbench.core.registry import Component, ComponentSpec, Read

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Setup:
    encoder: Encoder
    """The model in training. Keep `encoder.gradient_free_copy()` if need be, never the encoder itself."""
    width: int
    image_size: int
    patch_size: int
    num_known: int
    _num_classes: int | None
    epochs: int
    steps: int
    """In an epoch."""

    @property
    def num_classes(self) -> int:
        """Known and novel: the true count, the user's or an estimate."""
        if self._num_classes is None:
            raise TrainingError("A method that reads the class count must leave `uses_class_count` true.")
        return self._num_classes


@dataclass(frozen=True)
class Batch:
    """Rows are view-major: the first view of every image, then the next."""

    inputs: Inputs
    images: Tensor
    """Each row's image, by an id that says nothing of its class."""
    labels: Tensor
    """Each row's class, or -1 if it is unlabelled."""
    epoch: int
    step: int
    """Within the epoch."""


@dataclass(frozen=True)
class Epoch:
    index: int
    labels: Tensor
    """Every image's class, or -1, by id."""
    random: np.random.Generator
    embed_centre_crops: Callable[[], Outputs]
    """The method's outputs for every image, by id, without gradient."""
    embed_views: Callable[[int], Outputs]
    """The same for a new draw of the method's first so many views, view-major."""


class Term(NamedTuple):
    """The loss is the weighted sum of its terms. The history holds their unweighted values.

    Give 0 for a term that is not active yet. A run warns of one that never was.
    """

    weight: float
    value: Tensor


class Turn(NamedTuple):
    """Which optimiser takes a step. The weights of the others get no gradient."""

    optimiser: str = "model"
    lr: float | None = None
    """For one of the method's own optimisers, its rate from this step on."""


class Method(Component, nn.Module):
    """Keeps all its state in parameters and buffers."""

    kind = "method"
    trains: ClassVar[bool] = True
    uses_class_count: ClassVar[bool] = True
    """If not, the count is withheld from training, and an estimate of it comes from the trained model."""
    parent_method: ClassVar[str | None] = None
    """The method whose finished run gives the starting weights. `Params` is then a `ChildParams`."""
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

    @classmethod
    def uses(cls) -> Iterable[tuple[str, str]]:
        augmentations = [("augmentation", view["name"]) for view in cls.views.values() if view]
        return [*augmentations, *([("method", cls.parent_method)] if cls.parent_method else [])]

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """The named terms of a step's loss."""
        raise NotImplementedError(f"{type(self).__name__} trains, so it must define loss().")

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        """What evaluators read: one row an image, under each name in `outputs`."""
        return {"features": encoded.features}

    def sampling_weights(self, labelled: Tensor) -> Tensor:
        """Each image's weight in the draw. By default a batch is half labelled on average."""
        return torch.where(labelled, 1.0, labelled.sum() / (~labelled).sum())

    def change_pixels(self, pixels: Tensor, batch: Batch | None) -> Tensor:
        """For a method that reads `pixels`: what the network sees of them. Prediction has no batch."""
        return pixels

    def own_optimisers(self) -> Mapping[str, torch.optim.Optimizer]:
        """New optimisers by name, whose weights the model's SGD then leaves alone."""
        return {}

    def turn(self, batch: Batch) -> Turn:
        """The optimiser that takes this step."""
        return Turn()

    def before_epoch(self, epoch: Epoch) -> None:
        """For what is rebuilt every epoch, such as pseudo-labels."""

    def after_step(self, encoder: Encoder) -> None:
        """For what follows the weights, such as a teacher."""

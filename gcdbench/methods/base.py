"""The base class of methods. A method defines heads and a loss; the engine owns the loop and the device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gcdbench.components.hooks import Batch, Epoch, Learner, Outputs, Setup, Term
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded

__all__ = ["MODEL", "Batch", "Epoch", "Method", "Outputs", "Setup", "Term", "Turn"]

MODEL = "model"
"""The name of the optimiser that holds every weight which no component's own optimiser holds."""


class Turn(NamedTuple):
    """Says which optimisers take a step. The weights of the others get no gradient.

    Attributes:
        optimiser: One optimiser's name, several names, or None for all. `model` is the engine's optimiser,
            and the add-ons' own optimisers step whenever it does.
        lr: A new learning rate for the named optimisers, from this step on. It is meant for a method's own.
    """

    optimiser: str | Sequence[str] | None = MODEL
    lr: float | None = None


class Method(Learner):
    """A GCD method: its heads, its loss and what it predicts.

    Define `loss`, and build the heads in `__init__`. Keep all state in parameters and buffers, so that an
    interrupted run can resume. Shapes below have B images, V views of each and D feature channels.

    Args:
        params: The validated `Params`.
        setup: The encoder, and the sizes of the problem.

    Attributes:
        trains: Whether the method trains at all.
        uses_class_count: Whether training needs the number of classes. If not, the count is withheld from
            training, and an estimate of it is made from the trained model.
        parent_method: The method whose finished run gives the starting weights: the trained blocks, and each
            head that has the same name and shapes here. `Params` must then extend `ChildParams`.
        protocols: The kinds of run that it can serve: `static`, `continual` or both.
        first_stage: Another method that trains stage 0 of a continual run, with the parameters that the two
            have in common. All runs that agree in those then share that stage.
        views: The views of a batch by name, in order. Each has the settings of its own augmentation, or None
            to use the run's.
        outputs: The names that `predict` returns. They decide which evaluators fit the method.
        default_evaluator: The evaluator of a config that names none.
    """

    kind = "method"
    trains: ClassVar[bool] = True
    uses_class_count: ClassVar[bool] = True
    parent_method: ClassVar[str | None] = None
    protocols: ClassVar[frozenset[str]] = frozenset({"static"})
    first_stage: ClassVar[str | None] = None
    views: ClassVar[Mapping[str, Mapping[str, Any] | None]] = {"first": None, "second": None}
    outputs: ClassVar[frozenset[str]] = frozenset({"features"})
    default_evaluator: ClassVar[str] = "kmeans"

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Gives the method's default settings.

        Args:
            dataset: The benchmark's name, such as `cub`.

        Returns:
            Defaults for any part of a config, such as `{"training": {"epochs": 50}}`.
        """
        return {}

    @classmethod
    def continual_recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Gives the defaults that override `recipe` in a continual run. By default they are Happy's epochs.

        Args:
            dataset: The benchmark's name, such as `cub`.

        Returns:
            Defaults for any part of a config, such as `{"continual": {"epochs": 20}}`.
        """
        return {"training": {"epochs": 100}, "continual": {"epochs": 20} if dataset == "cub" else {}}

    @classmethod
    def uses(cls) -> Iterable[tuple[str, str]]:
        """Lists the other components that the method brings into a run.

        Returns:
            The kind and the name of its own augmentations and of its parent method.
        """
        augmentations = [("augmentation", view["name"]) for view in cls.views.values() if view]
        return [*augmentations, *([("method", cls.parent_method)] if cls.parent_method else [])]

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Computes one step's loss.

        Args:
            encoded: The network's output. `encoded.features` is `(V·B, D)`.
            batch: The rows' labels and image numbers, and the position in training.

        Returns:
            The loss terms by name.
        """
        raise NotImplementedError(f"{type(self).__name__} trains, so it must define loss().")

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        """Computes what evaluators read.

        Args:
            encoded: The network's output for B images.
            inputs: What the network was given.

        Returns:
            A tensor `(B, ...)` for each name in `outputs`.
        """
        return {"features": encoded.features}

    def sampling_weights(self, labelled: Tensor) -> Tensor:
        """Weights the draw of a batch's images. By default half of a batch is labelled, on average.

        A continual run shuffles each stage's images instead.

        Args:
            labelled: Whether each of the N images has a label, `(N,)`.

        Returns:
            Each image's relative probability, `(N,)`.
        """
        return torch.where(labelled, 1.0, labelled.sum() / (~labelled).sum())

    def change_pixels(self, pixels: Tensor, batch: Batch | None) -> Tensor:
        """Changes the images before the network sees them. It is called if `reads` has `pixels`.

        Args:
            pixels: Normalised images, `(rows, 3, H, W)`.
            batch: The training batch, or None in prediction.

        Returns:
            Images of the same shape.
        """
        return pixels

    def turn(self, batch: Batch) -> Turn:
        """Chooses the optimisers of a step. Override it to let them alternate.

        Args:
            batch: The step's batch.

        Returns:
            The optimisers that step. By default all of them do.
        """
        return Turn(None)

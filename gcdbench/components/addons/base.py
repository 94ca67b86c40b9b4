"""The base class of add-ons."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from gcdbench.components.hooks import Batch, Learner, Term
from gcdbench.components.network.tail import Encoded


class Addon(Learner):
    """One idea that can be added to any method. It knows no method, and no method knows it.

    Override only the hooks that you need. In `__init__` an add-on may create weights of its own, which train
    at `training.head_lr_scale`. It may also add or wrap modules in `setup.encoder.tail.blocks`, whose new
    weights train at `training.adapter_lr_scale`. Its hooks draw from their own random stream, so a run with
    it sees the same batches and starts from the same heads as the run without it.

    Shapes below have B images, V views of each and D feature channels.

    Args:
        params: The validated `Params`.
        setup: The encoder, and the sizes of the problem.

    Attributes:
        head_lr_scale: A further factor on the learning rate of the method's heads and the add-ons' weights.
        has_adapters: Whether it adds weights to the trained blocks. `training.adapter_lr_scale` then has the
            backbone's default, which is below 1 for DINOv2.

    Examples:
        >>> from gcdbench.extend import Addon, Term
        >>> class SmallFeatures(Addon):
        ...     def loss(self, encoded, outputs, batch):
        ...         return {"length": Term(0.01, encoded.features.norm(dim=1).mean())}
    """

    kind = "addon"
    head_lr_scale: float = 1.0
    has_adapters: ClassVar[bool] = False

    @classmethod
    def defaults_at_rate(cls, backbone_lr_scale: float) -> Mapping[str, Any]:
        """Gives defaults for its own `Params` that follow the learning rate of the pretrained weights.

        Args:
            backbone_lr_scale: The run's `training.backbone_lr_scale`.

        Returns:
            Values by parameter. Its `defaults` and the config override them.
        """
        return {}

    def loss(self, encoded: Encoded, outputs: Mapping[str, Tensor], batch: Batch) -> Mapping[str, Term]:
        """Computes the terms that are added to the method's loss.

        Args:
            encoded: The network's output. `encoded.features` is `(V·B, D)`, before any add-on changes it.
            outputs: What the method's `predict` gives for the batch, with gradient, such as SimGCD's
                `logits`. It is computed only if you read it.
            batch: The rows' labels and image numbers, and the position in training.

        Returns:
            The terms by name. The history holds each one as `ADDON/NAME`.
        """
        return {}

    def change_terms(
        self, terms: dict[str, Term], encoded: Encoded, outputs: Mapping[str, Tensor], batch: Batch
    ) -> Mapping[str, Term]:
        """Replaces, reweights or removes terms of the method's loss.

        It is an error to read, delete or return a term that the method lacks. `loss` adds new ones.

        Args:
            terms: A copy of the method's terms by name, which may be changed in place.
            encoded: What the method was given.
            outputs: As for `loss`.
            batch: The step's batch.

        Returns:
            All the terms that are to stay. They keep their names in the history.

        Examples:
            >>> class NoEntropy(Addon):
            ...     def change_terms(self, terms, encoded, outputs, batch):
            ...         del terms["entropy"]
            ...         return terms
        """
        return terms

    def change_encoded(self, encoded: Encoded) -> Encoded:
        """Changes the network's output before the method gets it, in training and in prediction.

        Args:
            encoded: The features `(rows, D)`, with the patches and the attention if `reads` asks for them.

        Returns:
            The same shapes, usually as `dataclasses.replace(encoded, features=...)`.
        """
        return encoded

    def change_features(self, features: Tensor) -> Tensor:
        """Changes the features alone, as a neck does. It is called after the add-on's `change_encoded`.

        Args:
            features: `(rows, D)`.

        Returns:
            Features of the same shape.
        """
        return features

    def change_gradient(self, gradient: Tensor, features: Tensor, batch: Batch) -> Tensor:
        """Changes the gradient that flows from the features into the network. The heads' gradients stay.

        Args:
            gradient: The gradient of the whole loss with respect to the network's features, `(V·B, D)`.
            features: Those features, detached.
            batch: The step's batch.

        Returns:
            The gradient that the network gets, in the same shape.
        """
        return gradient

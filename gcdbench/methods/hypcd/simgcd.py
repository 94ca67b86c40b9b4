"""Hyp-SimGCD: SimGCD with its contrastive losses and its classifier on the Poincaré ball."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.core.papers import GENERIC, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Setup, Term
from gcdbench.methods.hypcd.ball import (
    CITATION,
    GENERIC_RECIPE,
    Ball,
    BallParams,
    hypcd_paper,
    mobius_add,
)
from gcdbench.methods.hypcd.gcd import blended_contrastive
from gcdbench.methods.simgcd import SimGCD

# The clipping radius r and the factor t on the temperatures of the angle terms.
_DINO_RECIPES = {"cub": (2.0, 0.3), "cars": (1.2, 0.3), "aircraft": (2.3, 0.4)}
_DINOV2_RECIPES = {"cub": (1.2, 0.4), "cars": (1.2, 0.35), "aircraft": (2.0, 0.4)}


@register("method", "hyp-simgcd")
class HypSimGCD(SimGCD):
    """SimGCD with a hyperbolic classifier, and with Hyp-GCD's contrastive losses.

    Liu et al., "Hyperbolic Category Discovery", CVPR 2025.

    There is no projection MLP: the features themselves are mapped into the Poincaré ball.

        loss = Hyp-GCD's loss + (1 − λ) · (distillation + ε · entropy) + λ · classification

    The last three terms are SimGCD's, on the logits of a hyperbolic linear layer. That layer has its own
    Adam optimiser. An image is assigned to the class with the largest logit.
    """

    title = "Hyp-SimGCD"
    protocols = frozenset({"static"})
    allows_replay = True
    citation = CITATION

    class Params(BallParams, SimGCD.Params):
        # As class variables, the sizes of SimGCD's projection MLP are no longer settings.
        hidden_width: ClassVar[int] = 1  # type: ignore[misc]
        projection_width: ClassVar[int] = 1  # type: ignore[misc]

        angle_temperature_scale: float = Field(
            1.0,
            gt=0,
            description="Factor t on the temperatures of the two contrastive losses that use the cosine. "
            "The default depends on the dataset and the backbone.",
        )
        classifier_lr: float = Field(
            0.01, gt=0, description="Constant learning rate of the classifier's Adam optimiser."
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        del self.projector, self.prototypes
        self.ball, self.epochs = Ball(params.curvature, params.clip_radius), setup.epochs
        self.classifier = HyperbolicLinear(setup.width, setup.num_classes, self.ball)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Drop SimGCD's entropy weights, because the authors use ε = 1 on every dataset."""
        return {}

    @classmethod
    def defaults(cls, dataset: str, backbone: str, method: str) -> Mapping[str, Any]:
        """Return the authors' settings for the dataset and the backbone. Other datasets get those of CUB."""
        if dataset in GENERIC:
            return GENERIC_RECIPE
        recipes = _DINOV2_RECIPES if backbone.startswith("dinov2") else _DINO_RECIPES
        clip_radius, scale = recipes.get(dataset, recipes["cub"])
        return {"clip_radius": clip_radius, "angle_temperature_scale": scale}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The paper does not mention t, and there is no script for the generic datasets."""
        key = "method.angle_temperature_scale"
        paper = hypcd_paper(dataset, backbone, key)
        return paper._replace(unknown=[key]) if dataset in GENERIC and not paper.unknown else paper

    def own_optimisers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Give the classifier its own Adam. The authors' Riemannian Adam is plain Adam on these weights."""
        weights = self.classifier.parameters()
        return {"classifier": torch.optim.Adam(weights, self.params.classifier_lr, fused=True)}

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute SimGCD's terms, and replace its two contrastive ones with Hyp-GCD's four."""
        params, points = self.params, self.points(encoded.features)
        terms = self.objective(points, self.classifier(encoded.features), batch.labels, batch.epoch)
        del terms["nce"], terms["supcon"]
        distance_weight = params.distance_weight_at(batch.epoch, self.epochs)
        return terms | blended_contrastive(
            self.ball, points, batch.labels, params, distance_weight, params.angle_temperature_scale
        )

    def points(self, features: Tensor) -> Tensor:
        """Map features to the ball.

        Args:
            features: The backbone's features, of shape `(V·B, D)`.

        Returns:
            The points that the contrastive losses compare, in the same shape.
        """
        return self.ball.embed(features)

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        """Return the backbone's `features` and the classifier's `logits`, which are not cosines."""
        return {"features": encoded.features, "logits": self.classifier(encoded.features)}


class HyperbolicLinear(nn.Linear):
    """A linear layer on the ball: the Möbius product with the weight, then the Möbius sum with the bias."""

    def __init__(self, width: int, classes: int, ball: Ball) -> None:
        super().__init__(width, classes)
        self.ball = ball

    @full_precision
    def forward(self, features: Tensor) -> Tensor:
        """Map Euclidean features of shape `(N, width)` to logits of shape `(N, classes)`."""
        ball = self.ball
        # This equals the Möbius product of the weight and `ball.embed(features)`.
        product = ball.project(ball.exponential_map(ball.clip(features) @ self.weight.T))
        # The paper adds the bias at the ball's curvature. The published scores come from code that uses 1.
        return ball.project(mobius_add(product, ball.exponential_map(self.bias), curvature=1.0))

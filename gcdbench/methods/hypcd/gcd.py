"""Hyp-GCD: GCD's contrastive learning on the Poincaré ball."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.heads import projection_mlp
from gcdbench.components.network.tail import Encoded
from gcdbench.core.papers import GENERIC, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Method, Setup, Term
from gcdbench.methods.gcd import GCD
from gcdbench.methods.hypcd.ball import CITATION, GENERIC_RECIPE, Ball, BallParams, hypcd_paper
from gcdbench.methods.params import ContrastiveParams


@register("method", "hyp-gcd")
class HypGCD(Method):
    """GCD whose contrastive losses move from angles to hyperbolic distances during training.

    Liu et al., "Hyperbolic Category Discovery", CVPR 2025.

    The output of a projection MLP is mapped into the Poincaré ball. GCD's two losses are computed twice
    there: with the cosine as the similarity, and with the negative hyperbolic distance.

        loss = (1 − ω) · ((1 − λ) · nce_angle + λ · supcon_angle)
             + ω · ((1 − λ) · nce_distance + λ · supcon_distance)

    The weight ω rises linearly. The head is discarded after training, and the evaluator clusters the
    backbone's features.
    """

    title = "Hyp-GCD"
    allows_replay = True
    citation = CITATION
    uses_class_count = False
    default_evaluator = "ss-kmeans"

    class Params(BallParams, ContrastiveParams):
        nce_temperature: float = Field(
            1.0, gt=0, description="Temperature of the unsupervised contrastive loss (InfoNCE)."
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.projector = projection_mlp(setup.width, params.hidden_width, params.projection_width)
        self.ball, self.epochs = Ball(params.curvature, params.clip_radius), setup.epochs

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return GCD's recipe, with the authors' ball for the dataset."""
        return {**GCD.recipe(dataset), "method": GENERIC_RECIPE if dataset in GENERIC else {}}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors' scripts score it by plain k-means, but their paper has GCD's evaluator."""
        return hypcd_paper(dataset, backbone)

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute both contrastive losses, by angle and by distance."""
        points = self.ball.embed(self.projector(encoded.features))
        distance_weight = self.params.distance_weight_at(batch.epoch, self.epochs)
        return blended_contrastive(self.ball, points, batch.labels, self.params, distance_weight)


def blended_contrastive(
    ball: Ball, points: Tensor, labels: Tensor, params: Any, distance_weight: float, angle_scale: float = 1.0
) -> dict[str, Term]:
    """Compute the four contrastive terms of Hyp-GCD, which Hyp-SimGCD has too.

    Args:
        ball: The space of the points.
        points: The batch in the ball, of shape `(V·B, D)`.
        labels: The class of each row, or -1 if it is unlabelled, of shape `(V·B,)`.
        params: The method's `supervised_weight`, `nce_temperature` and `supcon_temperature`.
        distance_weight: The current weight ω.
        angle_scale: The factor on the temperatures of the two terms that use the cosine.

    Returns:
        The terms by name.
    """
    nce_angle = losses.info_nce(points, angle_scale * params.nce_temperature)
    supcon_angle = losses.supcon(points, labels, angle_scale * params.supcon_temperature)
    similarity = -ball.distances(points)
    nce_distance = losses.contrastive(similarity / params.nce_temperature, losses.image_numbers(points))
    supcon_distance = losses.contrastive(similarity / params.supcon_temperature, labels)

    supervised, angle_weight = params.supervised_weight, 1 - distance_weight
    return {
        "nce_angle": Term(angle_weight * (1 - supervised), nce_angle),
        "supcon_angle": Term(angle_weight * supervised, supcon_angle),
        "nce_distance": Term(distance_weight * (1 - supervised), nce_distance),
        "supcon_distance": Term(distance_weight * supervised, supcon_distance),
    }

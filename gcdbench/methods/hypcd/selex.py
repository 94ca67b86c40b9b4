"""Hyp-SelEx: SelEx's contrastive losses on the Poincaré ball."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.core.papers import GENERIC, ON_LEAKY_SELEX, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Setup, Term
from gcdbench.methods.hypcd.ball import CITATION, GENERIC_RECIPE, Ball, BallParams, hypcd_paper
from gcdbench.methods.selex import SelEx

_SETTINGS = ("curvature", "clip_radius", "distance_weight", "smoothing")
_DINO_RECIPES = {"cub": (0.1, 2.0, 1.0, 1.0), "cars": (0.1, 2.0, 1.0, 0.5), "aircraft": (0.1, 2.0, 0.5, 0.5)}
_DINOV2_RECIPES = {
    "cub": (0.1, 1.5, 1.0, 1.0),
    "cars": (0.1, 2.0, 0.5, 0.5),
    "aircraft": (0.05, 1.5, 0.5, 0.5),
}


@register("method", "hyp-selex")
class HypSelEx(SelEx):
    """SelEx whose losses move from Euclidean to hyperbolic distances during training.

    Liu et al., "Hyperbolic Category Discovery", CVPR 2025. Its authors built on the SelEx code that leaked
    labels. This is their loss on the corrected SelEx, so it has no published score.

    The DINO head's output is not normalised, but mapped into the Poincaré ball. SelEx's whole loss is
    computed twice there, and the weight ω rises linearly:

        loss = (1 − ω) · SelEx's loss by Euclidean distance + ω · SelEx's loss by hyperbolic distance

    The terms have SelEx's names, followed by `_euclidean` or `_hyperbolic`.
    """

    title = "Hyp-SelEx"
    allows_replay = True
    citation = CITATION

    class Params(BallParams, SelEx.Params):
        output_width: int = Field(8192, ge=1, description="Output size D of the weight-normalised DINO head.")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.ball = Ball(params.curvature, params.clip_radius)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the corrected SelEx's recipe, with HypCD's trained blocks, weight decay and evaluation."""
        selex = super().recipe(dataset)
        return {
            **selex,
            "backbone": {"trained_blocks": 2},
            "training": selex["training"] | {"weight_decay": 5e-5},
            "evaluator": selex["evaluator"] | {"restarts": 1},
        }

    @classmethod
    def defaults(cls, dataset: str, backbone: str, method: str) -> Mapping[str, Any]:
        """Return the authors' settings for the dataset and the backbone. Other datasets get those of CUB."""
        if dataset in GENERIC:
            return GENERIC_RECIPE | {"smoothing": 0.1}
        recipes = _DINOV2_RECIPES if backbone.startswith("dinov2") else _DINO_RECIPES
        return dict(zip(_SETTINGS, recipes.get(dataset, recipes["cub"]), strict=True))

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The published runs cannot be made again."""
        return hypcd_paper(dataset, backbone, "method.smoothing")._replace(obstacle=ON_LEAKY_SELEX)

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute SelEx's terms with each of the two distances."""
        points = self.ball.embed(self.head.directions(self.head.projector(encoded.features)))
        # A level reads the first coordinates of the points, which are not mapped into the ball again.
        parts = [points, *(points[:, :width] for width in self.slices[: self.active_levels(batch.epoch)])]
        distance_weight = self.params.distance_weight_at(batch.epoch, self.epochs)
        terms: dict[str, Term] = {}
        for geometry, share, distances in (
            ("euclidean", 1 - distance_weight, _euclidean_distances),
            ("hyperbolic", distance_weight, self.ball.distances),
        ):
            own = self.objective([-distances(part) for part in parts], encoded.features, batch)
            terms |= {
                f"{name}_{geometry}": Term(share * weight, value) for name, (weight, value) in own.items()
            }
        return terms


@full_precision
def _euclidean_distances(points: Tensor) -> Tensor:
    return losses.distances(points @ points.T)

"""The Poincaré ball, and the settings that HypCD's three methods share.

The small constants are those of the authors' code.
"""

import math
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.precision import full_precision
from gcdbench.core.papers import DINOV2_BASE, FINE_GRAINED, GENERIC, Paper
from gcdbench.core.registry import ComponentSpec

CITATION = "Liu et al., Hyperbolic Category Discovery, CVPR 2025"
GENERIC_RECIPE = {"curvature": 0.01, "clip_radius": 1.0, "distance_weight": 0.5}
"""The paper's values for the generic datasets, for which the authors released no script."""
_EPSILON = 1e-5


def hypcd_paper(dataset: str, backbone: str, *own: str) -> Paper:
    """Says what HypCD's authors have published. `own` names a method's further keys that vary with the run.

    They tuned the ball for DINO and for DINOv2, on every benchmark but Herbarium19.
    """
    if dataset in (*FINE_GRAINED, *GENERIC) and backbone.startswith(("dino-", "dinov2")):
        return Paper(covers_backbone=backbone in DINOV2_BASE)
    return Paper(unknown=("method.curvature", "method.clip_radius", "method.distance_weight", *own))


class BallParams(ComponentSpec):
    """The hyperparameters of the ball, and of the blend between the two kinds of contrastive loss."""

    curvature: float = Field(
        0.1, gt=0, description="Curvature c of the Poincaré ball. The default depends on the dataset."
    )
    clip_radius: float = Field(
        1.2,
        gt=0,
        description="Length r to which longer vectors are shortened before they are mapped into the ball. "
        "The default depends on the dataset.",
    )
    distance_weight: float = Field(
        1.0,
        ge=0,
        le=1,
        description="Final weight ω of the losses that use the hyperbolic distance; the others get 1 − ω. "
        "The default depends on the dataset.",
    )
    distance_ramp: float = Field(
        1.0, ge=0, description="Fraction of the epochs over which ω rises linearly to its final value."
    )

    def distance_weight_at(self, epoch: int, epochs: int) -> float:
        """Return the weight ω in an epoch, counted from 0, of a run with `epochs` epochs."""
        return self.distance_weight * min(1.0, (epoch + 1) / max(1.0, self.distance_ramp * epochs))


@dataclass(frozen=True)
class Ball:
    """The Poincaré ball of radius 1/√c. A point is a row of a tensor."""

    curvature: float
    clip_radius: float

    @full_precision
    def embed(self, vectors: Tensor) -> Tensor:
        """Map Euclidean vectors of shape `(N, D)` to points of the ball."""
        return self.project(self.exponential_map(self.clip(vectors)))

    def clip(self, vectors: Tensor) -> Tensor:
        """Shorten the vectors that are longer than the clipping radius."""
        return vectors * (self.clip_radius / (_lengths(vectors) + _EPSILON)).clamp_max(1)

    def exponential_map(self, vectors: Tensor) -> Tensor:
        """Map vectors of the tangent space at the origin into the ball."""
        scaled_lengths = math.sqrt(self.curvature) * _lengths(vectors).clamp_min(_EPSILON)
        return vectors * scaled_lengths.tanh() / scaled_lengths

    def project(self, points: Tensor) -> Tensor:
        """Pull points back to 0.999 of the ball's radius, because distances are infinite at its rim."""
        limit = 0.999 / math.sqrt(self.curvature)
        return points * (limit / _lengths(points).clamp_min(limit))

    @full_precision
    def distances(self, points: Tensor) -> Tensor:
        """Compute the hyperbolic distance between all pairs of `N` points, of shape `(N, N)`.

        It is (2/√c) · artanh(√c · ‖(−x) ⊕ y‖). The length of that Möbius sum follows from the dot products,
        so the sums themselves, of shape `(N, N, D)`, are never formed.
        """
        c, dot_products = self.curvature, points @ points.T
        squared_lengths = dot_products.diagonal()
        denominator = 1 - 2 * c * dot_products + c**2 * squared_lengths[:, None] * squared_lengths
        denominator = denominator.clamp_min(1e-12)  # Rounding can make it negative at the rim.
        lengths = losses.distances(dot_products) * denominator.sqrt() / (denominator + _EPSILON)
        return 2 / math.sqrt(c) * (math.sqrt(c) * lengths).clamp_max(1 - _EPSILON).atanh()


def mobius_add(x: Tensor, y: Tensor, curvature: float) -> Tensor:
    """Compute the Möbius sum x ⊕ y, which is the ball's counterpart of adding two vectors."""
    xy, xx, yy = (curvature * (a * b).sum(dim=-1, keepdim=True) for a, b in ((x, y), (x, x), (y, y)))
    return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy + _EPSILON)


def _lengths(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)

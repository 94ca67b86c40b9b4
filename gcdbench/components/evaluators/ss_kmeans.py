"""The evaluators of GCD and SelEx."""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering
from gcdbench.components.clustering.semi_supervised import TOLERANCE, balanced_lloyd, best_of, lloyd
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.readers import EmbeddingParams
from gcdbench.core.registry import register


@register("evaluator", "ss-kmeans")
class SemiSupervisedKMeans(Evaluator):
    """Runs k-means on the normalised features, keeping each labelled image in the cluster of its class."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"
    names_known_classes = True

    class Params(EmbeddingParams):
        restarts: int = Field(
            100, ge=1, description="Number of initialisations. The result with the lowest inertia is kept."
        )
        iterations: int = Field(
            200, ge=1, description="Maximum number of iterations after each initialisation."
        )
        tolerance: float = Field(
            TOLERANCE,
            ge=0,
            description="It stops when the squared total distance that the centres moved is below this.",
        )

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        points = F.normalize(rows, dim=1)
        return best_of(self.attempt, points, labels, clusters, random, self.params.restarts).assignments

    def attempt(self, points: Tensor, labels: Tensor, centres: Tensor) -> Iterator[Clustering]:
        """Run k-means from one set of initial centres, and yield the result of each iteration."""
        params = self.params
        return lloyd(points, labels, centres, iterations=params.iterations, tolerance=params.tolerance)


@register("evaluator", "balanced-ss-kmeans")
class BalancedKMeans(SemiSupervisedKMeans):
    """Runs ss-kmeans after a first phase that evens out the cluster sizes. The final sizes can differ."""

    citation = (
        "Rastegar et al., SelEx: Self-Expertise in Fine-Grained Generalized Category Discovery, ECCV 2024"
    )

    class Params(SemiSupervisedKMeans.Params):
        restarts: int = Field(
            10, ge=1, description="Number of initialisations. The result with the lowest inertia is kept."
        )
        iterations: int = Field(
            10, ge=1, description="Maximum number of iterations in each of the two phases."
        )
        balance: bool = Field(
            True,
            description="Whether the first phase limits the cluster sizes. Turn it off for long-tailed data.",
        )

    params: Params

    def attempt(self, points: Tensor, labels: Tensor, centres: Tensor) -> Iterator[Clustering]:
        params = self.params
        return balanced_lloyd(
            points,
            labels,
            centres,
            iterations=params.iterations,
            tolerance=params.tolerance,
            balance=params.balance,
        )

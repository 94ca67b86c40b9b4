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
    """k-means on unit-length features, with labelled images held to their class."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"
    names_known_classes = True

    class Params(EmbeddingParams):
        restarts: int = Field(10, ge=1, description="starts, of which the lowest inertia wins")
        iterations: int = Field(200, ge=1, description="most iterations a start")
        tolerance: float = Field(
            TOLERANCE, ge=0, description="stop below this squared total move of the centres"
        )

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        points = F.normalize(rows, dim=1)
        return best_of(self.attempt, points, labels, clusters, random, self.params.restarts).assignments

    def attempt(self, points: Tensor, labels: Tensor, centres: Tensor) -> Iterator[Clustering]:
        p = self.params
        return lloyd(points, labels, centres, iterations=p.iterations, tolerance=p.tolerance)


@register("evaluator", "balanced-ss-kmeans")
class BalancedKMeans(SemiSupervisedKMeans):
    """ss-kmeans after a first phase that evens out the clusters' sizes. The result is not balanced."""

    citation = (
        "Rastegar et al., SelEx: Self-Expertise in Fine-Grained Generalized Category Discovery, ECCV 2024"
    )

    class Params(SemiSupervisedKMeans.Params):
        iterations: int = Field(10, ge=1, description="most iterations in each of the two phases")
        balance: bool = Field(
            True, description="limit the sizes in the first phase; off for long-tailed data"
        )

    params: Params

    def attempt(self, points: Tensor, labels: Tensor, centres: Tensor) -> Iterator[Clustering]:
        p = self.params
        return balanced_lloyd(
            points, labels, centres, iterations=p.iterations, tolerance=p.tolerance, balance=p.balance
        )

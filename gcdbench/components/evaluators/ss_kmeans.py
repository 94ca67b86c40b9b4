"""GCD's evaluator."""

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering import semi_supervised_kmeans
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.registry import ComponentSpec, register


@register("evaluator", "ss-kmeans")
class SemiSupervisedKMeans(Evaluator):
    """k-means on unit-length features, with labelled images held to their class."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"

    class Params(ComponentSpec):
        restarts: int = Field(10, ge=1, description="starts, of which the lowest inertia wins")
        iterations: int = Field(200, ge=1, description="most iterations a start")
        tolerance: float = Field(1e-4, ge=0, description="stop below this squared total move of the centres")

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        return semi_supervised_kmeans(
            F.normalize(rows, dim=1),
            labels,
            clusters,
            random,
            restarts=self.params.restarts,
            iterations=self.params.iterations,
            tolerance=self.params.tolerance,
        ).assignments

"""GCD's estimate of the number of classes."""

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.kmeans import kmeans
from gcdbench.components.clustering.matching import labelled_accuracy
from gcdbench.components.estimators.base import Estimator, EstimatorParams
from gcdbench.core.registry import register


@register("estimator", "gcd")
class KMeansSearch(Estimator):
    """Searches by Brent's method for the k at which k-means is most accurate on the labelled images."""

    title = "GCD"
    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"

    class Params(EstimatorParams):
        restarts: int = Field(10, ge=1, description="Number of initialisations of each k-means.")

    params: Params

    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        from scipy.optimize import minimize_scalar

        points, seed = F.normalize(rows, dim=1), int(random.integers(2**32))
        scores: dict[int, float] = {}

        def error(position: float) -> float:
            if (count := int(position)) not in scores:
                clustering = kmeans(points, count, seed, self.params.restarts)
                scores[count] = labelled_accuracy(labels, clustering.assignments)
            return -scores[count]

        minimize_scalar(error, bounds=(fewest, most), method="bounded")
        return scores

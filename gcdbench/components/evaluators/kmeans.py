"""Plain k-means."""

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.kmeans import kmeans
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.readers import EmbeddingParams
from gcdbench.core.registry import register


@register("evaluator", "kmeans")
class KMeans(Evaluator):
    """Runs scikit-learn's k-means on the normalised features of all images, and ignores the labels."""

    citation = "Arthur and Vassilvitskii, k-means++: The Advantages of Careful Seeding, SODA 2007"

    class Params(EmbeddingParams):
        restarts: int = Field(
            10, ge=1, description="Number of initialisations. The result with the lowest inertia is kept."
        )
        iterations: int = Field(
            300, ge=1, description="Maximum number of iterations after each initialisation."
        )

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        points, seed = F.normalize(rows, dim=1), int(random.integers(2**32))
        return kmeans(points, clusters, seed, self.params.restarts, self.params.iterations).assignments

"""Plain k-means."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.evaluators.base import Evaluator
from gcdbench.registry import ComponentSpec, register


@register("evaluator", "kmeans")
class KMeans(Evaluator):
    """scikit-learn's k-means on the unit-length features of all images, without labels."""

    citation = "Arthur and Vassilvitskii, k-means++: The Advantages of Careful Seeding, SODA 2007"

    class Params(ComponentSpec):
        restarts: int = Field(10, ge=1, description="starts, of which the lowest inertia wins")
        iterations: int = Field(300, ge=1, description="most iterations a start")

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        from sklearn import cluster
        from threadpoolctl import threadpool_limits

        kmeans = cluster.KMeans(
            clusters,
            n_init=self.params.restarts,
            max_iter=self.params.iterations,
            random_state=int(random.integers(2**32)),
        )
        with threadpool_limits(torch.get_num_threads()):
            return torch.from_numpy(kmeans.fit_predict(F.normalize(rows, dim=1).cpu().numpy())).long()

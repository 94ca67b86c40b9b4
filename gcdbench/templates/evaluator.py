import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.cluster import SemiSupervisedKMeans
from gcdbench.extend import EmbeddingParams, Evaluator, Field, register


@register("evaluator", "new-component")
class NewComponent(Evaluator):
    """Semi-supervised k-means on the leading principal components."""

    names_known_classes = True  # cluster c is known class c

    # Each parameter is a config key and can be a grid axis, as evaluator.components.
    class Params(EmbeddingParams):
        components: int = Field(32, ge=1, description="Number of principal components to keep.")

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        # `rows` is (images, width), and a label is -1 if unlabelled. Return each row's cluster, in order.
        points = F.normalize(rows, dim=1)
        points = points - points.mean(dim=0)
        directions = torch.linalg.svd(points, full_matrices=False).Vh[: self.params.components]
        # All randomness must come from `random`, which follows the run's seed.
        kmeans = SemiSupervisedKMeans(clusters, random_state=int(random.integers(2**32)))
        return torch.from_numpy(
            kmeans.fit_predict((points @ directions.T).cpu().numpy(), labels.cpu().numpy())
        )

"""An estimate of the number of classes that also looks at the unlabelled images."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.matching import labelled_accuracy
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.components.estimators.cms import WardSweep
from gcdbench.core.registry import register


@register("estimator", "silhouette")
class SilhouetteSweep(WardSweep):
    """Keeps the cut of Ward's tree with the best product of labelled accuracy and unlabelled silhouette."""

    citation = "CMS's sweep, with the silhouette of Rousseeuw, 1987"

    class Params(WardSweep.Params):
        sample: int = Field(
            3000, ge=2, description="Maximum number of unlabelled images that the silhouette is computed on."
        )

    params: Params

    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        points, unlabelled = F.normalize(rows, dim=1), (labels < 0).nonzero().flatten()
        sample = unlabelled[torch.from_numpy(random.permutation(len(unlabelled))[: self.params.sample])]
        # Between nearly equal features, rounding gives negative distances, and those an infinite silhouette.
        distances = (1 - points[sample] @ points[sample].T).clamp_min(0).fill_diagonal_(0)
        tree = ward_tree(points)

        def score(count: int) -> float:
            cut = tree.cut(count)
            return labelled_accuracy(labels, cut) * max(0.0, silhouette(distances, cut[sample]))

        return self.sweep(score, fewest, most)


def silhouette(distances: Tensor, clusters: Tensor) -> float:
    """Compute the mean silhouette coefficient.

    It equals scikit-learn's, but takes a single pass over the distances, because every cut needs it.

    Args:
        distances: The distance between each pair of points, of shape `(N, N)`.
        clusters: The cluster of each point, of shape `(N,)`.

    Returns:
        A number from -1 to 1, or 0 if there is only one cluster.
    """
    _, members, sizes = clusters.unique(return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return 0.0
    sums = distances.new_zeros(len(sizes), len(clusters)).index_add_(0, members, distances)
    within = sums.gather(0, members[None])[0] / (sizes[members] - 1)
    between = (sums / sizes[:, None]).scatter(0, members[None], torch.inf).amin(dim=0)
    widths = ((between - within) / between.maximum(within)).nan_to_num(0)
    return float(widths.mean())

"""CMS's estimate of the number of classes. It uses the training set, where the authors use the test set."""

from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.matching import labelled_accuracy
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.components.estimators.base import Estimator, EstimatorParams
from gcdbench.core.registry import register


@register("estimator", "cms")
class WardSweep(Estimator):
    """Cuts Ward's tree into ever more clusters, and keeps the cut most accurate on the labelled images."""

    title = "CMS"
    citation = "Choi et al., Contrastive Mean-Shift Learning for Generalized Category Discovery, CVPR 2024"

    class Params(EstimatorParams):
        patience: int = Field(
            50, ge=1, description="Number of cuts in a row without a better score after which it stops."
        )

    params: Params

    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        tree = ward_tree(F.normalize(rows, dim=1))
        return self.sweep(
            lambda count: labelled_accuracy(labels, tree.cut(count)), min(fewest + 1, most), most
        )

    def sweep(self, score: Callable[[int], float], first: int, last: int) -> dict[int, float]:
        """Score the counts from `first` to `last` in order, stopping when the score no longer improves."""
        scores: dict[int, float] = {}
        best = first
        for count in range(first, last + 1):
            scores[count] = score(count)
            if scores[count] > scores[best]:
                best = count
            elif count - best >= self.params.patience:
                break
        return scores

"""What an evaluator is given and gives."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gcdbench.components.clustering.kmeans import cluster_means, nearest_centre
from gcdbench.components.readers import Reader


class Evaluator(Reader, ABC):
    names_known_classes: ClassVar[bool] = False
    """Whether cluster c stands for known class c, so that it can be scored without a matching."""

    @abstractmethod
    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        """A cluster for every row, in the rows' order. `labels` is -1 for an unlabelled image."""

    def assign_new(self, new_rows: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        """Clusters for images that `assign` did not see: by default, that of the nearest centre."""
        filled, members = assignments.unique(return_inverse=True)
        zeros = rows.new_zeros(len(filled), rows.shape[1])
        centres, _ = cluster_means(F.normalize(rows, dim=1), members, zeros)
        return filled[nearest_centre(F.normalize(new_rows, dim=1), centres)[1]]

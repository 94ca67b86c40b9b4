"""What an evaluator is given and gives."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.components.clustering.kmeans import cluster_means, nearest_centre
from gcdbench.components.readers import Reader

_TEMPERATURE = 0.05


class Evaluator(Reader, ABC):
    kind = "evaluator"
    names_known_classes: ClassVar[bool] = False
    """Whether cluster c stands for known class c, so that it can be scored without a matching."""

    @abstractmethod
    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        """A cluster for every row, in the rows' order. `labels` is -1 for an unlabelled image."""

    def assign_new(self, new_rows: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        """Clusters for images that `assign` did not see: by default, that of the nearest centre."""
        filled, centres = _centres(rows, assignments)
        return filled[nearest_centre(F.normalize(new_rows, dim=1), centres)[1]]

    def confidence(self, new_rows: Tensor, clusters: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        """From 0 to 1, how clearly each of `new_rows` belongs to its cluster. It is not calibrated."""
        filled, centres = _centres(rows, assignments)
        closeness = -torch.cdist(F.normalize(new_rows, dim=1), centres).square() / 2
        return share_of(closeness, torch.searchsorted(filled, clusters.contiguous()))


def share_of(cosines: Tensor, chosen: Tensor) -> Tensor:
    return (cosines / _TEMPERATURE).softmax(dim=1).gather(1, chosen[:, None])[:, 0]


def _centres(rows: Tensor, assignments: Tensor) -> tuple[Tensor, Tensor]:
    """The clusters that have members, and their means."""
    filled, members = assignments.unique(return_inverse=True)
    return filled, cluster_means(
        F.normalize(rows, dim=1), members, rows.new_zeros(len(filled), rows.shape[1])
    )[0]

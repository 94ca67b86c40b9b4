"""The base class of evaluators."""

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
    """The base class of evaluators, which turn a trained model's outputs into a cluster for each image.

    A subclass defines `assign`. It is given the output of the method's `predict` that `output` names, which
    is `features` by default. It never sees the class of an unlabelled image.
    """

    kind = "evaluator"
    names_known_classes: ClassVar[bool] = False
    """Whether cluster `c` always stands for known class `c`, so that it can be scored without a matching."""
    needs_labels: ClassVar[bool] = False
    """Whether it cannot work without labelled images, as in the later stages of a continual run."""

    @abstractmethod
    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        """Assign every training image to a cluster.

        Args:
            rows: The model's output for all `N` training images, of shape `(N, D)`.
            labels: The class of each image, or -1 if it is unlabelled, of shape `(N,)`.
            clusters: The number of clusters to find, including the known classes.
            random: A seeded generator. Take all random numbers from it, so that the result is repeatable.

        Returns:
            Whole numbers from 0 to `clusters - 1`, in the order of `rows`, of shape `(N,)`.
        """

    def assign_new(self, new_rows: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        """Assign images that `assign` did not see. By default, each joins the cluster with the nearest mean.

        Args:
            new_rows: The model's output for `M` new images, of shape `(M, D)`.
            rows: Its output for the training images, of shape `(N, D)`.
            assignments: What `assign` returned for the training images, of shape `(N,)`.

        Returns:
            The cluster of each new image, of shape `(M,)`.
        """
        filled, centres = _centres(rows, assignments)
        return filled[nearest_centre(F.normalize(new_rows, dim=1), centres)[1]]

    def confidence(self, new_rows: Tensor, clusters: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        """Score how clearly each image belongs to the cluster that it was assigned to.

        Args:
            new_rows: The model's output for the `M` images to score, of shape `(M, D)`.
            clusters: The cluster of each of those images, of shape `(M,)`.
            rows: The model's output for the training images, of shape `(N, D)`.
            assignments: What `assign` returned for the training images, of shape `(N,)`.

        Returns:
            Scores from 0 to 1, of shape `(M,)`. They rank the images, but are not calibrated probabilities.
        """
        filled, centres = _centres(rows, assignments)
        closeness = -torch.cdist(F.normalize(new_rows, dim=1), centres).square() / 2
        return probability_of(closeness, torch.searchsorted(filled, clusters.contiguous()))


def probability_of(cosines: Tensor, chosen: Tensor) -> Tensor:
    """Take the softmax of cosines of shape `(M, K)`, and return each row's value for its chosen cluster."""
    return (cosines / _TEMPERATURE).softmax(dim=1).gather(1, chosen[:, None])[:, 0]


def _centres(rows: Tensor, assignments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numbers of the non-empty clusters, and the mean of the normalised rows of each."""
    filled, members = assignments.unique(return_inverse=True)
    means, _ = cluster_means(F.normalize(rows, dim=1), members, rows.new_zeros(len(filled), rows.shape[1]))
    return filled, means

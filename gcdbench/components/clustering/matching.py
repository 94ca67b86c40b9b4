"""The Hungarian matching: the one-to-one map from clusters to classes that gets most rows right."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def best_classes(classes: NDArray[np.int64], clusters: NDArray[np.int64]) -> dict[int, int]:
    """Match clusters to classes.

    Args:
        classes: The true class of each row, of shape `(N,)`.
        clusters: The cluster of each row, of shape `(N,)`.

    Returns:
        The class of each cluster. A cluster is left out if it is matched to no class that occurs in it.
    """
    from scipy.optimize import linear_sum_assignment

    (cluster_ids, rows), (class_ids, columns) = (
        np.unique(ids, return_inverse=True) for ids in (clusters, classes)
    )
    counts = np.zeros((len(cluster_ids), len(class_ids)), dtype=np.int64)
    np.add.at(counts, (rows, columns), 1)
    pairs = zip(*linear_sum_assignment(counts, maximize=True), strict=True)
    return {int(cluster_ids[row]): int(class_ids[column]) for row, column in pairs if counts[row, column]}


def matched(classes: NDArray[np.int64], clusters: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of shape `(N,)` that is true where a row's cluster is matched to the row's class."""
    class_of = best_classes(classes, clusters)
    return np.array([class_of.get(cluster, -1) for cluster in clusters.tolist()]) == classes


def labelled_accuracy(labels: Tensor, assignments: Tensor) -> float:
    """Return the clustering accuracy of the labelled rows, from 0 to 1.

    It needs no hidden label, so evaluators and estimators may use it to choose between clusterings.
    """
    labelled = labels >= 0
    return float(matched(labels[labelled].cpu().numpy(), assignments[labelled].cpu().numpy()).mean())

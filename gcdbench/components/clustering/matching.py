"""The best one-to-one map from clusters to classes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def best_classes(classes: NDArray[np.int64], clusters: NDArray[np.int64]) -> dict[int, int]:
    """The Hungarian matching: a class for each cluster that gets one with which it shares a row."""
    from scipy.optimize import linear_sum_assignment

    (cluster_ids, rows), (class_ids, columns) = (
        np.unique(ids, return_inverse=True) for ids in (clusters, classes)
    )
    counts = np.zeros((len(cluster_ids), len(class_ids)), dtype=np.int64)
    np.add.at(counts, (rows, columns), 1)
    pairs = zip(*linear_sum_assignment(counts, maximize=True), strict=True)
    return {int(cluster_ids[row]): int(class_ids[column]) for row, column in pairs if counts[row, column]}


def matched(classes: NDArray[np.int64], clusters: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which rows the Hungarian matching gets right."""
    class_of = best_classes(classes, clusters)
    return np.array([class_of.get(cluster, -1) for cluster in clusters.tolist()]) == classes


def labelled_accuracy(labels: Tensor, assignments: Tensor) -> float:
    """The matched accuracy of the labelled rows: a score that may guide a choice."""
    labelled = labels >= 0
    return float(matched(labels[labelled].cpu().numpy(), assignments[labelled].cpu().numpy()).mean())

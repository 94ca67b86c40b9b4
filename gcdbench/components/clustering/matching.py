"""The best one-to-one map from clusters to classes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def matched(classes: NDArray[np.int64], clusters: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which rows the Hungarian matching gets right."""
    from scipy.optimize import linear_sum_assignment

    if not len(classes):
        return np.zeros(0, dtype=bool)
    clusters, classes = (np.unique(ids, return_inverse=True)[1] for ids in (clusters, classes))
    counts = np.zeros((clusters.max() + 1, classes.max() + 1), dtype=np.int64)
    np.add.at(counts, (clusters, classes), 1)
    matched_clusters, matched_classes = linear_sum_assignment(counts, maximize=True)
    class_of = np.full(len(counts), -1)
    class_of[matched_clusters] = matched_classes
    return class_of[clusters] == classes


def labelled_accuracy(labels: Tensor, assignments: Tensor) -> float:
    """The matched accuracy of the labelled rows: a score that may guide a choice."""
    labelled = labels >= 0
    return float(matched(labels[labelled].cpu().numpy(), assignments[labelled].cpu().numpy()).mean())

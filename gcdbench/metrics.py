"""The accuracies of GCD, in percent.

Each takes, for every unlabelled image, the true class, the cluster, and whether that class is known.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gcdbench.components.clustering.matching import matched
from gcdbench.store.records import Scores

__all__ = ["Scores", "accuracy", "balanced_accuracy", "v1_accuracy"]


def accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """The "v2" accuracy of Vaze et al.: one Hungarian matching over all images, read off for each subset."""
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    return _by_subset(matched(truth, clusters), is_known)


def balanced_accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """The same matching, with every class counting alike."""
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    _, first, sizes = np.unique(truth, return_index=True, return_counts=True)
    return _by_subset(np.bincount(truth, matched(truth, clusters)) / sizes, is_known[first])


def v1_accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """A matching for each subset, so that one cluster can count twice."""
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    correct = np.zeros(len(truth), dtype=bool)
    for subset in (is_known, ~is_known):
        correct[subset] = matched(truth[subset], clusters[subset])
    return _by_subset(correct, is_known)


def _checked(*columns: ArrayLike) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Classes and clusters may have any names, and are numbered here."""
    truth, clusters, is_known = map(np.asarray, columns)
    if not (truth.ndim == 1 and len(truth) and truth.shape == clusters.shape == is_known.shape):
        raise ValueError(
            f"Expected one true class, cluster and is_known an image, got shapes {truth.shape}, "
            f"{clusters.shape} and {is_known.shape}."
        )
    if not np.isin(is_known, (0, 1)).all():
        raise ValueError(
            "is_known must be true or false for each image, such as np.isin(truth, known_classes)."
        )
    return (
        np.unique(truth, return_inverse=True)[1],
        np.unique(clusters, return_inverse=True)[1],
        is_known.astype(bool),
    )


def _by_subset(correct: NDArray[Any], is_known: NDArray[np.bool_]) -> Scores:
    known, novel = (100 * correct[rows].mean() if rows.any() else None for rows in (is_known, ~is_known))
    return Scores(all=100 * correct.mean(), known=known, novel=novel)

"""The clustering accuracies that GCD papers report.

Pass the unlabelled images only, as the benchmark does. Arrays of the wrong shape raise `ValueError`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gcdbench.components.clustering.matching import matched
from gcdbench.store.records import Scores

__all__ = ["Scores", "accuracy", "balanced_accuracy", "v1_accuracy"]


def accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """Compute the standard accuracy of GCD, which Vaze et al. (CVPR 2022) call "v2" in their code.

    One Hungarian matching maps clusters to classes over all images. The known and the novel accuracy are
    the fractions of those two subsets that this matching gets right.

    Args:
        truth: The true class of each image, of shape `(N,)`. Classes may be numbers or names.
        clusters: The predicted cluster of each image, of shape `(N,)`.
        is_known: Whether each image's true class is a known one, of shape `(N,)`.

    Returns:
        The accuracy in percent on `all`, `known` and `novel` images. A subset with no image gets `None`.

    Examples:
        >>> truth = ["cat", "cat", "owl", "owl"]
        >>> scores = accuracy(truth, clusters=[0, 0, 1, 0], is_known=[True, True, False, False])
        >>> print(scores.all, scores.known, scores.novel)
        75.0 100.0 50.0
    """
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    return _by_subset(matched(truth, clusters), is_known)


def balanced_accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """Compute the mean of the per-class accuracies, under the same matching as `accuracy`.

    Every class has the same weight, whatever its size, which suits long-tailed data.

    Args:
        truth: The true class of each image, of shape `(N,)`. Classes may be numbers or names.
        clusters: The predicted cluster of each image, of shape `(N,)`.
        is_known: Whether each image's true class is a known one, of shape `(N,)`.

    Returns:
        The accuracy in percent on `all`, `known` and `novel` images. A subset with no image gets `None`.
    """
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    _, first, sizes = np.unique(truth, return_index=True, return_counts=True)
    return _by_subset(np.bincount(truth, matched(truth, clusters)) / sizes, is_known[first])


def v1_accuracy(truth: ArrayLike, clusters: ArrayLike, is_known: ArrayLike) -> Scores:
    """Compute the older "v1" accuracy, which matches the known and the novel images separately.

    One cluster can then be right for a known class and for a novel one, so the result is never below
    `accuracy`. Do not compare it with published scores.

    Args:
        truth: The true class of each image, of shape `(N,)`. Classes may be numbers or names.
        clusters: The predicted cluster of each image, of shape `(N,)`.
        is_known: Whether each image's true class is a known one, of shape `(N,)`.

    Returns:
        The accuracy in percent on `all`, `known` and `novel` images. A subset with no image gets `None`.

    Examples:
        >>> print(v1_accuracy(["cat", "owl"], clusters=[0, 0], is_known=[True, False]).all)
        100.0
    """
    truth, clusters, is_known = _checked(truth, clusters, is_known)
    correct = np.zeros(len(truth), dtype=bool)
    for subset in (is_known, ~is_known):
        correct[subset] = matched(truth[subset], clusters[subset])
    return _by_subset(correct, is_known)


def _checked(*columns: ArrayLike) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Check the three arrays, and replace the names of classes and clusters with numbers from 0."""
    truth, clusters, is_known = map(np.asarray, columns)
    if not (truth.ndim == 1 and len(truth) and truth.shape == clusters.shape == is_known.shape):
        raise ValueError(
            f"Expected one true class, cluster and is_known for each image, got shapes {truth.shape}, "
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

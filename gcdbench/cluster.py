"""The benchmark's clustering algorithms, as scikit-learn estimators that run on the CPU.

In `y`, -1 means that a point is unlabelled. The benchmark's evaluators first scale each point to unit
length. To do the same, apply `sklearn.preprocessing.Normalizer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering, nearest_centre
from gcdbench.components.clustering.semi_supervised import (
    TOLERANCE,
    Iterations,
    balanced_lloyd,
    best_of,
    lloyd,
)
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.components.evaluators import mean_shift_ward

__all__ = ["BalancedSemiSupervisedKMeans", "MeanShiftWard", "SemiSupervisedKMeans", "Ward"]

_FLOATS = [np.float64, np.float32]


class _Clusterer(ClusterMixin, BaseEstimator, ABC):  # type: ignore[misc]
    _counts: ClassVar[tuple[str, ...]] = ("n_clusters",)
    n_clusters: int

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Cluster the points, and store the cluster of each in `labels_`.

        Args:
            X: The points, of shape `(n_samples, n_features)`.
            y: The class of each point, or -1 if it is unlabelled, of shape `(n_samples,)`. If it is `None`,
                all points are unlabelled.

        Returns:
            This estimator.
        """
        points = torch.tensor(validate_data(self, X, dtype=_FLOATS, order="C"))
        for name in self._counts:
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        if len(points) < self.n_clusters:
            raise ValueError(f"n_samples={len(points)} is fewer than n_clusters={self.n_clusters}.")
        self.labels_ = self._cluster(points, y)
        return self

    def fit_predict(self, X: ArrayLike, y: ArrayLike | None = None) -> NDArray[np.int64]:
        """Cluster the points. Unlike scikit-learn's `fit_predict`, this passes `y` on to `fit`.

        Args:
            X: The points, of shape `(n_samples, n_features)`.
            y: The class of each point, or -1 if it is unlabelled, of shape `(n_samples,)`. If it is `None`,
                all points are unlabelled.

        Returns:
            The cluster of each point, of shape `(n_samples,)`.
        """
        return self.fit(X, y).labels_

    @abstractmethod
    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]: ...


class SemiSupervisedKMeans(_Clusterer):
    """A k-means in which each labelled point stays in the cluster of its class (Vaze et al., CVPR 2022).

    The cluster of a known class has that class's number. New clusters take the lowest unused numbers.

    Args:
        n_clusters: The number of clusters, including the known classes.
        n_init: The number of initialisations. The result with the lowest inertia is kept.
        max_iter: The maximum number of iterations after each initialisation.
        tol: Iteration stops when the squared total distance that the centres moved is below this.
        random_state: A seed, or a NumPy `Generator` or `RandomState`, for a repeatable result.

    Attributes:
        labels_ (numpy.ndarray): The cluster of each point, of shape `(n_samples,)`.
        cluster_centers_ (numpy.ndarray): The centres, of shape `(n_clusters, n_features)`.
        clusters_ (numpy.ndarray): The cluster number of each row of `cluster_centers_`.
        inertia_ (float): The sum of the squared distances from the points to their centres.
        n_iter_ (int): The largest number of iterations that any initialisation took.

    Examples:
        >>> X = [[0.0], [0.1], [5.0], [5.1], [9.0], [9.1]]
        >>> y = [1, -1, 0, -1, -1, -1]
        >>> SemiSupervisedKMeans(n_clusters=3, random_state=0).fit_predict(X, y)
        array([1, 1, 0, 0, 2, 2])
    """

    _counts = ("n_clusters", "n_init", "max_iter")

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_init: int = 10,
        max_iter: int = 200,
        tol: float = TOLERANCE,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.n_init, self.max_iter, self.tol = n_clusters, n_init, max_iter, tol
        self.random_state = random_state

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """Assign new points to the cluster with the nearest centre.

        Args:
            X: The points, of shape `(n_samples, n_features)`.

        Returns:
            The cluster of each point, of shape `(n_samples,)`.
        """
        check_is_fitted(self)
        points = torch.tensor(validate_data(self, X, dtype=_FLOATS, order="C", reset=False))
        return self.clusters_[
            nearest_centre(points, torch.tensor(self.cluster_centers_).to(points))[1].numpy()
        ]

    def _attempt(self) -> Iterations:
        return partial(lloyd, iterations=self.max_iter, tolerance=self.tol)

    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]:
        labels = _labels(y, len(points))
        classes = np.unique(labels[labels >= 0])
        if len(classes) > self.n_clusters:
            raise ValueError(
                f"y has {len(classes)} classes, and n_clusters={self.n_clusters} must include them."
            )
        if len(classes) < self.n_clusters and labels.min() >= 0:
            raise ValueError("No row is left for the new clusters. Mark the unlabelled ones with -1 in y.")
        free = np.setdiff1d(np.arange(self.n_clusters), classes)[: self.n_clusters - len(classes)]
        self.clusters_: NDArray[np.int64] = np.union1d(classes, free)
        held = torch.from_numpy(np.where(labels >= 0, np.searchsorted(self.clusters_, labels), -1))
        if not isinstance(
            random := self.random_state, np.random.Generator
        ):  # such as a hook's `epoch.random`
            random = np.random.default_rng(check_random_state(random).randint(2**31))
        self.n_iter_ = 0

        def counted(*start: Tensor) -> Iterator[Clustering]:
            for iteration, result in enumerate(self._attempt()(*start), 1):
                self.n_iter_ = max(self.n_iter_, iteration)
                yield result

        best = best_of(counted, points, held, self.n_clusters, random, self.n_init)
        self.cluster_centers_, self.inertia_ = best.centres.numpy(), best.inertia
        return self.clusters_[best.assignments.numpy()]


class BalancedSemiSupervisedKMeans(SemiSupervisedKMeans):
    """Semi-supervised k-means after a phase that evens out the cluster sizes (Rastegar et al., ECCV 2024).

    In the first phase only the new clusters' centres move, under a size limit. The second phase is
    `SemiSupervisedKMeans`, with the same attributes. It has no limit, so the final sizes can differ.

    Args:
        n_clusters: The number of clusters, including the known classes.
        n_init: The number of initialisations. The result with the lowest inertia is kept.
        max_iter: The maximum number of iterations in each of the two phases.
        tol: Iteration stops when the squared total distance that the centres moved is below this.
        random_state: A seed, or a NumPy `Generator` or `RandomState`, for a repeatable result.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_init: int = 10,
        max_iter: int = 10,
        tol: float = TOLERANCE,
        random_state: Any = None,
    ) -> None:
        super().__init__(n_clusters, n_init=n_init, max_iter=max_iter, tol=tol, random_state=random_state)

    def _attempt(self) -> Iterations:
        return partial(balanced_lloyd, iterations=self.max_iter, tolerance=self.tol)


class Ward(_Clusterer):
    """Ward's agglomerative clustering, with memory that is linear in the number of points.

    It finds the same clusters as SciPy's and scikit-learn's, whose memory is quadratic. It ignores `y`.

    Args:
        n_clusters: The number of clusters.

    Examples:
        >>> Ward(n_clusters=2).fit_predict([[0.0], [9.0], [0.1], [9.1]])
        array([0, 1, 0, 1])
    """

    def __init__(self, n_clusters: int = 2) -> None:
        self.n_clusters = n_clusters

    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]:
        return ward_tree(points - points.mean(dim=0)).cut(self.n_clusters).numpy()


class MeanShiftWard(_Clusterer):
    """Ward's clustering after several steps of mean shift (Choi et al., CVPR 2024).

    The points are scaled to unit length and clustered after each step. The clustering that is most accurate
    on the labelled points is kept, so if there are none, no step is taken. A cluster's number is unrelated
    to the numbers of the classes.

    Args:
        n_clusters: The number of clusters, including the known classes.
        n_neighbors: The number of neighbours that a point moves towards.
        strength: The fraction of the way to their mean that a point moves in each step.
        max_rounds: The maximum number of clusterings. The first is of the points before any step.
        patience: The number of rounds in a row without a better accuracy after which it stops.
    """

    _counts = ("n_clusters", "n_neighbors", "max_rounds", "patience")

    def __init__(
        self,
        n_clusters: int = 2,
        *,
        n_neighbors: int = 8,
        strength: float = 0.5,
        max_rounds: int = 20,
        patience: int = 2,
    ) -> None:
        self.n_clusters, self.n_neighbors, self.strength = n_clusters, n_neighbors, strength
        self.max_rounds, self.patience = max_rounds, patience

    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]:
        labels = torch.from_numpy(_labels(y, len(points)))
        if labels.max() < 0 or len(points) == 1:
            return ward_tree(torch.nn.functional.normalize(points)).cut(self.n_clusters).numpy()
        params = mean_shift_ward.MeanShiftWard.Params(
            name="mean-shift-ward",
            neighbours=int(self.n_neighbors),
            strength=float(self.strength),
            rounds=int(self.max_rounds),
            patience=int(self.patience),
        )
        evaluator = mean_shift_ward.MeanShiftWard(params)
        return evaluator.assign(points, labels, self.n_clusters, np.random.default_rng(0)).numpy()


def _labels(y: ArrayLike | None, rows: int) -> NDArray[np.int64]:
    labels = np.full(rows, -1) if y is None else np.asarray(y)
    if labels.shape != (rows,):
        raise ValueError(f"y has shape {labels.shape}, and X has {rows} rows. Give one label for each row.")
    if labels.dtype.kind not in "iuf" or (labels != labels.round()).any() or labels.min() < -1:
        raise ValueError(
            "Unknown label type: y must hold classes as whole numbers from 0, and -1 for unlabelled."
        )
    return labels.astype(np.int64)

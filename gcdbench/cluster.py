"""The clusterers as scikit-learn estimators. In `y`, -1 means unlabelled.

The benchmark scales rows to unit length first, as `sklearn.preprocessing.Normalizer` does.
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
        """Sets `labels_`, a cluster for each row."""
        points = torch.tensor(validate_data(self, X, dtype=_FLOATS, order="C"))
        for name in self._counts:
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        if len(points) < self.n_clusters:
            raise ValueError(f"n_samples={len(points)} is fewer than n_clusters={self.n_clusters}.")
        self.labels_ = self._cluster(points, y)
        return self

    def fit_predict(self, X: ArrayLike, y: ArrayLike | None = None) -> NDArray[np.int64]:
        """Unlike scikit-learn's, it passes `y` on."""
        return self.fit(X, y).labels_

    @abstractmethod
    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]: ...


class SemiSupervisedKMeans(_Clusterer):
    """k-means with labelled rows held to their class (Vaze et al., 2022).

    A known class keeps its number, and new clusters take the lowest free ones. `clusters_` has the number of
    each row of `cluster_centers_`, and `n_iter_` is that of the longest start.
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
        """The cluster of the nearest centre."""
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
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        self.n_iter_ = 0

        def counted(*start: Tensor) -> Iterator[Clustering]:
            for iteration, result in enumerate(self._attempt()(*start), 1):
                self.n_iter_ = max(self.n_iter_, iteration)
                yield result

        best = best_of(counted, points, held, self.n_clusters, random, self.n_init)
        self.cluster_centers_, self.inertia_ = best.centres.numpy(), best.inertia
        return self.clusters_[best.assignments.numpy()]


class BalancedSemiSupervisedKMeans(SemiSupervisedKMeans):
    """The same after a phase that evens out the clusters' sizes (Rastegar et al., 2024)."""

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
    """Ward's agglomeration, in memory that grows with the rows and not with their square. Ignores `y`."""

    def __init__(self, n_clusters: int = 2) -> None:
        self.n_clusters = n_clusters

    def _cluster(self, points: Tensor, y: ArrayLike | None) -> NDArray[np.int64]:
        return ward_tree(points - points.mean(dim=0)).cut(self.n_clusters).numpy()


class MeanShiftWard(_Clusterer):
    """Ward's on unit rows, after the mean-shift steps that suit the labelled ones best (Choi et al., 2024).

    The clusters' numbers are not the classes'. Without a label, no step is taken.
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
        raise ValueError(f"y has shape {labels.shape}, and X has {rows} rows. Give one label a row.")
    if labels.dtype.kind not in "iuf" or (labels != labels.round()).any() or labels.min() < -1:
        raise ValueError(
            "Unknown label type: y must hold classes as whole numbers from 0, and -1 for unlabelled."
        )
    return labels.astype(np.int64)

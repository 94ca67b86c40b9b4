"""Plain k-means, and the two steps that its semi-supervised forms share."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 8192


class Clustering(NamedTuple):
    assignments: Tensor
    centres: Tensor
    inertia: float


def kmeans(points: Tensor, clusters: int, seed: int, restarts: int = 10, iterations: int = 300) -> Clustering:
    """scikit-learn's."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicate points leave clusters empty
        fitted = KMeans(clusters, n_init=restarts, max_iter=iterations, random_state=seed)
        fitted.fit(points.cpu().numpy())
    return Clustering(
        torch.from_numpy(fitted.labels_).long().to(points.device),
        torch.from_numpy(fitted.cluster_centers_).to(points),
        fitted.inertia_,
    )


def nearest_centre(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centre, and that centre."""
    squared_norms = centres.square().sum(dim=1)
    parts = [
        squared_norms.addmm(rows, centres.T, alpha=-2).min(dim=1) for rows in points.split(_ROWS_AT_ONCE)
    ]
    distances = torch.cat([part.values for part in parts]) + points.square().sum(dim=1)
    return distances.clamp_min(0), torch.cat([part.indices for part in parts])


def cluster_means(points: Tensor, assignments: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """The clusters' means and sizes. An empty cluster keeps its row of `fallback`."""
    sizes = assignments.bincount(minlength=len(fallback))
    sums = torch.zeros_like(fallback).index_add_(0, assignments, points)
    return torch.where(sizes[:, None] > 0, sums / sizes[:, None].clamp_min(1), fallback), sizes

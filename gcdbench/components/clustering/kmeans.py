"""Plain k-means, and the steps that the other clusterers share."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE = 2048
_DISTANCES_AT_ONCE_ON_A_GPU = 2**26
_ITERATIONS_BETWEEN_LOOKS = 8
"""Reading whether k-means has converged makes the host wait for the GPU, which is slow on a shared one."""
_TOLERANCE = 1e-4
"""scikit-learn's default tolerance, which is relative to the mean variance of the coordinates."""


class Clustering(NamedTuple):
    """The result of k-means on `N` points of size `D`, with `K` clusters.

    Attributes:
        assignments: The cluster of each point, of shape `(N,)`.
        centres: The centre of each cluster, of shape `(K, D)`.
        inertia: The sum of the squared distances from the points to their centres.
    """

    assignments: Tensor
    centres: Tensor
    inertia: float


def kmeans(points: Tensor, clusters: int, seed: int, restarts: int = 10, iterations: int = 300) -> Clustering:
    """Run scikit-learn's k-means, or an equivalent in torch if the points are on a GPU.

    Args:
        points: A tensor of shape `(N, D)`.
        clusters: The number of clusters.
        seed: The seed of the k-means++ initialisation.
        restarts: The number of initialisations.
        iterations: The maximum number of iterations after each initialisation.

    Returns:
        The result with the lowest inertia.
    """
    if points.is_cuda:
        return device_kmeans(points, clusters, seed, restarts, iterations)
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicate points leave clusters empty
        fitted = KMeans(clusters, n_init=restarts, max_iter=iterations, random_state=seed)
        fitted.fit(points.numpy())
    return Clustering(
        torch.from_numpy(fitted.labels_).long(),
        torch.from_numpy(fitted.cluster_centers_).to(points),
        fitted.inertia_,
    )


def device_kmeans(points: Tensor, clusters: int, seed: int, restarts: int, iterations: int) -> Clustering:
    """Run k-means in torch, with the arguments of `kmeans`.

    It uses the same random numbers and stopping rule as scikit-learn. The one difference is that an empty
    cluster keeps its centre, where scikit-learn moves it.
    """
    random, tolerance = np.random.RandomState(seed), _TOLERANCE * points.var(dim=0, correction=0).mean()

    def attempt() -> Clustering:
        centres = _greedy_seeds(points, clusters, random)
        has_converged = torch.zeros((), dtype=torch.bool, device=points.device)
        for iteration in range(1, iterations + 1):
            moved = cluster_means(points, _nearest(points, centres)[1], centres)[0]
            shift, centres = (moved - centres).square().sum(), torch.where(has_converged, centres, moved)
            has_converged = has_converged | (shift <= tolerance)
            if iteration % _ITERATIONS_BETWEEN_LOOKS == 0 and has_converged:
                break
        distances, assignments = nearest_centre(points, centres)
        return Clustering(assignments, centres, float(distances.sum()))

    return min((attempt() for _ in range(restarts)), key=lambda result: result.inertia)


def _greedy_seeds(points: Tensor, clusters: int, random: np.random.RandomState) -> Tensor:
    """Choose initial centres by greedy k-means++, which keeps the best of a few candidates for each."""
    norms = squared_norms(points)

    def distances_from(rows: Tensor) -> Tensor:
        return (norms[rows, None] + norms).addmm_(points[rows], points.T, alpha=-2).clamp_min_(0)

    # The choices stay on the device, so that the host never waits for one.
    first = random.choice(len(points), p=np.full(len(points), 1 / len(points)))
    chosen = [torch.tensor([first], device=points.device)]
    draws = torch.tensor(
        random.uniform(size=(clusters - 1, 2 + int(math.log(clusters)))), device=points.device
    )
    distances = distances_from(chosen[0])[0]
    for own in draws:
        totals = distances.cumsum(dim=0, dtype=torch.float64)
        candidates = torch.searchsorted(totals, own * totals[-1])
        with_each = distances_from(candidates).minimum(distances)
        best = with_each.sum(dim=1).argmin(dim=0, keepdim=True)
        chosen.append(candidates[best])
        distances = with_each[best][0]
    return points[torch.cat(chosen)]


def nearest_centre(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's squared distance to its nearest centre and that centre's index, both `(N,)`."""
    distances, nearest = _nearest(points, centres)
    return (distances + squared_norms(points)).clamp_min(0), nearest


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The same without the points' own squared lengths, which do not change which centre is nearest."""
    norms = squared_norms(centres)
    at_once = _ROWS_AT_ONCE if points.is_cpu else max(1, _DISTANCES_AT_ONCE_ON_A_GPU // len(centres))
    parts = [row_minima(norms.addmm(rows, centres.T, alpha=-2)) for rows in points.split(at_once)]
    distances, nearest = (torch.cat(each) for each in zip(*parts, strict=True))
    return distances, nearest


def squared_norms(rows: Tensor) -> Tensor:
    """Return the squared length of each row, without making a squared copy of the whole matrix."""
    return torch.linalg.vector_norm(rows, dim=1).square()


def row_minima(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the smallest value of each row, and the first column that holds it."""
    if values.is_cuda:
        places = values.argmin(dim=1)
    else:  # NumPy's argmin is vectorised, and seven times faster than torch's.
        places = torch.from_numpy(values.detach().numpy().argmin(axis=1))
    return values.gather(1, places[:, None])[:, 0], places


def cluster_means(points: Tensor, assignments: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mean and the size of each cluster.

    Args:
        points: A tensor of shape `(N, D)`.
        assignments: The cluster of each point, of shape `(N,)`.
        fallback: The centres to return for empty clusters, of shape `(K, D)`.

    Returns:
        The means, of shape `(K, D)`, and the sizes, of shape `(K,)`.
    """
    # `bincount` would make the host wait for a GPU.
    sizes = assignments.new_zeros(len(fallback)).index_add_(0, assignments, torch.ones_like(assignments))
    sums = torch.zeros_like(fallback).index_add_(0, assignments, points)
    return torch.where(sizes[:, None] > 0, sums / sizes[:, None].clamp_min(1), fallback), sizes

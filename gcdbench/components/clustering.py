"""Semi-supervised k-means (Vaze et al., CVPR 2022). Rows keep their order, and -1 means unlabelled."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Clustering:
    assignments: Tensor
    centres: Tensor
    inertia: float


def semi_supervised_kmeans(
    points: Tensor,
    labels: Tensor,
    clusters: int,
    random: np.random.Generator,
    *,
    restarts: int,
    iterations: int,
    tolerance: float,
) -> Clustering:
    attempts = (
        refine(points, labels, seed_centres(points, labels, clusters, random), iterations, tolerance)
        for _ in range(restarts)
    )
    return min(attempts, key=lambda attempt: attempt.inertia)


def seed_centres(points: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
    """A class's centre is the mean of its labelled points. The others are drawn as in k-means++."""
    labelled = labels >= 0
    centres, sizes = _means(points[labelled], labels[labelled], points.new_zeros(clusters, points.shape[1]))
    candidates = points[~labelled]
    squared_norms = candidates.square().sum(dim=1)
    distances = _nearest(candidates, centres[sizes > 0])[0] if labelled.any() else None
    for cluster in (sizes == 0).nonzero().flatten().tolist():
        weights = np.zeros(len(candidates)) if distances is None else distances.double().cpu().numpy()
        # Every weight is 0 where all candidates repeat a centre.
        drawn = int(random.choice(len(weights), p=weights / weights.sum() if weights.any() else None))
        centres[cluster] = candidates[drawn]
        to_new = (squared_norms - 2 * candidates @ candidates[drawn] + squared_norms[drawn]).clamp_min(0)
        distances = to_new if distances is None else distances.minimum(to_new)
    return centres


def refine(points: Tensor, labels: Tensor, centres: Tensor, iterations: int, tolerance: float) -> Clustering:
    """Lloyd's iterations with labelled points held to their class. Gives the one with the lowest inertia."""
    free = labels < 0
    free_points, held_points, held_labels = points[free], points[~free], labels[~free]
    best = Clustering(labels, centres, math.inf)
    for _ in range(iterations):
        distances, nearest = _nearest(free_points, centres)
        assignments = labels.masked_scatter(free, nearest)
        inertia = float(distances.sum() + (held_points - centres[held_labels]).square().sum())
        previous, (centres, _) = centres, _means(points, assignments, centres)
        if inertia < best.inertia:
            best = Clustering(assignments, centres, inertia)
        if (centres - previous).norm(dim=1).sum() ** 2 < tolerance:
            break
    return best


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centre, and that centre."""
    squared_norms = centres.square().sum(dim=1)
    parts = [
        squared_norms.addmm(rows, centres.T, alpha=-2).min(dim=1) for rows in points.split(_ROWS_AT_ONCE)
    ]
    distances = torch.cat([part.values for part in parts]) + points.square().sum(dim=1)
    return distances.clamp_min(0), torch.cat([part.indices for part in parts])


def _means(points: Tensor, assignments: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """The clusters' means and sizes. An empty cluster keeps its row of `fallback`."""
    sizes = assignments.bincount(minlength=len(fallback))
    sums = torch.zeros_like(fallback).index_add_(0, assignments, points)
    return torch.where(sizes[:, None] > 0, sums / sizes[:, None].clamp_min(1), fallback), sizes

"""Semi-supervised k-means (Vaze et al., CVPR 2022), and its balanced form (Rastegar et al., ECCV 2024)."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering, cluster_means, nearest_centre, squared_norms

TOLERANCE = 1e-4

Iterations = Callable[[Tensor, Tensor, Tensor], Iterable[Clustering]]
"""A k-means variant such as `lloyd`. From points, labels and initial centres it yields each iteration."""


def best_of(
    attempt: Iterations,
    points: Tensor,
    labels: Tensor,
    clusters: int,
    random: np.random.Generator,
    restarts: int = 1,
) -> Clustering:
    """Run a k-means variant from several initialisations, and keep the best iteration of them all.

    Args:
        attempt: The variant: `lloyd` or `balanced_lloyd`, with its keyword arguments bound.
        points: A tensor of shape `(N, D)`.
        labels: The class of each point, or -1 if it is unlabelled, of shape `(N,)`.
        clusters: The number of clusters, including the known classes.
        random: The source of the initial centres.
        restarts: The number of initialisations.

    Returns:
        The iteration with the lowest inertia, and the earliest one on a tie.
    """
    starts = (seed_centres(points, labels, clusters, random) for _ in range(restarts))
    results = (result for centres in starts for result in attempt(points, labels, centres))
    return min(results, key=lambda result: result.inertia)


def seed_centres(points: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
    """Choose initial centres, of shape `(clusters, D)`.

    A known class starts at the mean of its labelled points. Every other centre is an unlabelled point, drawn
    as in k-means++: with a probability proportional to its squared distance from the centres so far.
    """
    labelled = labels >= 0
    zeros = points.new_zeros(clusters, points.shape[1])
    centres, sizes = cluster_means(points[labelled], labels[labelled], zeros)
    candidates = points[~labelled]
    norms = squared_norms(candidates)
    distances = nearest_centre(candidates, centres[sizes > 0])[0] if labelled.any() else None
    for cluster in (sizes == 0).nonzero().flatten().tolist():
        weights = np.zeros(len(candidates)) if distances is None else distances.double().cpu().numpy()
        # If every candidate coincides with a centre, all weights are 0 and the draw is uniform.
        drawn = int(random.choice(len(weights), p=weights / weights.sum() if weights.any() else None))
        centres[cluster] = candidates[drawn]
        to_new = (norms - 2 * (candidates @ candidates[drawn]) + norms[drawn]).clamp_min(0)
        distances = to_new if distances is None else distances.minimum(to_new)
    return centres


def lloyd(
    points: Tensor,
    labels: Tensor,
    centres: Tensor,
    *,
    iterations: int,
    tolerance: float = TOLERANCE,
    pinned: Tensor | None = None,
    room: Tensor | None = None,
) -> Iterator[Clustering]:
    """Run k-means (Lloyd's algorithm) in which labelled points stay in the cluster of their class.

    Args:
        points: A tensor of shape `(N, D)`.
        labels: The class of each point, or -1 if it is unlabelled, of shape `(N,)`.
        centres: The initial centres, of shape `(K, D)`.
        iterations: The maximum number of iterations.
        tolerance: It stops when the square of the total distance that the centres moved is below this.
        pinned: A mask of the centres that must not move, of shape `(K,)`.
        room: How many unlabelled points each cluster should hold at most, of shape `(K,)`. If it is given,
            iteration `t` runs `t` rounds of balancing after it assigns the points.

    Yields:
        The result of each iteration. Its inertia is measured before the balancing and before the centres
        move, as in the authors' code.
    """
    unlabelled = labels < 0
    unlabelled_points, labelled_points, classes = points[unlabelled], points[~unlabelled], labels[~unlabelled]
    # The labelled points' inertia is their spread around their class means, which never changes, plus the
    # squared distance from each class mean to its centre, once for each point.
    class_means, class_sizes = cluster_means(labelled_points, classes, centres)
    spread = squared_norms(labelled_points.sub_(class_means[classes])).sum()
    for iteration in range(iterations):
        distances, nearest = nearest_centre(unlabelled_points, centres)
        inertia = float(distances.sum() + spread + (class_sizes * squared_norms(class_means - centres)).sum())
        if room is not None:
            nearest = _balanced(unlabelled_points, centres, nearest, distances, room, rounds=iteration)
        assignments = labels.masked_scatter(unlabelled, nearest)
        previous, (centres, _) = centres, cluster_means(points, assignments, centres)
        if pinned is not None:
            centres = torch.where(pinned[:, None], previous, centres)
        yield Clustering(assignments, centres, inertia)
        if (centres - previous).norm(dim=1).sum() ** 2 < tolerance:
            return


def balanced_lloyd(
    points: Tensor,
    labels: Tensor,
    centres: Tensor,
    *,
    iterations: int,
    tolerance: float = TOLERANCE,
    balance: bool = True,
) -> Iterator[Clustering]:
    """Run SelEx's k-means, which is `lloyd` in two phases of up to `iterations` iterations each.

    In the first phase only the novel centres move, and with `balance` no cluster should hold more than an
    equal share of the points. In the second phase all centres move, and there is no size limit.
    """
    class_sizes = labels[labels >= 0].bincount(minlength=len(centres))
    room = (math.ceil(len(points) / len(centres)) - class_sizes).clamp_min(0) if balance else None
    for result in lloyd(
        points, labels, centres, iterations=iterations, tolerance=tolerance, pinned=class_sizes > 0, room=room
    ):
        yield result
    yield from lloyd(points, labels, result.centres, iterations=iterations, tolerance=tolerance)


def _balanced(
    points: Tensor, centres: Tensor, assignments: Tensor, distances: Tensor, room: Tensor, rounds: int
) -> Tensor:
    """Even out the cluster sizes, and return the new assignments.

    In each round, a cluster with too many points evicts its farthest ones. Each of those joins the nearest
    cluster that had room when the round began.
    """
    for _ in range(rounds):
        sizes = assignments.bincount(minlength=len(centres))
        by_distance = distances.argsort(stable=True)
        order = by_distance[assignments[by_distance].argsort(stable=True)]
        cluster = assignments[order]
        place_in_cluster = torch.arange(len(order), device=order.device) - (sizes.cumsum(0) - sizes)[cluster]
        evicted = order[place_in_cluster >= room[cluster]]
        if not len(evicted):
            break
        with_room = (sizes < room).nonzero().flatten()
        distances[evicted], choice = nearest_centre(points[evicted], centres[with_room])
        assignments[evicted] = with_room[choice]
    return assignments

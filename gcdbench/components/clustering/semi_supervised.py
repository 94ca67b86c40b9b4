"""Semi-supervised k-means (Vaze et al., CVPR 2022), and its balanced form (Rastegar et al., ECCV 2024)."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering, cluster_means, nearest_centre, squared_norms

TOLERANCE = 1e-4

Iterations = Callable[[Tensor, Tensor, Tensor], Iterable[Clustering]]
"""One attempt, from points, labels and starting centres."""


def best_of(
    attempt: Iterations,
    points: Tensor,
    labels: Tensor,
    clusters: int,
    random: np.random.Generator,
    restarts: int = 1,
) -> Clustering:
    """The first iteration with the lowest inertia, over several starts."""
    starts = (seed_centres(points, labels, clusters, random) for _ in range(restarts))
    results = (result for centres in starts for result in attempt(points, labels, centres))
    return min(results, key=lambda result: result.inertia)


def seed_centres(points: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
    """A class's centre is the mean of its labelled points. The others are drawn as in k-means++."""
    labelled = labels >= 0
    zeros = points.new_zeros(clusters, points.shape[1])
    centres, sizes = cluster_means(points[labelled], labels[labelled], zeros)
    candidates = points[~labelled]
    norms = squared_norms(candidates)
    distances = nearest_centre(candidates, centres[sizes > 0])[0] if labelled.any() else None
    for cluster in (sizes == 0).nonzero().flatten().tolist():
        weights = np.zeros(len(candidates)) if distances is None else distances.double().cpu().numpy()
        # Every weight is 0 where all candidates repeat a centre.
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
    """Lloyd's iterations with labelled points held to their class.

    `pinned` centres do not move. With `room`, iteration t runs t rounds of balancing. An iteration's inertia
    is taken before either its balancing or its move.
    """
    free = labels < 0
    free_points, held_points, held_labels = points[free], points[~free], labels[~free]
    # The held points' inertia is their spread about their class means, plus that of the means.
    held_means, held_sizes = cluster_means(held_points, held_labels, centres)
    spread = squared_norms(held_points.sub_(held_means[held_labels])).sum()
    for iteration in range(iterations):
        distances, nearest = nearest_centre(free_points, centres)
        inertia = float(distances.sum() + spread + (held_sizes * squared_norms(held_means - centres)).sum())
        if room is not None:
            nearest = _balanced(free_points, centres, nearest, distances, room, rounds=iteration)
        assignments = labels.masked_scatter(free, nearest)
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
    """First only the novel centres move, under a size limit. Then all do, without one."""
    held = labels[labels >= 0].bincount(minlength=len(centres))
    room = (math.ceil(len(points) / len(centres)) - held).clamp_min(0) if balance else None
    for result in lloyd(
        points, labels, centres, iterations=iterations, tolerance=tolerance, pinned=held > 0, room=room
    ):
        yield result
    yield from lloyd(points, labels, result.centres, iterations=iterations, tolerance=tolerance)


def _balanced(
    points: Tensor, centres: Tensor, assignments: Tensor, distances: Tensor, room: Tensor, rounds: int
) -> Tensor:
    """In a round, full clusters evict their farthest points, which go to the nearest that had room."""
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

"""SelEx's pseudo-labels: clusters of the images, and ever coarser groups of those clusters."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering, cluster_means, kmeans


def group_counts(known: int, novel: int) -> Iterator[int]:
    """For each level above the clusters."""
    while known > 1:
        known, novel = known // 2, max(1, novel // 2)
        yield known + novel


def pseudo_labels(
    points: Tensor, finest: Clustering, known: int, groups: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Each point's label, and the radius of that label's group, both as (levels, points)."""
    centres = _with_stand_ins(finest, known)
    levels = [(finest.assignments, finest.centres)]
    for count in groups:
        # Every level groups the finest centres, so levels are not nested.
        grouping = kmeans(centres, count, seed=0)
        labels = grouping.assignments[finest.assignments]
        levels.append((labels, cluster_means(points, labels, fallback=grouping.centres)[0]))
    return (
        torch.stack([labels for labels, _ in levels]),
        torch.stack([radii(means)[labels] for labels, means in levels]),
    )


def radii(centres: Tensor) -> Tensor:
    """Half the distance from each centre to the nearest other."""
    return torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(dim=1) / 2


def _with_stand_ins(finest: Clustering, known: int) -> Tensor:
    """An empty cluster borrows the mean of the filled ones on its side, known or novel."""
    centres = finest.centres.clone()
    filled = finest.assignments.bincount(minlength=len(centres)) > 0
    for side in (slice(known), slice(known, None)):
        if filled[side].any():
            centres[side][~filled[side]] = centres[side][filled[side]].mean(dim=0)
    return centres

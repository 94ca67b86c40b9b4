"""SelEx's pseudo-labels: clusters of the images (level 0), and ever coarser groups of those clusters."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gcdbench.components.clustering.kmeans import Clustering, cluster_means, kmeans


def group_counts(known: int, novel: int) -> Iterator[int]:
    """Halve the numbers of known and novel classes again and again, until one known group is left.

    Args:
        known: The number of known classes.
        novel: The number of novel classes.

    Yields:
        The number of groups at level 1, at level 2 and so on.

    Examples:
        >>> list(group_counts(known=100, novel=100))
        [100, 50, 24, 12, 6, 2]
    """
    while known > 1:
        known, novel = known // 2, max(1, novel // 2)
        yield known + novel


def pseudo_labels(
    points: Tensor, finest: Clustering, known: int, groups: Sequence[int], restarts: int
) -> tuple[Tensor, Tensor]:
    """Build the hierarchy on top of a clustering of the images.

    Args:
        points: The normalised features of all training images, of shape `(N, width)`.
        finest: The clustering of those points that is level 0. Its first clusters are the known classes.
        known: The number of known classes.
        groups: The number of groups at each coarser level.
        restarts: The number of initialisations of the k-means that makes each of those levels.

    Returns:
        The group of each image at each level, and the radius of that group, both of shape `(levels, N)`.
    """
    finest_centres = _replace_empty_centres(finest, known)
    levels = [(finest.assignments, finest.centres)]
    for count in groups:
        # Every level clusters the centres of level 0, so a level is not nested in the next one.
        grouping = kmeans(finest_centres, count, seed=0, restarts=restarts)
        labels = grouping.assignments[finest.assignments]
        centres, _ = cluster_means(points, labels, fallback=grouping.centres)
        levels.append((labels, centres))
    return (
        torch.stack([labels for labels, _ in levels]),
        torch.stack([radii(centres)[labels] for labels, centres in levels]),
    )


def radii(centres: Tensor) -> Tensor:
    """Return each group's radius: half the distance from its centre to the nearest other centre."""
    return torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(dim=1) / 2


def _replace_empty_centres(finest: Clustering, known: int) -> Tensor:
    """Move each empty known cluster to the mean of the non-empty known centres, and likewise for novel."""
    centres = finest.centres.clone()
    has_images = finest.assignments.bincount(minlength=len(centres)) > 0
    for part in (slice(known), slice(known, None)):
        if has_images[part].any():
            centres[part][~has_images[part]] = centres[part][has_images[part]].mean(dim=0)
    return centres

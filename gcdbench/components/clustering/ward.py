"""Ward's agglomerative clustering, computed from the clusters' centroids.

SciPy's version holds all pairwise distances at once, which takes 10 GB for CIFAR. This one's memory grows
linearly with the number of points.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.clustering.kmeans import row_minima, squared_norms

_CPU_TILE, _GPU_TILE = 768, 8192
"""Merge costs are computed in square tiles of this size. On a CPU, a tile fits in the cache."""


@dataclass(frozen=True)
class Tree:
    """The merges that join `N` points into one cluster."""

    merges: Tensor
    """One point from each of the two merged clusters, cheapest merge first, of shape `(N - 1, 2)`."""

    def cut(self, clusters: int) -> Tensor:
        """Cut the tree into `clusters` clusters, and return each point's, numbered by first appearance."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        points = len(self.merges) + 1
        first, second = self.merges[: points - clusters].cpu().numpy().T
        graph = coo_array((np.ones(len(first)), (first, second)), shape=(points, points))
        return torch.from_numpy(connected_components(graph, directed=False)[1]).long().to(self.merges.device)


def ward_tree(points: Tensor) -> Tree:
    """Build Ward's tree of points of shape `(N, D)`.

    Each round merges every pair of clusters that are each other's nearest neighbour. That gives the same
    tree as merging the cheapest pair one at a time.
    """
    # Duplicate points are merged first, because their ties would allow only one merge in each round.
    centroids, copy_of, counts = points.unique(dim=0, return_inverse=True, return_counts=True)
    rows = torch.arange(len(points), device=points.device)
    members = torch.zeros_like(counts).scatter_reduce(0, copy_of, rows, "amin", include_self=False)
    merges = [torch.stack([members[copy_of], rows], dim=1)[members[copy_of] != rows]]
    merge_heights = [points.new_zeros(len(merges[0]))]

    sizes, heights = counts.to(points.dtype), points.new_zeros(len(centroids))
    neighbours, stale = torch.zeros_like(counts), torch.ones_like(counts, dtype=torch.bool)
    while len(centroids) > 1:
        own = rows[: len(centroids)]
        neighbours[stale] = _cheapest_partners(centroids, sizes, own[stale])
        a = own[(neighbours[neighbours] == own) & (own < neighbours)]
        if not len(a):  # Rounding errors can leave no mutual pair. Then merge the cheapest one.
            a = _cost(centroids, sizes, own, neighbours).argmin()[None]
        b = neighbours[a]

        heights[a] = _cost(centroids, sizes, a, b).maximum(heights[a]).maximum(heights[b])
        merges.append(torch.stack([members[a], members[b]], dim=1))
        merge_heights.append(heights[a])
        centroids[a] = centroids[a].lerp(centroids[b], (sizes[b] / (sizes[a] + sizes[b]))[:, None])
        sizes[a] += sizes[b]

        # A merged cluster is never closer to a third than the closer of its parts was. So only merged
        # clusters, and those whose nearest neighbour was merged, need a new search.
        merged, kept = torch.isin(own, torch.cat([a, b])), ~torch.isin(own, b)
        stale = (merged | merged[neighbours])[kept]
        neighbours = (kept.cumsum(0) - 1)[neighbours][kept]
        centroids, sizes, heights, members = centroids[kept], sizes[kept], heights[kept], members[kept]
    return Tree(torch.cat(merges)[torch.cat(merge_heights).argsort(stable=True)])


def _cost(centroids: Tensor, sizes: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return how much the inertia would rise if each cluster of `a` were merged with that of `b`."""
    return squared_norms(centroids[a].sub_(centroids[b])) / (1 / sizes[a] + 1 / sizes[b])


def _cheapest_partners(centroids: Tensor, sizes: Tensor, clusters: Tensor) -> Tensor:
    """Return, for each of `clusters`, the other cluster that is cheapest to merge it with."""
    side, norms, inverses = _GPU_TILE if centroids.is_cuda else _CPU_TILE, squared_norms(centroids), 1 / sizes
    partners = []
    for rows in clusters.split(side):
        own, tiles = centroids[rows], []
        for start in range(0, len(centroids), side):
            others = slice(start, start + side)
            costs = (norms[rows, None] + norms[others]).addmm_(own, centroids[others].T, alpha=-2)
            costs /= inverses[rows, None] + inverses[others]
            inside = (rows >= start) & (rows < start + side)
            costs[inside, rows[inside] - start] = torch.inf
            tiles.append(row_minima(costs))
        lowest, places = (torch.stack(each, dim=1) for each in zip(*tiles, strict=True))
        tile = lowest.argmin(dim=1, keepdim=True)
        partners.append((tile * side + places.gather(1, tile))[:, 0])
    return torch.cat(partners)

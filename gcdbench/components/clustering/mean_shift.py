"""The mean shift of CMS (Choi et al., CVPR 2024), which its loss and its evaluator share."""

import torch
from torch import Tensor

from gcdbench.components.precision import full_precision

_PRODUCTS_AT_ONCE = 2**24


@full_precision
@torch.no_grad()
def nearest_rows(z: Tensor, bank: Tensor, count: int) -> Tensor:
    """Find the nearest neighbours of each embedding, by dot product.

    As in the authors' code, the very nearest row is assumed to be the embedding itself, and is skipped.

    Args:
        z: The embeddings, of shape `(N, D)`.
        bank: The rows to search, of shape `(M, D)`.
        count: The number of neighbours.

    Returns:
        Indices into `bank`, nearest first, of shape `(N, count)`.
    """
    parts = z.split(max(1, _PRODUCTS_AT_ONCE // len(bank)))
    return torch.cat([(part @ bank.T).topk(min(count + 1, len(bank))).indices[:, 1:] for part in parts])


@full_precision
def mean_shift(z: Tensor, bank: Tensor, neighbours: int, strength: float) -> Tensor:
    """Move each embedding towards the mean of its nearest neighbours.

    Args:
        z: Embeddings of unit length, of shape `(N, D)`.
        bank: The rows among which the neighbours are found, of shape `(M, D)`.
        neighbours: The number of neighbours.
        strength: The fraction of the way to their mean that an embedding moves.

    Returns:
        The moved embeddings, normalised again, of shape `(N, D)`. As in the authors' code, no gradient
        flows through the length that they are divided by.
    """
    means = torch.nn.functional.embedding_bag(nearest_rows(z, bank, neighbours), bank, mode="mean")
    moved = z.lerp(means, strength)
    return moved / moved.detach().norm(dim=1, keepdim=True).clamp_min(1e-12)

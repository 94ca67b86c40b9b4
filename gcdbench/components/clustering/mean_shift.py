"""The mean shift of CMS (Choi et al., CVPR 2024), which its loss and its evaluator share."""

import torch
from torch import Tensor

from gcdbench.components.precision import full_precision

_PRODUCTS_AT_ONCE = 2**24


@full_precision
@torch.no_grad()
def nearest_rows(z: Tensor, bank: Tensor, count: int) -> Tensor:
    """By dot product, best first. The top match is taken for the row itself, and dropped."""
    parts = z.split(max(1, _PRODUCTS_AT_ONCE // len(bank)))
    return torch.cat([(part @ bank.T).topk(min(count + 1, len(bank))).indices[:, 1:] for part in parts])


@full_precision
def mean_shift(z: Tensor, bank: Tensor, neighbours: int, strength: float) -> Tensor:
    """Unit rows moved towards the mean of their neighbours. Their length is a constant for the gradient."""
    means = torch.nn.functional.embedding_bag(nearest_rows(z, bank, neighbours), bank, mode="mean")
    moved = z.lerp(means, strength)
    return moved / moved.detach().norm(dim=1, keepdim=True).clamp_min(1e-12)

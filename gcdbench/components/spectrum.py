"""How many directions a set of features uses: the two measures of ConGCD's Figure 4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_HELD_SHARE = 0.99


def eigenvalues(features: Tensor) -> Tensor:
    """Of the mean of h h^T over the unit-length rows h, from the largest. They sum to 1."""
    h = F.normalize(features.float(), dim=1)
    return torch.linalg.eigvalsh((h.T @ h).double() / len(h)).flip(0).clamp_min(0)


def spectrum_measures(features: Tensor) -> dict[str, float]:
    """The von Neumann entropy, and the log of the number of eigenvalues that hold 99% of their sum."""
    values = eigenvalues(features)
    rank = int((values.cumsum(dim=0) < _HELD_SHARE * values.sum()).sum()) + 1
    return {"entropy": float(torch.special.entr(values).sum()), "log_rank": math.log(rank)}

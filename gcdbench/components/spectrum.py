"""How many directions a set of features uses: the two measures of ConGCD's Figure 4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_EXPLAINED_FRACTION = 0.99


def eigenvalues(features: Tensor) -> Tensor:
    """Compute the eigenvalues of the normalised features' autocorrelation matrix.

    Args:
        features: A tensor of shape `(N, D)`.

    Returns:
        The eigenvalues in descending order, of shape `(D,)`. They sum to 1.
    """
    h = F.normalize(features.float(), dim=1)
    return torch.linalg.eigvalsh((h.T @ h).double() / len(h)).flip(0).clamp_min(0)


def spectrum_measures(features: Tensor) -> dict[str, float]:
    """Summarise the eigenvalues of the features in two numbers.

    Args:
        features: A tensor of shape `(N, D)`.

    Returns:
        `entropy`, the von Neumann entropy, and `log_rank`, the log of the number of eigenvalues that it
        takes to reach 99% of their sum.
    """
    values = eigenvalues(features)
    rank = int((values.cumsum(dim=0) < _EXPLAINED_FRACTION * values.sum()).sum()) + 1
    return {"entropy": float(torch.special.entr(values).sum()), "log_rank": math.log(rank)}

"""A linear layer with a low-rank adapter, which the trained blocks' shortcuts treat as any linear layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LowRankLinear(nn.Module):
    """Computes W x + b + (alpha / rank) · B A x. B starts at zero, so the layer starts unchanged."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.scale = base, alpha / rank
        start = nn.init.kaiming_uniform_(torch.empty(rank, base.in_features), a=math.sqrt(5))
        self.A = nn.Parameter(start.to(base.weight))
        self.B = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * F.linear(F.linear(x, self.A), self.B)

    # The class-token block and some attention layers read these two, and never call the module.
    @property
    def weight(self) -> Tensor:
        return self.base.weight + self.scale * self.B @ self.A

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

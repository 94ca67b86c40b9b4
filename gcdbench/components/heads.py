"""Heads shared by GCD methods."""

import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.components.precision import full_precision


def projection_mlp(width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """DINO's three-layer projector, without batch norm."""
    layers = [
        nn.Linear(width, hidden_width),
        nn.Linear(hidden_width, hidden_width),
        nn.Linear(hidden_width, output_width),
    ]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])


class Prototypes(nn.Linear):
    """Cosines to learned directions.

    The rows keep a linear layer's start, near length 0.58. The output ignores their length, but their
    effective learning rate does not.
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count, bias=False)

    @full_precision
    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=-1))

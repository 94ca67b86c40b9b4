"""The DINO head, as GCD, SelEx and CMS use it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.components.heads import Prototypes, projection_mlp
from gcdbench.components.pieces import rows_at_once
from gcdbench.components.precision import full_precision

_ROWS_AT_ONCE = 1024
_ROWS_THAT_NORMALISING_COSTS = 256
"""To form the outputs, all of `W` is normalised. That takes about as long as this many rows of a batch."""


class WideHead(nn.Module):
    """A projection MLP, followed by a weight-normalised linear layer that is usually very wide.

    For features `f`, the output is `z = normalise(W · normalise(mlp(f)))`, where `W` has rows of length 1.

    Args:
        width: The size of the features.
        hidden_width: The size of the MLP's hidden layers.
        projection_width: The output size of the MLP.
        output_width: The size `D` of `z`.
    """

    def __init__(self, width: int, hidden_width: int, projection_width: int, output_width: int) -> None:
        super().__init__()
        self.projector = projection_mlp(width, hidden_width, projection_width)
        self.directions = Prototypes(projection_width, output_width)

    def forward(self, features: Tensor) -> Tensor:
        """Map features of shape `(N, width)` to unit vectors of shape `(N, D)`."""
        return F.normalize(self.directions(self.projector(features)), dim=1)

    def dot_products(self, features: Tensor, slices: Sequence[int] = ()) -> list[Tensor]:
        """Compute the dot products between the head's outputs, which is all that a contrastive loss needs.

        They usually come from the small Gram matrix `WᵀW`, so that the wide outputs are never formed.

        Args:
            features: A tensor of shape `(N, width)`.
            slices: For each number `m` here, the dot products of the first `m` coordinates of the outputs
                are returned too. Those coordinates are not normalised again.

        Returns:
            Matrices of shape `(N, N)`: first the one for the whole outputs, and then one for each slice.
        """
        projections = self.projector(features)
        return self._dot_products(projections, [self.directions.out_features, *slices], projections.dtype)

    @full_precision
    def _dot_products(self, projections: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        if not _gram_is_cheaper(*projections.shape):
            z = F.normalize(self.directions(projections), dim=1)
            return [z[:, :length] @ z[:, :length].T for length in lengths]
        # With u scaled so that W·u has length 1, the dot product of two outputs is uᵀ (WᵀW) u'.
        ends = sorted(set(lengths))
        grams = _UnitRowGrams.apply(self.directions.weight, ends, dtype).cumsum(dim=0)
        u = F.normalize(projections, dim=1)
        u = u / ((u @ grams[-1]) * u).sum(dim=1, keepdim=True).clamp_min(1e-24).sqrt()
        return [u @ grams[ends.index(length)] @ u.T for length in lengths]


def _gram_is_cheaper(rows: int, width: int) -> bool:
    """Tell whether the Gram matrix takes less time than the outputs and their dot products."""
    return width**2 <= (rows + _ROWS_THAT_NORMALISING_COSTS) * (width + rows)


class _UnitRowGrams(torch.autograd.Function):
    """The Gram matrix `WᵀW` of each block of `W`'s rows, with every row scaled to length 1.

    `ends` gives the row at which each block ends. The backward pass is written by hand, because autograd
    would need three matrix products in all instead of two, and keep several copies of a 65,536-row matrix.
    The matrix products run in `dtype`, which is bf16 under mixed precision, and all else in `W`'s own type.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, ends: Sequence[int], dtype: torch.dtype) -> Tensor:
        context.save_for_backward(weight)
        context.ends, context.dtype = ends, dtype
        grams = weight.new_zeros(len(ends), weight.shape[1], weight.shape[1])
        for block, rows in _pieces(weight, ends):
            unit = F.normalize(weight[rows], dim=1).to(dtype)
            grams[block] += unit.T @ unit
        return grams

    @staticmethod
    def backward(context: Any, gram_gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        gradient, symmetric = torch.empty_like(weight), (gram_gradients + gram_gradients.mT).to(context.dtype)
        for block, rows in _pieces(weight, context.ends):
            lengths = weight[rows].norm(dim=1, keepdim=True)
            unit = weight[rows] / lengths
            unit_gradient = (unit.to(context.dtype) @ symmetric[block]).to(unit.dtype)
            # Normalising a row removes the part of its gradient that points along the row.
            unit_gradient.addcmul_(unit, torch.linalg.vecdot(unit_gradient, unit)[:, None], value=-1)
            torch.div(unit_gradient, lengths, out=gradient[rows])
        return gradient, None, None


def _pieces(weight: Tensor, ends: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Yield each block's number with slices of its rows that are small enough for the CPU's cache."""
    rows = rows_at_once(weight, 1, _ROWS_AT_ONCE)
    for block, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        for first in range(start, end, rows):
            yield block, slice(first, min(first + rows, end))

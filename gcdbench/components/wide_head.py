"""DINO's head, as GCD, SelEx and CMS use it: z = n(W n(g(f))), where W has unit rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.components.heads import Prototypes, projection_mlp
from gcdbench.components.precision import full_precision

_ROWS_AT_ONCE = 1024


class WideHead(nn.Module):
    def __init__(self, width: int, hidden_width: int, projection_width: int, output_width: int) -> None:
        super().__init__()
        self.projector = projection_mlp(width, hidden_width, projection_width)
        self.directions = Prototypes(projection_width, output_width)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.directions(self.projector(features)), dim=1)

    def dot_products(self, features: Tensor, slices: Sequence[int] = ()) -> list[Tensor]:
        """z z^T, and then the same for the first so many coordinates of z, not renormalised."""
        return self._dot_products(self.projector(features), [self.directions.out_features, *slices])

    @full_precision
    def _dot_products(self, projections: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        if not _gram_is_cheaper(*projections.shape):
            z = F.normalize(self.directions(projections), dim=1)
            return [z[:, :length] @ z[:, :length].T for length in lengths]
        ends = sorted(set(lengths))
        grams = _UnitRowGrams.apply(self.directions.weight, ends).cumsum(dim=0)
        u = F.normalize(projections, dim=1)
        u = u / ((u @ grams[-1]) * u).sum(dim=1, keepdim=True).clamp_min(1e-24).sqrt()
        return [u @ grams[ends.index(length)] @ u.T for length in lengths]


def _gram_is_cheaper(rows: int, width: int) -> bool:
    """Whether W^T W costs less than z and z z^T."""
    return width**2 <= rows * (width + rows)


class _UnitRowGrams(torch.autograd.Function):
    """W^T W for consecutive blocks of W's rows, each row scaled to length 1.

    Autograd would take three products for the two here, and keep several copies of a 65,536-row matrix.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, ends: Sequence[int]) -> Tensor:
        context.save_for_backward(weight)
        context.ends = ends
        grams = weight.new_zeros(len(ends), weight.shape[1], weight.shape[1])
        for block, rows in _pieces(ends):
            unit = F.normalize(weight[rows], dim=1)
            grams[block].addmm_(unit.T, unit)
        return grams

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None]:
        (weight,) = context.saved_tensors
        gradient, symmetric = torch.empty_like(weight), outer + outer.mT
        for block, rows in _pieces(context.ends):
            lengths = weight[rows].norm(dim=1, keepdim=True)
            unit = weight[rows] / lengths
            pull = unit @ symmetric[block]
            pull.addcmul_(unit, torch.linalg.vecdot(pull, unit)[:, None], value=-1)
            torch.div(pull, lengths, out=gradient[rows])
        return gradient, None


def _pieces(ends: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Each block's rows, in runs that fit a processor's cache."""
    for block, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        for first in range(start, end, _ROWS_AT_ONCE):
            yield block, slice(first, min(first + _ROWS_AT_ONCE, end))

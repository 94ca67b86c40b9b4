"""Top-R selection, with a gradient for R."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**17
"""On a CPU, so that a selection stays in the cache until its last use."""


def sort_descending(scores: Tensor) -> Tensor:
    """Sort (images, patches, channels) over the patches, giving (images, channels, patches)."""
    if scores.device.type != "cpu":
        return scores.mT.sort(dim=-1, descending=True).values
    negated = torch.neg(scores.mT, out=scores.new_empty(scores.mT.shape))
    np.ndarray.sort(negated.numpy(), axis=-1)  # many times faster than torch's sort on a CPU
    return negated.neg_()


def whole_rank(rank: Tensor, patches: int) -> Tensor:
    return rank.detach().round().clamp(1, patches).long()


def project_selected(
    z: Tensor, weight: Tensor, scores: Tensor, ranked: Tensor, rank: Tensor, *, above: bool, window: int
) -> Tensor:
    """`weight` times the entries of `z` whose score is at least (`above`) or at most the rank-th largest.

    `ranked` holds the patches' sorted scores, and `rank` one real number an image. The selection is hard. Its
    derivative in the rank is taken to be the central difference over `window` ranks to either side, which,
    unlike a soft rank, also exists for the class token, whose value is not among the sorted ones.
    """
    patches = ranked.shape[-1]
    centre = whole_rank(rank, patches)
    ranks = torch.stack([centre, centre - window, centre + window], dim=-1).clamp(1, patches)
    picked = ranked.gather(-1, (ranks[:, None] - 1).expand(-1, ranked.shape[1], -1))
    thresholds = picked.permute(2, 0, 1).contiguous()[:, :, None]
    span = (ranks[:, 2] - ranks[:, 1]).clamp_min(1)
    if torch.is_autocast_enabled(z.device.type):
        weight = weight.to(torch.get_autocast_dtype(z.device.type))
    return _SelectedProjection.apply(z, weight, rank, scores, thresholds, span, above)


def _selection(scores: Tensor, threshold: Tensor, above: bool) -> Tensor:
    # Ones and zeros as floats: torch's CPU kernels for booleans are several times slower.
    return (torch.ge if above else torch.le)(scores, threshold, out=torch.empty_like(scores))


def _pieces(z: Tensor) -> list[slice]:
    images = max(1, _VALUES_AT_ONCE // z[0].numel()) if z.is_cpu else len(z)
    return [slice(first, first + images) for first in range(0, len(z), images)]


class _SelectedProjection(torch.autograd.Function):
    """Selects again in the backward pass, where autograd would keep several copies of z for every unit."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        weight: Tensor,
        rank: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        span: Tensor,
        above: bool,
    ) -> Tensor:
        ctx.save_for_backward(z, weight, scores, thresholds, span)
        ctx.above = above
        inputs = torch.empty_like(z, dtype=weight.dtype)
        for rows in _pieces(z):
            inputs[rows] = z[rows] * _selection(scores[rows], thresholds[0, rows], above)
        return inputs @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, weight, scores, thresholds, span = ctx.saved_tensors
        inputs, grad_inputs = torch.empty_like(z, dtype=grad.dtype), grad @ weight
        grad_z, grad_rank = torch.empty_like(z), z.new_zeros(len(z))
        for rows in _pieces(z):
            threshold, earlier, later = thresholds[:, rows]
            selected, pull = _selection(scores[rows], threshold, ctx.above), grad_inputs[rows].to(z.dtype)
            inputs[rows] = z[rows] * selected
            torch.mul(pull, selected, out=grad_z[rows])
            if ctx.needs_input_grad[2]:
                change = _selection(scores[rows], later, ctx.above)
                change.sub_(_selection(scores[rows], earlier, ctx.above))
                grad_rank[rows] = pull.mul_(z[rows]).mul_(change).sum(dim=(1, 2))
        grad_weight = grad.flatten(0, 1).T @ inputs.flatten(0, 1)
        return grad_z, grad_weight, grad_rank / span, None, None, None, None

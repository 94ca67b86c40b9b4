"""Selects the values above or below the R-th largest, with a gradient for R.

A hard selection has no derivative in R, so ConGCD's scheduler could never learn it. The forward pass here is
hard. In the backward pass, the derivative in R is the central difference of the selection over a window of
ranks. Unlike a soft rank, that also exists for the class token, whose value is not among the sorted ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.pieces import rows_at_once

_VALUES_AT_ONCE = 2**17
"""On a CPU the selection is made in pieces of this size, each of which stays in the core's cache."""


def sort_descending(scores: Tensor) -> Tensor:
    """Sort (images, patches, channels) over the patches, giving (images, channels, patches)."""
    if scores.device.type != "cpu":
        return scores.mT.sort(dim=-1, descending=True).values
    negated = torch.neg(scores.mT, out=scores.new_empty(scores.mT.shape))
    np.ndarray.sort(negated.numpy(), axis=-1)  # many times faster than torch's sort on a CPU
    return negated.neg_()


def whole_rank(rank: Tensor, count: int) -> Tensor:
    """Rounds a real-valued rank to a whole number from 1 to `count`."""
    return rank.detach().round().clamp(1, count).long()


def select_within_token(values: Tensor, rank: Tensor, *, above: bool, window: int) -> Tensor:
    """Ranks each token's own values.

    Args:
        values: (images, tokens, width).
        rank: The real-valued rank R of each image, (images,).
        above: Whether to select the values at or above the R-th largest, or those at or below it.
        window: The number of ranks on either side of R from which R gets its gradient.

    Returns:
        Ones for the selected values and zeros for the others, in the shape of `values`.
    """
    scores = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    ranks, span = _rank_and_window(rank, window, scores.shape[-1])
    threshold, earlier, later = _values_at(sort_descending(scores.mT), ranks).split(1, dim=-1)
    selected = _selection(scores, threshold, above)
    if rank.requires_grad:
        change = _selection(scores, later, above) - _selection(scores, earlier, above)
        # The second factor is zero, so this term only carries the gradient.
        selected = torch.addcmul(selected, change, ((rank - rank.detach()) / span)[:, None, None])
    return selected.to(values.dtype)


def project_selected(
    z: Tensor,
    weight: Tensor,
    widths: Sequence[int],
    scores: Tensor,
    ranked: Tensor,
    rank: Tensor,
    *,
    dominant: int,
    window: int,
) -> Sequence[Tensor]:
    """Ranks over an image's patches, and applies each unit's linear layer to the entries that it selects.

    Args:
        z: The layers' input, (images, tokens, channels).
        weight: The weights of all units, one after another, (outputs, channels).
        widths: Each unit's number of outputs.
        scores: What is compared with the threshold: z itself, or one number for each token.
        ranked: The patches' scores, as `sort_descending` gives them.
        rank: The real-valued rank R, (images, units).
        dominant: The first `dominant` units select the scores at or above the R-th largest. The others select
            those at or below it.
        window: The number of ranks on either side of R from which R gets its gradient.

    Returns:
        Each unit's output without a bias, (images, tokens, its width).
    """
    ranks, span = _rank_and_window(rank, window, ranked.shape[-1])
    values = _values_at(ranked, ranks.flatten(1)).unflatten(-1, (len(widths), 3))
    thresholds = values.permute(2, 3, 0, 1).contiguous()[:, :, :, None]  # (units, 3, images, 1, channels)
    if torch.is_autocast_enabled(z.device.type):
        weight = weight.to(torch.get_autocast_dtype(z.device.type))
    return _SelectedProjections.apply(z, weight, rank, scores, thresholds, span, widths, dominant)


def _rank_and_window(rank: Tensor, window: int, count: int) -> tuple[Tensor, Tensor]:
    """The whole rank and the window's two ends, along a new last axis, and the distance between the ends."""
    centre = whole_rank(rank, count)
    ranks = torch.stack([centre, centre - window, centre + window], dim=-1).clamp(1, count)
    return ranks, (ranks[..., 2] - ranks[..., 1]).clamp_min(1)


def _values_at(ranked: Tensor, ranks: Tensor) -> Tensor:
    return ranked.gather(-1, (ranks[:, None] - 1).expand(-1, ranked.shape[1], -1))


def _selection(scores: Tensor, threshold: Tensor, above: bool) -> Tensor:
    # Ones and zeros as floats: torch's CPU kernels for booleans are several times slower.
    return (torch.ge if above else torch.le)(scores, threshold, out=torch.empty_like(scores))


def _pieces(z: Tensor) -> list[slice]:
    images = rows_at_once(z, z[0].numel(), _VALUES_AT_ONCE)
    return [slice(first, first + images) for first in range(0, len(z), images)]


class _SelectedProjections(torch.autograd.Function):
    """Repeats the selections in the backward pass. Autograd would keep several copies of z for each unit.

    The units share one buffer for their selected inputs, and add their gradients for z in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        weight: Tensor,
        rank: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        span: Tensor,
        widths: Sequence[int],
        dominant: int,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(z, weight, scores, thresholds, span)
        ctx.widths, ctx.dominant = widths, dominant
        inputs, outputs = torch.empty_like(z, dtype=weight.dtype), []
        for unit, layer in enumerate(weight.split(list(widths))):
            for rows in _pieces(z):
                selected = _selection(scores[rows], thresholds[unit, 0, rows], unit < dominant)
                torch.mul(z[rows], selected, out=inputs[rows])
            outputs.append(inputs @ layer.T)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        z, weight, scores, thresholds, span = ctx.saved_tensors
        inputs, grad_layers = torch.empty_like(z, dtype=weight.dtype), []
        grad_z, grad_rank = torch.zeros_like(z), z.new_zeros(len(grads), len(z))
        for unit, (layer, grad) in enumerate(zip(weight.split(list(ctx.widths)), grads, strict=True)):
            above, grad_inputs = unit < ctx.dominant, grad @ layer
            for rows in _pieces(z):
                threshold, earlier, later = thresholds[unit, :, rows]
                selected, grad_piece = (
                    _selection(scores[rows], threshold, above),
                    grad_inputs[rows].to(z.dtype),
                )
                torch.mul(z[rows], selected, out=inputs[rows])
                grad_z[rows].addcmul_(grad_piece, selected)
                if ctx.needs_input_grad[2]:
                    change = _selection(scores[rows], later, above)
                    change.sub_(_selection(scores[rows], earlier, above))
                    torch.sum(grad_piece.mul_(z[rows]).mul_(change), dim=(1, 2), out=grad_rank[unit, rows])
            grad_layers.append(grad.flatten(0, 1).T @ inputs.flatten(0, 1))
        return grad_z, torch.cat(grad_layers), grad_rank.T / span, None, None, None, None, None

"""Selects the values above or below the R-th largest, with a gradient for R.

A hard selection has no derivative in R, so ConGCD's scheduler could never learn it. The forward pass here is
hard. In the backward pass, the derivative in R is the central difference of the selection over a window of
ranks. Unlike a soft rank, that also exists for the class token, whose value is not among the sorted ones.

Shapes have B images, T tokens, D channels, and U units of W neurons. A unit's `sign` is 1 if it selects the
values at or above its threshold, and -1 if it selects those at or below it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdbench.components.ffn.sorting import sort_descending
from gcdbench.components.pieces import rows_at_once

_VALUES_AT_ONCE = 2**17
"""On a CPU the selection is made in pieces of this size, each of which stays in the core's cache."""


class Thresholds(NamedTuple):
    """The thresholds of all units.

    Attributes:
        values: The value at the rank R and at the two ends of its window, along the first axis.
        offset: Zeros (B, U), whose gradient goes to R, divided by the window's length.
    """

    values: Tensor
    offset: Tensor


def whole_rank(rank: Tensor, count: Tensor | int) -> Tensor:
    """Rounds a real-valued rank to a whole number from 1 to `count`."""
    # A run that has diverged has NaN here, and must get as far as its loss, which then says so.
    return rank.detach().nan_to_num(1).round().clamp(max=count).clamp(min=1).long()


def thresholds_over_patches(scores: Tensor, rank: Tensor, window: int) -> Thresholds:
    """Ranks each channel over an image's patches.

    Args:
        scores: The patches' values, (B, N, D).
        rank: The real-valued rank R, (B, U).
        window: The number of ranks on either side of R from which R gets its gradient.

    Returns:
        Thresholds with values of the shape (3, U, B, 1, D).
    """
    places, offset = _window_around(rank, window, scores.shape[1])
    ranked = sort_descending(scores)
    values = ranked.gather(-1, places.flatten(1)[:, None].expand(-1, ranked.shape[1], -1))
    return Thresholds(values.unflatten(-1, (-1, 3)).permute(3, 2, 0, 1).contiguous()[..., None, :], offset)


def select_over_patches(scores: Tensor, thresholds: Thresholds, signs: Tensor) -> Tensor:
    """Returns (U, B, T, D), with ones where a unit selects one of `scores` (B, T, D), and zeros elsewhere."""
    signs = signs[:, None, None, None]
    return _at_least(scores * signs, thresholds.values * signs, thresholds.offset.T[..., None, None])


def select_within_tokens(
    values: Tensor, rank: Tensor, widths: Tensor, windows: Tensor, signs: Tensor
) -> Tensor:
    """Ranks each unit's values within each token.

    Args:
        values: (B, T, U, W).
        rank: The real-valued rank R, (B, U).
        widths: How many of its W values each unit ranks, (U,). The rest are padding.
        windows: For each unit, the number of ranks on either side of R from which R gets its gradient.
        signs: The units' signs, (U,).

    Returns:
        Ones for the selected values and zeros for the others, in the shape of `values`.
    """
    places, offset = _window_around(rank, windows, widths)
    # A unit that selects low values ranks their negatives, and so counts R from the other end.
    places = torch.where(signs[:, None] > 0, places, widths[:, None] - 1 - places)
    is_padding = torch.arange(values.shape[-1], device=values.device) >= widths[:, None]
    signed = torch.addcmul(torch.where(is_padding, -torch.inf, 0.0), values.detach(), signs[:, None])
    ranked = sort_descending(signed.flatten(1, 2).mT).view_as(signed)
    thresholds = ranked.gather(-1, places[:, None].expand(-1, values.shape[1], -1, -1)).movedim(-1, 0)
    return _at_least(signed, thresholds[..., None], offset[:, None, :, None]).to(values.dtype)


def project_selected(
    z: Tensor, layers: Tensor, scores: Tensor, thresholds: Thresholds, signs: Tensor
) -> Tensor:
    """Applies each unit's linear layer to the entries of z that the unit selects, in one batched product.

    Args:
        z: The layers' input, (B, T, D).
        layers: The units' weights, (U, W, D), in the precision of the product.
        scores: What is compared with the thresholds: z itself, or one number for each token.
        thresholds: What `thresholds_over_patches` returned.
        signs: The units' signs, (U,).

    Returns:
        The outputs without a bias, (B, T, U, W).
    """
    selected = (z * select_over_patches(scores, thresholds, signs)).to(layers.dtype)
    return torch.bmm(selected.flatten(1, 2), layers.mT).unflatten(1, z.shape[:2]).permute(1, 2, 0, 3)


def project_unit_by_unit(
    z: Tensor, layers: Sequence[Tensor], scores: Tensor, thresholds: Thresholds, dominant: int
) -> list[Tensor]:
    """Equals `project_selected`, which without a compiler keeps several copies of z for each unit.

    Here each of `layers` is (1, W, D), and each result is (B, T, 1, W). The first `dominant` units have the
    sign 1.
    """
    matrices = [layer.squeeze(0) for layer in layers]
    outputs = _UnitByUnit.apply(z, thresholds.offset, scores, thresholds.values, dominant, *matrices)
    return [each.unsqueeze(2) for each in outputs]


def _window_around(rank: Tensor, window: Tensor | int, count: Tensor | int) -> tuple[Tensor, Tensor]:
    """Returns the indices of R and of its window's two ends, (B, U, 3), and `Thresholds.offset`."""
    centre = whole_rank(rank, count)
    first, last = (centre - window).clamp(min=1), (centre + window).clamp(max=count)
    return torch.stack([centre, first, last], dim=-1) - 1, (rank - rank.detach()) / (last - first).clamp(
        min=1
    )


def _at_least(scores: Tensor, thresholds: Tensor, offset: Tensor) -> Tensor:
    """Ones where a score reaches the first of three thresholds. The other two give `offset` its gradient."""
    threshold, first, last = thresholds
    selected = _compare(scores, threshold)
    if not offset.requires_grad:
        return selected
    return torch.addcmul(selected, _compare(scores, last) - _compare(scores, first), offset)


def _compare(scores: Tensor, threshold: Tensor, above: bool = True) -> Tensor:
    compare = torch.ge if above else torch.le
    if torch.compiler.is_compiling():
        return compare(scores, threshold).to(scores.dtype)
    # Ones and zeros are written as floats at once: torch's CPU kernels for booleans are several times slower.
    return compare(scores, threshold, out=torch.empty_like(scores))


def _pieces(z: Tensor) -> list[slice]:
    images = rows_at_once(z, z[0].numel(), _VALUES_AT_ONCE)
    return [slice(first, first + images) for first in range(0, len(z), images)]


class _UnitByUnit(torch.autograd.Function):
    """The units share one buffer for their selected inputs, and the backward pass repeats the selections."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        offset: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        dominant: int,
        *layers: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(z, scores, thresholds, *layers)
        ctx.dominant = dominant
        inputs, outputs = torch.empty_like(z, dtype=layers[0].dtype), []
        for unit, layer in enumerate(layers):
            for rows in _pieces(z):
                selected = _compare(scores[rows], thresholds[0, unit, rows], unit < dominant)
                torch.mul(z[rows], selected, out=inputs[rows])
            outputs.append(inputs @ layer.T)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        z, scores, thresholds, *layers = ctx.saved_tensors
        inputs, grad_layers = torch.empty_like(z, dtype=layers[0].dtype), []
        grad_z, grad_offset = torch.zeros_like(z), z.new_zeros(len(layers), len(z))
        for unit, (layer, grad) in enumerate(zip(layers, grads, strict=True)):
            above, grad_inputs = unit < ctx.dominant, grad @ layer
            for rows in _pieces(z):
                threshold, first, last = thresholds[:, unit, rows]
                selected, grad_piece = _compare(scores[rows], threshold, above), grad_inputs[rows].to(z.dtype)
                torch.mul(z[rows], selected, out=inputs[rows])
                grad_z[rows].addcmul_(grad_piece, selected)
                if ctx.needs_input_grad[1]:
                    change = _compare(scores[rows], last, above).sub_(_compare(scores[rows], first, above))
                    torch.sum(grad_piece.mul_(z[rows]).mul_(change), dim=(1, 2), out=grad_offset[unit, rows])
            grad_layers.append(grad.flatten(0, 1).T @ inputs.flatten(0, 1))
        return grad_z, grad_offset.T, None, None, None, *grad_layers

"""Sorts each channel over an image's patches, as one operation for compilers and dispatch modes."""

import os
import warnings

import torch
from torch import Tensor

USE_TRITON = "GCDBENCH_TRITON"
_MOST_VALUES_IN_TRITON = 1024
"""The kernel keeps whole rows in registers, so longer ones go to torch."""
_triton_has_failed = False


@torch.library.custom_op("gcdbench::sort_descending", mutates_args=())
def sort_descending(scores: Tensor) -> Tensor:
    """Sorts (B, N, D) over N, and returns (B, D, N). It has no gradient."""
    ranked = _empty_result(scores)
    if scores.is_cpu and scores.dtype != torch.bfloat16:  # NumPy has no bf16
        torch.neg(scores.mT, out=ranked).numpy().sort(axis=-1)  # many times faster than torch's sort
        return ranked.neg_()
    if scores.is_cuda and _sorted_by_triton(scores, ranked):
        return ranked
    return ranked.copy_(scores.mT).sort(descending=True).values


@sort_descending.register_fake
def _empty_result(scores: Tensor) -> Tensor:
    return scores.new_empty(scores.mT.shape)


def _sorted_by_triton(scores: Tensor, ranked: Tensor) -> bool:
    """Fills `ranked` if the Triton kernel is switched on and works, and tells whether it did."""
    global _triton_has_failed
    if os.environ.get(USE_TRITON) != "1" or _triton_has_failed or scores.shape[1] > _MOST_VALUES_IN_TRITON:
        return False
    try:
        from gcdbench.components.sort_kernel import sort_into

        sort_into(scores, ranked)
    except Exception as error:  # Triton's compiler, the C compiler and the driver each have their own errors
        _triton_has_failed = True
        warnings.warn(
            f"{USE_TRITON}=1, but Triton's sort failed, so torch's slower one is used. The results are the "
            f"same. The cause was {type(error).__name__}: {error}",
            stacklevel=1,
        )
    return not _triton_has_failed

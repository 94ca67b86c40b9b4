"""The Triton kernel of `ffn/sorting.py`.

It needs Triton to be imported, so it lies outside `ffn/`, all of whose modules the registry imports.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_WARP = 2048
"""The speed depends on this: one warp sorts 8 rows of up to 256 values."""


def sort_into(scores: Tensor, ranked: Tensor) -> None:
    """Sorts `scores` (B, N, D) over N, in descending order, into the contiguous `ranked` (B, D, N)."""
    images, patches, channels = scores.shape
    padded = triton.next_power_of_2(max(2, patches))
    rows = max(1, min(8, _VALUES_PER_WARP // padded))
    programs = images * triton.cdiv(channels, rows)
    with torch.cuda.device_of(scores):
        _sort[(programs,)](scores, ranked, *scores.stride(), patches, channels, padded, rows, num_warps=1)


@triton.jit  # type: ignore[untyped-decorator]
def _sort(
    scores: tl.tensor,
    ranked: tl.tensor,
    image_stride: tl.tensor,
    patch_stride: tl.tensor,
    channel_stride: tl.tensor,
    patches: tl.constexpr,
    channels: tl.constexpr,
    padded: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Each program sorts `rows` channels of one image. The padding is -inf, so it ends up last."""
    program, programs_per_image = tl.program_id(0).to(tl.int64), (channels + rows - 1) // rows
    image = program // programs_per_image
    channel = program % programs_per_image * rows + tl.arange(0, rows)[:, None]
    patch = tl.arange(0, padded)[None, :]
    inside = (channel < channels) & (patch < patches)
    source = scores + image * image_stride + patch * patch_stride + channel * channel_stride
    values = tl.sort(tl.load(source, mask=inside, other=float("-inf")), descending=True)
    tl.store(ranked + (image * channels + channel) * patches + patch, values, mask=inside)

"""Exceptions to mixed precision: losses for accuracy, and attention on a CPU for speed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MOST_TOKENS_UNFUSED = 300
"""Up to here, the attention matrix is about as large as the FFN's hidden activations, or smaller."""


def full_precision(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a function, such as a loss, so that it runs in float32 even under mixed precision.

    Args:
        function: A function that is called with at least one tensor.

    Returns:
        The same function with autocast turned off, and its 16-bit tensor arguments converted to float32.

    Examples:
        >>> @full_precision
        ... def gram(x):
        ...     return x @ x.T
        >>> gram(torch.ones(2, 3, dtype=torch.bfloat16)).dtype
        torch.float32
    """

    def widen(value: Any) -> Any:
        narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
        return value.float() if narrow else value

    @wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast(device.type, enabled=False):
            return function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})

    return wrapped


def quick_attention(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which attention takes its fastest form for the input `x`.

    On a CPU, torch's fused attention gains nothing from bf16, and its backward pass is up to four times
    slower than in float32. Two plain matrix products do gain, but they store the attention matrix.
    """
    return _CpuAttention() if x.is_cpu and torch.is_autocast_enabled("cpu") else nullcontext()


class _CpuAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            has_options = len(args) != 3 or any(torch.is_tensor(v) or v for v in (kwargs or {}).values())
            if not has_options and args[1].shape[-2] <= _MOST_TOKENS_UNFUSED:
                return _unfused_attention(*args)
            if torch.is_grad_enabled():
                function = full_precision(function)
        return function(*args, **(kwargs or {}))


def _unfused_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # The softmax ignores a shift of the keys. Centring them keeps the logits small, where bf16 is finer.
    keys = keys - keys.detach().mean(dim=-2, keepdim=True)
    return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(dim=-1) @ values

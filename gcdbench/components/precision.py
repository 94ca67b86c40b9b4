"""Keeps losses and softmaxes out of mixed precision, and attention where that is quicker."""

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


def full_precision(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run a function without autocast, on tensors of at least 32 bits."""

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
    """On a CPU, torch's fused attention has a backward pass that is up to four times slower in bf16."""
    slow = x.is_cpu and torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    return _WideAttention() if slow else nullcontext()


class _WideAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            function = full_precision(function)
        return function(*args, **(kwargs or {}))

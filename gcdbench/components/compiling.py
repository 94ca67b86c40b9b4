"""Calls functions through `torch.compile`, or as they are on a machine where that fails."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

_R = TypeVar("_R")
_MOST_VARIANTS = 256
"""A grid compiles a block once for each shape of its FFN, and torch's own limit is 8."""
failure = ""
"""Why nothing is compiled in this process any more, or an empty string."""


def compiled(function: Callable[..., _R], *arguments: Any) -> _R:
    """Calls the compiled form of a function that changes none of its arguments."""
    global failure
    if not failure:
        from torch._dynamo import config, exc

        try:
            with config.patch(recompile_limit=_MOST_VARIANTS):
                return _compile(function)(*arguments)
        except exc.TorchDynamoException as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            failure = f"torch.compile failed, so the blocks run uncompiled, which is slower: {cause}"
    return function(*arguments)


@cache
def _compile(function: Callable[..., _R]) -> Callable[..., _R]:
    # With dynamic shapes, the kernels, and so the rounding, would depend on what the process ran before.
    return torch.compile(function, dynamic=False)

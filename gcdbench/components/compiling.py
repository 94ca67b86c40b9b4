"""Calls a module's work through `torch.compile`, or as it is where that fails."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

_R = TypeVar("_R")
_MOST_VARIANTS = 256
"""A grid compiles a block once for each shape of its FFN, and torch's own limit is 8."""
_BACKWARD_PASS = {
    "force_non_lazy_backward_lowering": True,  # so that it fails here, where there is a fallback
    "backward_pass_autocast": "off",  # as in the training loop, or float32 parts would get bf16 gradients
    "donated_buffer": False,  # a loss may run it twice
}
_failures: "WeakKeyDictionary[nn.Module, str]" = WeakKeyDictionary()
"""A failure is kept for each module, so that it changes the rounding of no other run."""


def compiled(function: Callable[..., _R], module: nn.Module, *arguments: Any) -> _R:
    """Calls the compiled form of `function(module, *arguments)`, which must change none of its arguments."""
    if module not in _failures:
        from torch._dynamo import config, exc
        from torch._functorch import config as autograd_config

        try:
            with config.patch(recompile_limit=_MOST_VARIANTS), autograd_config.patch(_BACKWARD_PASS):
                return _compile(function)(module, *arguments)
        except exc.TorchDynamoException as error:
            _failures[module] = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
    return function(module, *arguments)


def failure_in(modules: Iterable[nn.Module]) -> str:
    """Returns a message if one of some modules could not be compiled, and otherwise an empty string."""
    cause = next((_failures[module] for module in modules if module in _failures), None)
    return (
        "" if cause is None else f"torch.compile failed, so blocks run uncompiled, which is slower: {cause}"
    )


@cache
def _compile(function: Callable[..., _R]) -> Callable[..., _R]:
    # With dynamic shapes, the kernels, and so the rounding, would depend on what the process ran before.
    return torch.compile(function, dynamic=False)

"""Reads the class token's attention from a block that is wrapped or hooked, as the block computes it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.components.precision import full_precision
from gcdbench.core.errors import TrainingError


@contextmanager
def watching(layers: Iterable[nn.Module], rows: int) -> Iterator[Callable[[], Tensor]]:
    """Notes the queries and keys of the timm attention within some layers.

    Yields a function for afterwards. It gives the attention `(rows, heads, tokens)`, or raises if the block
    may have computed something else.
    """
    from timm.layers import Attention

    inner = (each for layer in layers for each in layer.modules())
    known: list[Any] = [each for each in inner if type(each) is Attention and "forward" not in vars(each)]
    queries, keys, masks = list[Tensor](), list[Tensor](), list[Any]()

    def attention() -> Tensor:
        is_masked = any(each is not None and each is not False for each in masks)
        if is_masked or [len(each) for each in (*queries, *keys)] != [rows, rows]:
            raise TrainingError(
                "`encoded.attention` cannot be given, because the last block's attention was replaced, "
                "masked, or not called exactly once for the batch. Leave that layer's computation as it is, "
                "or remove 'attention' from `reads`."
            )
        return _softmax(queries[0][:, :, 0], keys[0])

    # These hooks are added last, so they see what any others have changed.
    with ExitStack() as hooks:
        for each in known:
            for hook in (
                each.register_forward_pre_hook(
                    lambda _, given, named: masks.extend([*given[1:], *named.values()]), with_kwargs=True
                ),
                each.q_norm.register_forward_hook(lambda *call: queries.append(call[-1])),
                each.k_norm.register_forward_hook(lambda *call: keys.append(call[-1])),
            ):
                hooks.enter_context(hook)
        yield attention


@full_precision
def _softmax(query: Tensor, keys: Tensor) -> Tensor:
    return (torch.einsum("bhe,bhte->bht", query, keys) * query.shape[-1] ** -0.5).softmax(dim=-1)

"""Imitates CUDA graphs on a CPU: a step's operations are recorded once, and repeated without its Python."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gcdbench.engine.replay import Results

_INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)


class Recordings:
    """Stands in for `CudaGraphs`. As there, a capture fails if the step reads a value back."""

    def capture(self, step: Callable[[], Results]) -> tuple[Results, Callable[[], None]]:
        generator = torch.get_rng_state()
        with _Recording() as recording:
            results = step()
        if not torch.equal(generator, torch.get_rng_state()):
            raise RuntimeError("the step draws random numbers")
        return results, recording.replay

    def beside(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def join(self) -> None:
        pass


def waits_for_the_device(operation: Any, arguments: Any) -> bool:
    """Tells whether the host needs a tensor's values to carry out an operation."""
    if operation.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if waits_for_the_device(operation, args):
            raise RuntimeError(f"the step reads a value back, in {operation.overloadpacket.__name__}")
        result = operation(*args, **(kwargs or {}))
        # A graph knows only addresses, so views need no repeating, and each tensor is noted as it is now.
        if (
            not (operation.is_view or torch.Tag.inplace_view in operation.tags)
            and operation.namespace != "profiler"
        ):
            self._calls.append(
                (operation, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for operation, args, kwargs, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

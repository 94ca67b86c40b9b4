"""Keeps work that waits for the GPU again and again off a GPU that several trials share.

Processes take turns on a GPU, so each value that is read back waits for the turns of all the others. A
training step reads none, but a clustering reads hundreds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_MOST_ROWS_FOR_THE_CPU = 20_000
"""With more rows than this, a trial's few cores take longer than the waiting does."""
_gpu_is_shared = ContextVar("gpu_is_shared", default=False)


@contextmanager
def gpu_shared(shared: bool) -> Iterator[None]:
    """Says for the block whether other trials use the same GPU."""
    token = _gpu_is_shared.set(shared)
    try:
        yield
    finally:
        _gpu_is_shared.reset(token)


def suits_the_cpu(rows: Tensor) -> bool:
    """Whether an iterative algorithm on these rows `(N, D)` should move them from their GPU to the CPU."""
    return rows.is_cuda and _gpu_is_shared.get() and len(rows) <= _MOST_ROWS_FOR_THE_CPU

"""Turns whatever a component raises, or its attempt to exit, into a cause that a user can read."""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError, explain_os_error

_real_exit = os._exit
_guarded: list[tuple[int, int]] = []
"""The processes and threads that are within `exits_as_errors`. A group has several at once."""


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Raises `InputError` where code in the block calls `sys.exit` or `os._exit`.

    Either call would otherwise end the whole grid, usually with status 0.
    """
    _guarded.append(owner := (os.getpid(), threading.get_ident()))
    os._exit = _exit_unless_guarded  # type: ignore[assignment]
    try:
        yield
    except SystemExit as stop:
        message = f"A component tried to exit the process, with the status {stop.code or 0!r}."
        cause = registry.blame(InputError(message).with_traceback(stop.__traceback__))
        raise InputError(cause).with_traceback(stop.__traceback__) from None
    finally:
        _guarded.remove(owner)
        if not _guarded:
            os._exit = _real_exit


def _exit_unless_guarded(status: int) -> None:
    if (os.getpid(), threading.get_ident()) not in _guarded:  # forked processes end this way
        _real_exit(status)
    raise SystemExit(status)


def is_out_of_memory(error: Exception) -> bool:
    import torch

    # cuBLAS, CUDA's driver and torch's allocator for the CPU raise errors of no special kind.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or is_told


def explain(error: Exception) -> tuple[str, str]:
    """Returns the cause of a failure in words, and its traceback if those words are not enough."""
    if isinstance(error, InputError | TrainingError):
        return str(error), ""
    if is_out_of_memory(error):
        return "Memory ran out. Lower training.batch_size, or give each trial more CPUs or GPU.", ""
    cause = explain_os_error(error) if isinstance(error, OSError) else registry.blame(error)
    return cause, "".join(traceback.format_exception(error))

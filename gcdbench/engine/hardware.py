"""The device, precision, threads and random generators that this process computes with."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from gcdbench.config.spec import Precision
from gcdbench.core.keys import stream_seed

_gpu_share = 1.0
_step_bytes: float | None = None
_STEP_MARGIN = 1.5
"""The room that a bank leaves for a training step, as a multiple of the step's estimated size."""


def device() -> torch.device:
    return torch.device("cuda" if gpus() else "cpu")


def gpus() -> int:
    """Returns the number of GPUs that the current trial may see."""
    return torch.cuda.device_count() if _gpu_share and torch.cuda.is_available() else 0


def may_use_a_gpu() -> bool:
    """Returns false if the current trial was told to stay on the CPU."""
    return _gpu_share > 0


def upload(values: Tensor) -> Tensor:
    """Copies a tensor to the device. It is pinned first, or the copy would wait for all queued GPU work."""
    return values.pin_memory().to(device(), non_blocking=True) if gpus() else values


def room_for_a_bank() -> int:
    """Returns the bytes of the trial's GPU memory that a step leaves, or half if its size is unknown."""
    if not gpus():
        return 0
    torch.cuda.empty_cache()  # what an earlier trial of this process left
    free, total = torch.cuda.mem_get_info()
    own = min(free, _gpu_share * total - torch.cuda.memory_allocated())
    return int(max(0, own / 2 if _step_bytes is None else own - _STEP_MARGIN * _step_bytes))


def gpu_is_broken() -> bool:
    """Returns whether an error such as a device-side assertion has made CUDA unusable in this process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def autocast(precision: Precision) -> AbstractContextManager[Any]:
    return torch.autocast(device().type, torch.bfloat16, enabled=precision == "bf16")


@contextmanager
def using(threads: int, *, gpu: float, step_bytes: float | None = None) -> Iterator[None]:
    """Limits the block to a trial's resources.

    Args:
        threads: The number of torch's CPU threads.
        gpu: The trial's share of a GPU. With 0 it runs on the CPU, although Ray may let it see a GPU.
        step_bytes: An estimate of the GPU memory that the trial needs besides its token bank.
    """
    global _gpu_share, _step_bytes
    threads_before, before = torch.get_num_threads(), (_gpu_share, _step_bytes)
    torch.set_num_threads(threads)
    _gpu_share, _step_bytes = gpu, step_bytes
    try:
        yield
    finally:
        torch.set_num_threads(threads_before)
        _gpu_share, _step_bytes = before


@contextmanager
def torch_stream(seed: int, *names: str | int) -> Iterator[None]:
    """Seeds torch's global generators with one named stream of a seed, and restores them afterwards."""
    with torch.random.fork_rng(devices=range(gpus())):
        # `torch.manual_seed` is many times slower, since it stores a stack trace for each unused device.
        torch.default_generator.manual_seed(number := stream_seed(seed, *names))
        if gpus():
            torch.cuda.manual_seed_all(number)
        yield

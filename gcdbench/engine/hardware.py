"""The device, precision, threads and random generators that this process computes with."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.config.spec import Precision
from gcdbench.core.keys import stream_seed

_gpu_share = 1.0
_reserved_bytes: float | None = None
_spare_main_bytes = 2**30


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


def room_on_the_card() -> int:
    """Returns the bytes of the trial's GPU memory that its steps leave, or half if their size is unknown."""
    if not gpus():
        return 0
    torch.cuda.empty_cache()  # what an earlier trial of this process left
    free, total = torch.cuda.mem_get_info()
    own = min(free, _gpu_share * total - torch.cuda.memory_allocated())
    return int(max(0, own / 2 if _reserved_bytes is None else own - _reserved_bytes))


def room_in_main_memory() -> int:
    """Returns the bytes of main memory in which the trial may keep resized images."""
    return _spare_main_bytes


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
def using(
    threads: int, *, gpu: float, reserved_bytes: float | None = None, spare_main_bytes: int | None = None
) -> Iterator[None]:
    """Limits the block to a trial's resources.

    Args:
        threads: The number of torch's CPU threads.
        gpu: The trial's share of a GPU. With 0 it runs on the CPU, although Ray may let it see a GPU.
        reserved_bytes: The GPU memory that token banks and resized images must leave free.
        spare_main_bytes: The main memory that resized images may take.
    """
    global _gpu_share, _reserved_bytes, _spare_main_bytes
    threads_before, before = torch.get_num_threads(), (_gpu_share, _reserved_bytes, _spare_main_bytes)
    torch.set_num_threads(threads)
    _gpu_share, _reserved_bytes = gpu, reserved_bytes
    _spare_main_bytes = _spare_main_bytes if spare_main_bytes is None else spare_main_bytes
    try:
        yield
    finally:
        torch.set_num_threads(threads_before)
        _gpu_share, _reserved_bytes, _spare_main_bytes = before


def generator_states(*, gpu: bool = True) -> tuple[Any, ...]:
    """Returns the states of the global random generators of Python, NumPy and torch."""
    of_the_gpu = torch.cuda.get_rng_state() if gpu and gpus() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), of_the_gpu


def set_generator_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3])


@contextmanager
def generators_restored(*, gpu: bool = True) -> Iterator[None]:
    """Restores the global generators after the block. A forked process must leave the GPU's alone."""
    states = generator_states(gpu=gpu)
    try:
        yield
    finally:
        set_generator_states(states)


@contextmanager
def torch_stream(seed: int, *names: str | int) -> Iterator[None]:
    """Seeds torch's global generators with one named stream of a seed, and restores them afterwards."""
    with torch.random.fork_rng(devices=range(gpus())):
        # `torch.manual_seed` is many times slower, since it stores a stack trace for each unused device.
        torch.default_generator.manual_seed(number := stream_seed(seed, *names))
        if gpus():
            torch.cuda.manual_seed_all(number)
        yield

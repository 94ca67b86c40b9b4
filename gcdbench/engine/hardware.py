"""The device, precision, threads and memory of this process, and their description for a record."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from joblib import cpu_count
from torch import Tensor

from gcdbench.config.spec import Precision
from gcdbench.core.keys import stream_seed
from gcdbench.engine import nvidia
from gcdbench.engine.provenance import package_commit
from gcdbench.engine.resources import Node, Resources

_LIBRARIES = ("gcdbench", "torch", "timm", "numpy", "pillow", "scikit-learn", "scipy")
_gpu_share = 1.0
_step_bytes: float | None = None
_peak_main_bytes = 0
_STEP_MARGIN = 1.5
"""The room that a bank leaves for a training step, as a multiple of the step's estimated size."""
_SECONDS_BETWEEN_SAMPLES = 0.05
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device() -> torch.device:
    return torch.device("cuda" if gpus() else "cpu")


def gpus() -> int:
    """Returns the number of GPUs that the current trial may see."""
    return torch.cuda.device_count() if _gpu_share and torch.cuda.is_available() else 0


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


def cpus() -> int:
    """Returns the number of cores that this process may use, within a container's or a batch job's limit."""
    return cpu_count()


def memory() -> int:
    """Returns the bytes of main memory that this process may use, within a container's or SLURM's limit."""

    def slurm(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    megabytes = (
        slurm("MEM_PER_NODE")
        or slurm("MEM_PER_CPU") * (slurm("CPUS_ON_NODE") or cpus())
        or slurm("MEM_PER_GPU") * slurm("GPUS_ON_NODE")
    )
    limits = [psutil.virtual_memory().total, 2**20 * megabytes]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(filter(None, limits))


def this_node() -> Node:
    """Describes this machine. Only native bf16 counts, since emulated bf16 is far slower than float32."""
    names = [torch.cuda.get_device_name(index) for index in range(gpus())]
    cards = nvidia.cards()
    return Node(
        name="this machine",
        cpus=cpus(),
        gpus=gpus(),
        memory=memory(),
        cpu_bf16=bool({"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split())),
        gpu_bf16=gpus() > 0 and torch.cuda.is_bf16_supported(including_emulation=False),
        gpu_name=" and ".join(dict.fromkeys(names)),
        gpu_memory=min((card.memory for card in cards if card.name in names), default=0),
        gpu_fault=nvidia.fault(cards, names) if _gpu_share else "",
    )


def best_precision(resources: Resources | None = None) -> Precision:
    return "bf16" if (resources or Resources([this_node()])).has_bf16 else "float32"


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
def measuring_memory() -> Iterator[None]:
    """Starts `peak_memory` afresh, and samples the process's main memory during the block."""
    global _peak_main_bytes
    _peak_main_bytes, finished = 0, threading.Event()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()

    def sample() -> None:
        while not finished.wait(_SECONDS_BETWEEN_SAMPLES):
            _sample_main_memory()

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def peak_memory() -> dict[str, int]:
    """Returns the most bytes in use since the current stage began: `main`, and `gpu` if it uses one."""
    return {"main": _sample_main_memory()} | ({"gpu": torch.cuda.max_memory_allocated()} if gpus() else {})


def _sample_main_memory() -> int:
    global _peak_main_bytes
    _peak_main_bytes = max(_peak_main_bytes, psutil.Process().memory_info().rss)
    return _peak_main_bytes


@contextmanager
def torch_stream(seed: int, *names: str | int) -> Iterator[None]:
    """Seeds torch's global generators with one named stream of a seed, and restores them afterwards."""
    with torch.random.fork_rng(devices=range(gpus())):
        # `torch.manual_seed` is many times slower, since it stores a stack trace for each unused device.
        torch.default_generator.manual_seed(number := stream_seed(seed, *names))
        if gpus():
            torch.cuda.manual_seed_all(number)
        yield


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu_fact("model name") or platform.machine(),
        "gpu": torch.cuda.get_device_name() if gpus() else None,
        "threads": torch.get_num_threads(),
    }


@cache
def libraries() -> dict[str, str]:
    """Returns the versions of Python, gcdbench and the main libraries, and gcdbench's commit if known."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    return versions | ({"gcdbench_commit": commit} if (commit := package_commit()) else {})


def _cpu_fact(name: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")

"""The device, its precision and its threads, and what a record says of them."""

import os
import platform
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
from gcdbench.engine.resources import Node, Resources

_LIBRARIES = ("gcdbench", "torch", "timm", "numpy", "pillow", "scikit-learn", "scipy")
_gpu_share = 1.0
_BANKS_SHARE = 0.5
"""Of a trial's GPU memory. The rest is for the model and its activations."""
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device() -> torch.device:
    return torch.device("cuda" if gpus() else "cpu")


def gpus() -> int:
    return torch.cuda.device_count() if _gpu_share and torch.cuda.is_available() else 0


def upload(values: Tensor) -> Tensor:
    """To the device. A copy from unpinned memory would wait for all the work that a GPU has queued."""
    return values.pin_memory().to(device(), non_blocking=True) if gpus() else values


def room_for_a_bank() -> int:
    """In bytes of GPU memory, so that the trials that share a GPU all fit."""
    if not gpus():
        return 0
    torch.cuda.empty_cache()  # what an earlier trial of this process left
    free, total = torch.cuda.mem_get_info()
    return int(_BANKS_SHARE * min(free, _gpu_share * total))


def cpus() -> int:
    """Those that this process may use, which in a container or a batch job are not all of the machine's."""
    return cpu_count()


def memory() -> int:
    """In bytes, within the limit of a container or a SLURM job."""
    limits = [psutil.virtual_memory().total, 2**20 * int(os.environ.get("SLURM_MEM_PER_NODE") or 0)]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(filter(None, limits))


def this_node() -> Node:
    """Emulated bf16 is far slower than float32, so only native support counts."""
    return Node(
        name="this machine",
        cpus=cpus(),
        gpus=gpus(),
        memory=memory(),
        cpu_bf16=bool({"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split())),
        gpu_bf16=gpus() > 0 and torch.cuda.is_bf16_supported(including_emulation=False),
    )


def best_precision(resources: Resources | None = None) -> Precision:
    return "bf16" if (resources or Resources([this_node()])).has_bf16 else "float32"


def autocast(precision: Precision) -> AbstractContextManager[Any]:
    return torch.autocast(device().type, torch.bfloat16, enabled=precision == "bf16")


@contextmanager
def using(threads: int, *, gpu: float) -> Iterator[None]:
    """`gpu` is the trial's share of one. Ray hides no GPU from a trial that asked for none."""
    global _gpu_share
    before = torch.get_num_threads(), _gpu_share
    torch.set_num_threads(threads)
    _gpu_share = gpu
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        _gpu_share = before[1]


@contextmanager
def torch_stream(seed: int, *names: str | int) -> Iterator[None]:
    """Make torch's global generators one named stream of a seed, and restore them afterwards."""
    with torch.random.fork_rng(devices=range(gpus())):
        torch.manual_seed(stream_seed(seed, *names))
        yield


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu_fact("model name") or platform.machine(),
        "gpu": torch.cuda.get_device_name() if gpus() else None,
        "threads": torch.get_num_threads(),
    }


@cache
def libraries() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _cpu_fact(name: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")

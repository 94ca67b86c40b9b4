"""Describes this machine for the planner, and its libraries and peak memory for a record."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from joblib import cpu_count

from gcdbench.config.spec import Precision
from gcdbench.engine import nvidia
from gcdbench.engine.hardware import gpus, may_use_a_gpu
from gcdbench.engine.provenance import package_commit
from gcdbench.engine.resources import Node, Resources

_LIBRARIES = ("gcdbench", "torch", "timm", "numpy", "pillow", "scikit-learn", "scipy")
_peak_main_bytes = 0
_SECONDS_BETWEEN_SAMPLES = 0.05
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
    cards, fault = nvidia.probe() if may_use_a_gpu() else nvidia.Probe()
    return Node(
        name="this machine",
        cpus=cpus(),
        gpus=gpus(),
        memory=memory(),
        cpu_bf16=bool({"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split())),
        gpu_bf16=all(card.bf16 for card in cards)
        if cards
        else gpus() > 0 and torch.cuda.is_bf16_supported(including_emulation=False),  # another maker's GPU
        gpu_name=" and ".join(dict.fromkeys(names)),
        gpu_memory=min((card.memory for card in cards), default=0),
        gpu_fault=fault,
    )


def best_precision(resources: Resources | None = None) -> Precision:
    return "bf16" if (resources or Resources([this_node()])).has_bf16 else "float32"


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

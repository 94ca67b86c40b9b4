"""The device, its precision and its threads, and what a record says of them."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count

from gcdbench.keys import stream_seed
from gcdbench.spec import Precision

_LIBRARIES = ("gcdbench", "torch", "timm", "numpy", "pillow", "scikit-learn", "scipy")
_MOST_TRIALS_AT_ONCE = 8


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def cpus() -> int:
    """Those that this process may use, which in a container or a batch job are not all of the machine's."""
    return cpu_count()


def default_cpus_per_trial() -> int:
    """Depends on the machine and never on the work left, since the number of threads changes rounding."""
    return max(1, cpus() // (gpus() or _MOST_TRIALS_AT_ONCE))


@cache
def best_precision() -> Precision:
    """Emulated bf16 is far slower than float32, so only native support counts."""
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool({"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split()))
    return "bf16" if native else "float32"


def autocast(precision: Precision) -> AbstractContextManager[Any]:
    return torch.autocast(device().type, torch.bfloat16, enabled=precision == "bf16")


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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

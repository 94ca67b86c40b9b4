"""The peak memory of some work, and where its time goes."""

import ctypes
import gc
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from gcdbench.engine import hardware

_OPERATIONS_SHOWN = 5


@contextmanager
def peak_memory() -> Iterator[Callable[[], float]]:
    """In GB above the start: this process's tensors on a GPU, and else main memory.

    That is exact for this process on Linux, and sampled for its children and elsewhere.
    """
    gc.collect()
    if hardware.gpus():
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield lambda: (torch.cuda.max_memory_allocated() - start) / 1e9
        return
    status, exact = Path("/proc/self/status"), False
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse what earlier work freed, unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
        exact = True
    samples, finished = [_resident()], threading.Event()

    def sample() -> None:
        while not finished.wait(0.2):
            samples.append(_resident())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield lambda: (max(samples) - samples[0]) / 1e9
    finally:
        finished.set()
        if exact:
            samples.append(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]))


def _resident() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def profile(work: Callable[[], Any]) -> dict[str, Any]:
    """The GFLOP of its matrix products, fused attention apart, and its longest operations' shares."""
    with torch.profiler.profile(with_flops=True) as profiler, torch.profiler.record_function("outside torch"):
        work()
    seconds, flops = Counter[str](), 0
    for event in profiler.key_averages():
        if event.device_type != torch.autograd.DeviceType.CPU:
            continue  # a kernel's time also counts for the operation that launched it
        is_product = event.key in ("aten::mm", "aten::addmm", "aten::addmm_", "aten::conv2d")
        seconds["dense products" if is_product else event.key] += (
            event.self_device_time_total if hardware.gpus() else event.self_cpu_time_total
        )
        flops += event.flops if is_product or event.key == "aten::bmm" else 0
    shares = {name: round(time / seconds.total(), 2) for name, time in seconds.most_common(_OPERATIONS_SHOWN)}
    return {"gflop": round(flops / 1e9, 1), "seconds": round(seconds.total() / 1e6, 3), "shares": shares}

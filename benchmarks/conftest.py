"""Times each piece of work with its peak memory, and ends with the ratios."""

import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch

from gcdbench.engine import hardware
from ratios import Measured, ratios

Measure = Callable[..., Any]
_measured: dict[str, Measured] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--json", default="results/benchmarks.json", help="where the ratios are written")


@pytest.fixture(scope="session", autouse=True)
def _on_all_cpus(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch, hardware.using(hardware.cpus(), gpu=False):
        patch.setenv("GCDBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture
def measure(benchmark: Any) -> Measure:
    """Memory is what this process and its children hold at the peak, above what was held at the start."""

    def resident() -> int:
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            try:
                total += process.memory_info().rss
            except psutil.Error:
                continue
        return total

    def run(name: str, work: Callable[[], Any], *, rounds: int = 1, per: int = 1) -> Any:
        samples, finished = [resident()], threading.Event()

        def sample() -> None:
            while not finished.wait(0.2):
                samples.append(resident())

        threading.Thread(target=sample, daemon=True).start()
        try:
            result = benchmark.pedantic(work, rounds=rounds, warmup_rounds=rounds > 1)
        finally:
            finished.set()
        _measured[name] = Measured(benchmark.stats["median"] / per, (max(samples) - samples[0]) / 1e9)
        return result

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    found = ratios(_measured)
    for name, each in _measured.items():
        terminalreporter.line(f"{name:32} {each.seconds:10.4g} s {each.gigabytes:7.2f} GB")
    for each in found:
        verdict = "met" if each["met"] else "MISSED"
        terminalreporter.line(f"{each['work']:48} {each['ratio']:8.2f}   target {each['target']:8} {verdict}")
    path = Path(config.getoption("--json"))
    path.parent.mkdir(parents=True, exist_ok=True)
    machine = hardware.describe() | {"threads": hardware.cpus(), "gpu": None, "torch": torch.__version__}
    content = {"format": 1, "hardware": machine, "measured": {n: m._asdict() for n, m in _measured.items()}}
    path.write_text(json.dumps(content | {"ratios": found}, indent=1) + "\n")

"""Times each piece of work with its peak memory, and ends with the ratios."""

import json
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file

import meter
from gcdbench.components.backbones.pretrained import skeleton
from gcdbench.core import registry
from gcdbench.engine import hardware, host
from ratios import Measured, ratios

Measure = Callable[..., Any]
Weights = Callable[[str, int], str | None]
_measured: dict[str, Measured] = {}
_profiles: dict[str, dict[str, Any]] = {}
_machine: dict[str, Any] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--json", default="results/benchmarks.json", help="where the ratios are written")
    parser.addoption("--gpu", action="store_true", help="measure on the GPU")
    parser.addoption("--random-weights", action="store_true", help="measure without a download")
    parser.addoption("--turns", type=int, default=3, help="how often the sides of a comparison take turns")
    parser.addoption("--profile", action="store_true", help="run our steps once more, under torch's profiler")


@pytest.fixture(scope="session", autouse=True)
def _on_the_whole_machine(
    tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config
) -> Iterator[None]:
    on_gpu = pytestconfig.getoption("--gpu")
    if on_gpu and not torch.cuda.is_available():
        pytest.exit("--gpu: torch sees no GPU. Leave it out.", returncode=2)
    with pytest.MonkeyPatch.context() as patch, hardware.using(host.cpus(), gpu=on_gpu):
        patch.setenv("GCDBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        if not on_gpu:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        _machine.update(host.describe(), precision=host.best_precision(), torch=torch.__version__)
        yield


@pytest.fixture(scope="session")
def weights(tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> Weights:
    """Gives `backbone.weights` for a backbone and an image size. None stands for the published weights."""

    @cache
    def of(backbone: str, size: int) -> str | None:
        if not pytestconfig.getoption("--random-weights"):
            return None
        path = str(tmp_path_factory.mktemp("weights") / "random.safetensors")
        save_file(skeleton(registry.get("backbone", backbone).timm_name, size, "cpu").state_dict(), path)
        return path

    return of


def _finished(work: Callable[[], Any]) -> Any:
    result = work()
    if hardware.gpus():
        torch.cuda.synchronize()
    return result


@pytest.fixture
def measure(benchmark: Any) -> Measure:
    def run(name: str, work: Callable[[], Any], *, rounds: int = 1, per: int = 1) -> Any:
        with meter.peak_memory() as gigabytes:
            result = benchmark.pedantic(_finished, [work], rounds=rounds, warmup_rounds=rounds > 1)
        _measured[name] = Measured(benchmark.stats["median"] / per, gigabytes())
        return result

    return run


@pytest.fixture
def measure_in_turns(pytestconfig: pytest.Config) -> Measure:
    """A shared machine's speed drifts, so the sides of a ratio take turns, and each turn gives one ratio.

    Each piece of work returns the number of units, such as steps, by which its time is divided. A turn starts
    with all freed memory given back, so those in `warmed` first run once untimed, to fetch theirs.
    """

    def run(
        works: Mapping[str, Callable[[], int]], warmed: Collection[str] = (), profiled: Collection[str] = ()
    ) -> None:
        seconds, peaks = {name: list[float]() for name in works}, dict.fromkeys(works, 0.0)
        for _ in range(pytestconfig.getoption("--turns")):
            for name, work in works.items():
                with meter.peak_memory() as gigabytes:
                    if name in warmed:
                        _finished(work)
                    start = time.perf_counter()
                    units = _finished(work)
                    seconds[name].append((time.perf_counter() - start) / units)
                peaks[name] = max(peaks[name], gigabytes())
        for name, turns in seconds.items():
            _measured[name] = Measured(statistics.median(turns), peaks[name], turns)
        for name in profiled if pytestconfig.getoption("--profile") else ():
            _profiles[name] = meter.profile(partial(_finished, works[name]))

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    found = ratios(_measured, on_gpu=config.getoption("--gpu"))
    for name, each in _measured.items():
        terminalreporter.line(f"{name:48} {each.seconds:10.4g} s {each.gigabytes:7.2f} GB")
    for name, profile in _profiles.items():
        terminalreporter.line(f"{name}: {profile}")
    for each in found:
        verdict = "met" if each["met"] else "MISSED"
        spread = "   ({:.2f} to {:.2f})".format(*each["range"]) if "range" in each else ""
        terminalreporter.line(
            f"{each['work']:48} {each['ratio']:8.2f}   target {each['target']:8} {verdict}{spread}"
        )
    path = Path(config.getoption("--json"))
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"format": 1, "hardware": _machine, "measured": {n: m._asdict() for n, m in _measured.items()}}
    path.write_text(json.dumps(content | {"ratios": found, "profiles": _profiles}, indent=1) + "\n")

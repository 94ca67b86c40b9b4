"""Prepares batches while the step before them runs."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from gcdbench.engine import hardware

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def in_workers(compute: Callable[[_In], _Out], items: Sequence[_In]) -> Iterator[_Out]:
    """Equals `map`, with one `DataLoader` worker for each of the trial's threads. It is for decoding images.

    The workers are forked, so that they have the plugins that this process has loaded.
    """
    workers = min(torch.get_num_threads(), len(items))
    if workers < 2 or "fork" not in multiprocessing.get_all_start_methods():
        yield from map(compute, items)
        return
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads, and of the cores' number
        loader = DataLoader(
            _Results(compute, items),
            batch_size=None,
            num_workers=workers,
            collate_fn=lambda result: result,  # tensors would need shared memory, which containers lack
            multiprocessing_context="fork",
            generator=torch.Generator(),  # it would otherwise draw from the run's generator
        )
        results = iter(loader)
    for item, result in zip(items, results, strict=True):
        # A worker's exception would arrive as text, so what failed there is repeated here.
        yield compute(item) if result is None else result


class _Results(Dataset[Any]):
    def __init__(self, compute: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.compute, self.items = compute, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        with suppress(Exception, SystemExit):
            return self.compute(self.items[index])
        return None


def in_a_thread(read: Callable[[_In], _Out], items: Sequence[_In]) -> Iterator[_Out]:
    """Equals `map`, and reads one item ahead for a GPU. On a CPU that would take a core from the step."""
    if not hardware.gpus() or len(items) < 2:
        yield from map(read, items)
        return
    # Each new thread starts on GPU 0, whichever the caller chose with `torch.cuda.set_device`.
    gpu = torch.cuda.current_device()
    with ThreadPoolExecutor(1, initializer=lambda: torch.cuda.set_device(gpu) if gpu else None) as reader:
        coming = reader.submit(read, items[0])
        for item in items[1:]:
            ready, coming = coming, reader.submit(read, item)
            yield ready.result()
        yield coming.result()

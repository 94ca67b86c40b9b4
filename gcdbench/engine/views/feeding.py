"""Moves stored rows and batches to the device, without making a GPU wait or filling main memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gcdbench.engine import hardware
from gcdbench.engine.views import arrays
from gcdbench.engine.views.arrays import ArrayStage

_T = TypeVar("_T")
_CACHED_BYTES = 2**21
"""Rows are read and converted to float32 in pieces of this size, which stay in a core's cache."""
_on_gpu: "WeakKeyDictionary[ArrayReader, Tensor | None]" = WeakKeyDictionary()
"""The GPU's copy of the arrays of each reader in use, or None if they did not fit."""


class ArrayReader:
    """Reads finished arrays of one shape. They are copied to the GPU if they fit, and else read from disk."""

    def __init__(self, stages: Mapping[str, ArrayStage]) -> None:
        self.stages = stages
        self._places = {key: place for place, key in enumerate(stages)}
        self._count, *self._row_shape = next(iter(stages.values())).shape
        self._bytes = sum(stage.bytes_needed for stage in stages.values())

    def take(self, picks: Sequence[tuple[str, int]]) -> Tensor:
        """Returns one row for each pair of an array's key and a row number, as float32 on the device."""
        if self not in _on_gpu:
            _on_gpu[self] = self._upload()
        if (resident := _on_gpu[self]) is not None:
            rows = torch.tensor([self._places[key] * self._count + row for key, row in picks])
            return resident[hardware.upload(rows)].float()
        if hardware.gpus():
            return hardware.upload(self._read(picks)).float()
        taken = torch.empty(len(picks), *self._row_shape)
        at_once = max(1, _CACHED_BYTES // (2 * taken[0].numel()))
        for start in range(0, len(picks), at_once):
            taken[start : start + at_once] = self._read(picks[start : start + at_once])
        return taken

    def _upload(self) -> Tensor | None:
        if self._bytes > hardware.room_for_a_bank():
            return None
        shape = (len(self.stages), self._count, *self._row_shape)
        resident = torch.empty(shape, dtype=torch.float16, device=hardware.device())
        for key, place in self._places.items():
            for rows in arrays.chunks(self._count):
                resident[place, rows[0] : rows[-1] + 1] = self._read([(key, row) for row in rows])
        return resident.flatten(0, 1)

    def _read(self, picks: Sequence[tuple[str, int]]) -> Tensor:
        values = torch.empty(
            len(picks), *self._row_shape, dtype=torch.float16, pin_memory=hardware.gpus() > 0
        )
        by_array: defaultdict[str, list[Any]] = defaultdict(list)
        for (key, row), target in zip(picks, np.asarray(values), strict=True):
            by_array[key].append((row, target))
        for key, targets in by_array.items():  # opening a file is slow on a network disk
            self.stages[key].read_rows(targets)
        return values


def release() -> bool:
    """Frees the GPU's copies of all arrays, and returns whether there was one."""
    any_resident = any(copy is not None for copy in _on_gpu.values())
    _on_gpu.clear()
    return any_resident


def prefetched(items: Iterator[_T]) -> Iterator[_T]:
    """Yields the same items, while a thread prepares the next one."""
    # Each new thread starts on GPU 0, whichever the caller chose with `torch.cuda.set_device`.
    gpu = torch.cuda.current_device() if hardware.gpus() else 0
    with ThreadPoolExecutor(1, initializer=lambda: torch.cuda.set_device(gpu) if gpu else None) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item

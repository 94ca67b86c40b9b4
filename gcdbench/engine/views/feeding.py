"""Gets stored rows and batches to the device, without making a GPU wait or holding a bank in main memory."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gcdbench.engine import hardware
from gcdbench.engine.views import arrays
from gcdbench.engine.views.arrays import ArrayStage

_T = TypeVar("_T")
_CACHED_BYTES = 2**21
"""What a core's cache holds between reading rows and widening them."""


class ArrayReader:
    """Finished arrays of one shape. They move to the GPU if they fit, and are read from disk if not."""

    def __init__(self, stages: Mapping[str, ArrayStage]) -> None:
        self.stages = stages
        self._places = {key: place for place, key in enumerate(stages)}
        self._count, *self._row_shape = next(iter(stages.values())).shape
        self._bytes = sum(stage.bytes_needed for stage in stages.values())

    def take(self, picks: Sequence[tuple[str, int]]) -> Tensor:
        """A row for each pick of an array and a row number, as float32 on the device."""
        if self._resident is not None:
            rows = torch.tensor([self._places[key] * self._count + row for key, row in picks])
            return self._resident[hardware.upload(rows)].float()
        if hardware.gpus():
            return hardware.upload(self._read(picks)).float()
        taken = torch.empty(len(picks), *self._row_shape)
        at_once = max(1, _CACHED_BYTES // (2 * taken[0].numel()))
        for start in range(0, len(picks), at_once):
            taken[start : start + at_once] = self._read(picks[start : start + at_once])
        return taken

    @cached_property
    def _resident(self) -> Tensor | None:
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
        for (key, row), target in zip(picks, np.asarray(values), strict=True):
            self.stages[key].read_row(row, target)
        return values


def prefetched(items: Iterator[_T]) -> Iterator[_T]:
    """The same items. A thread makes the next while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item

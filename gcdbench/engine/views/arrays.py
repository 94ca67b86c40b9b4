"""Stages whose result is one large float16 array. It is kept on the GPU if it fits, and else in a file."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from io import BufferedRandom, BytesIO, FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.core.errors import TrainingError
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import Checkpoints, State
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.views import resident
from gcdbench.engine.views.ahead import in_a_thread
from gcdbench.store.integrity import stamp
from gcdbench.store.records import CacheRecord

Rows = NDArray[np.int64]
_ROWS_AT_ONCE = 64
_CACHED_BYTES = 2**21
"""A CPU reads rows and converts them to float32 in pieces of this size, which stay in a core's cache."""


def chunks(count: int, first: int = 0) -> Iterator[Rows]:
    """Yields the row numbers from `first` up to `count`, a batch at a time."""
    for start in range(first, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


class ArrayStage(Stage, ABC):
    """A cached stage that has one row for each image. Its file is a `.npy`.

    Rows are kept as float16, which has three more bits of precision than bf16.
    """

    stored_as = CacheRecord

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path, self.shape = path, shape
        self.result, self.files = path.with_suffix(".json"), [path]
        self.bytes_needed = 2 * math.prod(shape)

    @property
    @abstractmethod
    def about(self) -> str:
        """Its description in the cache's listing."""

    @abstractmethod
    def compute(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        """Yields the values of each batch of rows."""

    def provide(self, progress: Progress) -> None:
        """Puts the array on the GPU if it fits, where it then stays and needs no file."""
        if resident.get(self.key) is not None:
            return
        if not resident.make_room(self.bytes_needed):
            return self.ensure(progress)
        batches = list(chunks(self.shape[0]))
        if self.state() == "done":
            values: Iterator[Tensor] = map(self.read_rows, batches)
        else:
            for need in self.needs:
                need.provide(progress)
            values = self._checked(batches)
        array = torch.empty(self.shape, dtype=torch.float16, device=hardware.device())
        for rows, own in zip(batches, values, strict=True):
            array[rows[0] : rows[-1] + 1] = own
        resident.keep(self.key, array, on_the_card=True)

    def read_rows(self, rows: Rows) -> Tensor:
        """Reads some rows from the file, into main memory.

        It uses no memory map, because every page that it touched would count towards the process's memory.
        """
        with self.path.open("rb", buffering=0) as file:
            return self._read(file, rows)

    def _read(self, file: FileIO, rows: Rows) -> Tensor:
        values = torch.empty(len(rows), *self.shape[1:], dtype=torch.float16, pin_memory=hardware.gpus() > 0)
        for row, target in zip(rows, values.numpy(), strict=True):
            file.seek(len(self._header) + row * target.nbytes)
            if file.readinto(target.data) != target.nbytes:
                raise TrainingError(f"{self.path} was cut short while in use. Call the command again.")
        return values

    def read_into(self, batch: Tensor, rows: Rows, places: Rows) -> None:
        """Reads some rows from the file into their places in a float32 batch in main memory."""
        at_once = max(1, _CACHED_BYTES * self.shape[0] // self.bytes_needed)
        with self.path.open("rb", buffering=0) as file:  # opening a file is slow on a network disk
            for first in range(0, len(rows), at_once):
                values = self._read(file, rows[first : first + at_once])
                for place, own in zip(places[first:].tolist(), values, strict=False):
                    batch[place] = own

    def _checked(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        for values in self.compute(batches) if batches else ():
            if not (values := values.half()).isfinite().all():
                raise TrainingError(
                    "The backbone's tokens do not fit in 16 bits. Use `training.views: live`."
                )
            yield values

    @cached_property
    def _header(self) -> bytes:
        header = BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f2", "fortran_order": False, "shape": self.shape}
        )
        return header.getvalue()

    def make(self, progress: Progress) -> None:
        """Computes and stores every row, starting where an earlier process stopped, and then the record."""
        checkpoints, count = Checkpoints(self.checkpoint, self.key), self.shape[0]
        self.path.touch()
        with self.path.open("rb+") as file:
            done, digest = self._resume(file, checkpoints, progress)

            def state() -> State:
                _flush(file)
                return {"rows": done, "bytes": file.tell(), "sha256": digest.hexdigest()}

            for values in self._checked(list(chunks(count, done))):
                file.write(content := values.cpu().numpy().tobytes())
                digest.update(content)
                done += len(values)
                checkpoints.save_if_due(state)
                progress(done / count)
            _flush(file)
        files = {self.path.name: stamp(self.path, digest.hexdigest())}
        CacheRecord(files=files, about=self.about, seconds=checkpoints.seconds).write(self.result)

    def _resume(self, file: BufferedRandom, checkpoints: Checkpoints, progress: Progress) -> tuple[int, Any]:
        """Returns the number of rows that are already stored, and the hash of the file up to there."""
        if saved := checkpoints.load(progress):
            file.truncate(saved["bytes"])
            digest = hashlib.file_digest(file, "sha256")
            if digest.hexdigest() == saved["sha256"]:
                progress(saved["rows"] / self.shape[0], note=f"resumed after {saved['rows']} images")
                return saved["rows"], digest
            checkpoints.discard(progress)
        file.truncate(file.seek(0))
        file.write(self._header)
        return 0, hashlib.sha256(self._header)


class Part(NamedTuple):
    """Some rows of an array, with their places in a batch."""

    array: ArrayStage
    rows: Rows
    places: Rows


def read_batches(batches: Sequence[Sequence[Part]]) -> Iterator[Tensor]:
    """Yields each batch as float32 on the device."""

    def from_files(parts: Sequence[Part]) -> list[Tensor | None]:
        return [array.read_rows(rows) if is_uploaded(array) else None for array, rows, _ in parts]

    def is_uploaded(array: ArrayStage) -> bool:
        return hardware.gpus() > 0 and resident.get(array.key) is None

    any_file = any(is_uploaded(part.array) for parts in batches for part in parts)
    for parts, fetched in zip(batches, (in_a_thread if any_file else map)(from_files, batches), strict=True):
        sizes = [len(part.rows) for part in parts]
        batch = torch.empty(sum(sizes), *parts[0].array.shape[1:], device=hardware.device())
        numbers = hardware.upload(torch.from_numpy(np.hstack([[part.rows, part.places] for part in parts])))
        for part, values, (rows, places) in zip(parts, fetched, numbers.split(sizes, dim=1), strict=True):
            if values is not None:
                batch[places] = hardware.upload(values).float()
            elif (array := resident.get(part.array.key)) is not None:
                batch[places] = array[rows].float()
            else:
                part.array.read_into(batch, part.rows, part.places)
        yield batch


def _flush(file: BufferedRandom) -> None:
    file.flush()
    os.fsync(file.fileno())

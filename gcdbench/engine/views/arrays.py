"""Stages whose result is one large float16 array, which is written and read a few rows at a time."""

import hashlib
import math
import os
from abc import ABC
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from io import BufferedRandom, BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.core.errors import TrainingError
from gcdbench.engine.checkpoints import Checkpoints, State
from gcdbench.engine.stage import Progress, Stage
from gcdbench.store.integrity import stamp
from gcdbench.store.records import CacheRecord

Rows = NDArray[np.int64]
_ROWS_AT_ONCE = 64


def chunks(count: int, first: int = 0) -> Iterator[Rows]:
    """Yields the row numbers from `first` up to `count`, a batch at a time."""
    for start in range(first, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


class ArrayStage(Stage, ABC):
    """A cached stage that stores one row for each image in a `.npy` file."""

    stored_as = CacheRecord

    def __init__(self, key: str, path: Path, shape: tuple[int, ...]) -> None:
        self.key, self.path, self.shape = key, path, shape
        self.result, self.files = path.with_suffix(".json"), [path]
        self.bytes_needed = 2 * math.prod(shape)

    def read_rows(self, targets: Iterable[tuple[int, NDArray[np.float16]]]) -> None:
        """Reads each numbered row into its target array.

        It uses no memory map, because every page that it touched would count towards the process's memory.
        """
        with self.path.open("rb", buffering=0) as file:
            for row, target in targets:
                file.seek(len(self._header) + row * target.nbytes)
                if file.readinto(target.data) != target.nbytes:
                    raise TrainingError(f"{self.path} was cut short while in use. Call the command again.")

    @cached_property
    def _header(self) -> bytes:
        header = BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f2", "fortran_order": False, "shape": self.shape}
        )
        return header.getvalue()

    def write_rows(self, compute: Callable[[Rows], Tensor], about: str, progress: Progress) -> None:
        """Computes and stores every row, starting where an earlier process stopped, and then the record.

        Rows are stored as float16, which has three more bits of precision than bf16.
        """
        checkpoints, count = Checkpoints(self.checkpoint, self.key), self.shape[0]
        self.path.touch()
        with self.path.open("rb+") as file:
            done, digest = self._resume(file, checkpoints, progress)

            def state() -> State:
                _flush(file)
                return {"rows": done, "bytes": file.tell(), "sha256": digest.hexdigest()}

            for rows in chunks(count, done):
                values = compute(rows).half().cpu()
                if not values.isfinite().all():
                    raise TrainingError(
                        "The backbone's tokens do not fit in 16 bits. Use `training.views: live`."
                    )
                file.write(content := values.numpy().tobytes())
                digest.update(content)
                done += len(rows)
                checkpoints.save_if_due(state)
                progress(done / count)
            _flush(file)
        files = {self.path.name: stamp(self.path, digest.hexdigest())}
        CacheRecord(files=files, about=about, seconds=checkpoints.seconds).write(self.result)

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


def _flush(file: BufferedRandom) -> None:
    file.flush()
    os.fsync(file.fileno())

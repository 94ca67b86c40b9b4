"""Stages whose result is one large array. It is 16-bit, and written and read a few rows at a time."""

import hashlib
import math
import os
from abc import ABC
from collections.abc import Callable, Iterator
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
    for start in range(first, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


class ArrayStage(Stage, ABC):
    def __init__(self, key: str, path: Path, shape: tuple[int, ...]) -> None:
        self.key, self.path, self.shape = key, path, shape
        self.result, self.files = path.with_suffix(".json"), [path]
        self.bytes_needed = 2 * math.prod(shape)

    def read_row(self, row: int, target: NDArray[np.float16]) -> None:
        """Not through a memory map, whose pages would count towards the process as it met them."""
        with self.path.open("rb", buffering=0) as file:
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
        """As float16, which keeps three more bits than bf16. Goes on where an earlier process stopped."""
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
        CacheRecord(files={self.path.name: stamp(self.path, digest.hexdigest())}, about=about).write(
            self.result
        )

    def _resume(self, file: BufferedRandom, checkpoints: Checkpoints, progress: Progress) -> tuple[int, Any]:
        """The rows that are there, and the hash of the file so far."""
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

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
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import Checkpoints, State
from gcdbench.engine.stage import Progress, Stage
from gcdbench.errors import TrainingError
from gcdbench.integrity import stamp
from gcdbench.records import CacheRecord

Rows = NDArray[np.int64]
_ROWS_AT_ONCE = 64


def chunks(count: int, first: int = 0) -> Iterator[Rows]:
    for start in range(first, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


def to_device(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values).to(hardware.device()).float()


class ArrayStage(Stage, ABC):
    def __init__(self, key: str, path: Path, shape: tuple[int, ...]) -> None:
        self.key, self.path, self.shape = key, path, shape
        self.result, self.files = path.with_suffix(".json"), [path]
        self.bytes_needed = 2 * math.prod(shape)

    @cached_property
    def rows(self) -> NDArray[Any]:
        return np.load(self.path, mmap_mode="r", allow_pickle=False)

    def write_rows(self, compute: Callable[[Rows], Tensor], about: str, progress: Progress) -> None:
        """As float16, which keeps three more bits than bf16. Goes on where an earlier process stopped."""
        checkpoints, count = Checkpoints(self.checkpoint, self.key), self.shape[0]
        if not self.checkpoint.exists():
            self.path.unlink(missing_ok=True)  # a reader that has it mapped must not see it shrink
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
        header = BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f2", "fortran_order": False, "shape": self.shape}
        )
        file.truncate(file.seek(0))
        file.write(header.getvalue())
        return 0, hashlib.sha256(header.getvalue())


def _flush(file: BufferedRandom) -> None:
    file.flush()
    os.fsync(file.fileno())

"""Arrays on disk. Banks are 16-bit, and written and read a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

from gcdbench.engine import hardware
from gcdbench.engine.stage import Progress
from gcdbench.errors import TrainingError
from gcdbench.files import atomic

Rows = NDArray[np.int64]
_ROWS_AT_ONCE = 64


def chunks(count: int) -> Iterator[Rows]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


def size_in_bytes(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def write_rows(
    path: Path, shape: tuple[int, ...], compute: Callable[[Rows], Tensor], progress: Progress
) -> None:
    """Store as float16, which keeps three more bits than bf16."""
    with atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": shape})
        for rows in chunks(shape[0]):
            values = compute(rows).half().cpu()
            if not values.isfinite().all():
                raise TrainingError("The backbone's tokens do not fit in 16 bits, so they cannot be stored.")
            file.write(values.numpy().tobytes())
            progress((rows[-1] + 1) / shape[0])


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        save_file({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, partial)


def open_rows(path: Path) -> NDArray[Any]:
    return np.load(path, mmap_mode="r", allow_pickle=False)


def to_device(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values).to(hardware.device()).float()

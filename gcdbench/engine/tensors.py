"""Writes tensors to a safetensors file atomically."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from gcdbench.core.files import atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: dict[str, str] | None = None) -> None:
    content = save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, header)
    with atomic(path) as partial:
        partial.write_bytes(content)  # the library's own writer would hide a full disk in an error of its own

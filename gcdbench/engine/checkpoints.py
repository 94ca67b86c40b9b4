"""Checkpoints of unfinished stages. Each is a safetensors file with JSON in its header, and no pickle.

Random generators are not stored. Checkpoints are saved between epochs, and each epoch seeds its own.
"""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gcdbench.engine import group
from gcdbench.engine.stage import Progress
from gcdbench.engine.tensors import save_tensors
from gcdbench.store.integrity import DAMAGED, set_aside
from gcdbench.store.records import require_known_format

FORMAT = 1
_LEAST_SECONDS_APART = 1.0
_WORK_PER_SAVING = 30
"""The next checkpoint is due after this many times what the last took, so saving takes about 3% at most."""

State = dict[str, Any]
"""Tensors and JSON values, nested in dicts and lists."""


class Checkpoints:
    """Saves and loads the checkpoint of the stage with the key `key`, and times the stage."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key
        self._started, self._earlier_seconds = group.seconds(), 0.0
        self._due = self._started + _LEAST_SECONDS_APART

    @property
    def seconds(self) -> float:
        """The time spent on the stage, including the time before the checkpoint that it resumed from."""
        return self._earlier_seconds + group.seconds() - self._started

    def save_if_due(self, state: Callable[[], State]) -> None:
        if group.seconds() >= self._due:
            self.save(state())

    def save(self, state: State) -> None:
        now, tensors = time.monotonic(), dict[str, Tensor]()
        text = json.dumps({"key": self.key, "seconds": self.seconds, "state": _packed(state, tensors)})
        save_tensors(
            self.path, tensors, {"format": str(FORMAT), "values": text, "sha256": _digest(text, tensors)}
        )
        self._due = group.seconds() + max(_LEAST_SECONDS_APART, _WORK_PER_SAVING * (time.monotonic() - now))

    def load(self, progress: Progress) -> State | None:
        """Returns the saved state, or None if there is no checkpoint or it is damaged."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                header = file.metadata()
                require_known_format(self.path, int(header["format"]), FORMAT)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            values = json.loads(header["values"])
            if header["sha256"] == _digest(header["values"], tensors) and values["key"] == self.key:
                self._earlier_seconds = values["seconds"]
                return _unpacked(values["state"], tensors)
        except (SafetensorError, KeyError, TypeError, ValueError):
            pass
        self.discard(progress)
        return None

    def discard(self, progress: Progress) -> None:
        set_aside(self.path)
        progress(
            0, note=f"{self.path} was damaged. It is set aside as *{DAMAGED}, and the stage starts again."
        )


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Moves a state's tensors into `tensors`. Dicts become pairs, since an optimiser's has integer keys."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().cpu()
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"pairs": [[key, _packed(each, tensors)] for key, each in value.items()]}
    return [_packed(each, tensors) for each in value] if isinstance(value, list | tuple) else value


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"pairs": pairs}:
            return {key: _unpacked(each, tensors) for key, each in pairs}
    return [_unpacked(each, tensors) for each in value] if isinstance(value, list) else value


def _digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

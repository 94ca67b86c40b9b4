"""Writes a training's history for TensorBoard."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gcdbench.store.records import SUBSETS


def scalars(entry: Mapping[str, Any]) -> dict[str, float]:
    """Flattens one epoch of the history into finite numbers, under names that every tracker accepts."""
    found: dict[str, float] = {}
    for name, value in entry.items():
        tag = f"accuracy/{name}" if name in SUBSETS else re.sub(r"[^\w./-]+", "_", name).rstrip("_")
        parts = (
            {f"{tag}/{n}": each for n, each in enumerate(value)} if isinstance(value, list) else {tag: value}
        )
        found |= {
            key: float(each)
            for key, each in parts.items()
            if isinstance(each, int | float) and math.isfinite(each)
        }
    return found


class Curves:
    """A TensorBoard log. It is rewritten from the history so far, so a resumed run shows each epoch once."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, Any]]) -> None:
        from tensorboardX import SummaryWriter

        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        # A full disk ends the writer's thread, and a bounded queue would then block the training for ever.
        self._writer = SummaryWriter(str(folder), max_queue=0)
        for entry in history:
            self.add(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        for tag, value in scalars(entry).items():
            if tag != "epoch":
                self._writer.add_scalar(tag, value, entry["epoch"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

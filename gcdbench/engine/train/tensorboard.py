"""A training's history in TensorBoard's format."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gcdbench.store.records import SUBSETS


def scalars(entry: Mapping[str, Any]) -> dict[str, float]:
    """An epoch of the history, under names that every tracker takes."""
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
    """Starts from the history so far, so that a resumed run shows each epoch once."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, Any]]) -> None:
        # SummaryWriter would write from a thread, where a full disk goes unnoticed.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._event = Event
        self._writer = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.0f}.gcdbench"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for entry in history:
            self.add(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=entry["epoch"])
        for tag, value in scalars(entry).items():
            if tag != "epoch":
                event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())
        self._writer.flush()

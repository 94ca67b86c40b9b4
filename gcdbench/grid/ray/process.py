"""What a trial's process takes over from the command that started it."""

import json
import os
import sys
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from gcdbench.core.errors import TrainingError
from gcdbench.core.startup import collect_garbage_rarely
from gcdbench.data import images
from gcdbench.grid.ray.launch import trial_environment
from gcdbench.grid.ray.shipping import Shipment


class TrialProcess(BaseModel, frozen=True):
    environment: dict[str, str]
    plugins: Shipment
    hashed_images: str
    """`images.hashed_files` as JSON. Ray unpacks this for each trial, which is quickest for one string."""

    @classmethod
    def like_this_one(cls, plugins: Shipment, *, local: bool) -> "TrialProcess":
        return cls(
            environment=trial_environment(local=local),
            plugins=plugins,
            hashed_images=json.dumps(images.hashed_files),
        )

    def prepare(self) -> None:
        """Sets up the process that calls it. It must come before torch is imported."""
        os.environ.update(self.environment)
        collect_garbage_rarely()
        self.plugins.unpack()
        _take_over_hashes(self.hashed_images)
        sys.breakpointhook = _refuse_breakpoint


@lru_cache(maxsize=1)  # a process runs many trials
def _take_over_hashes(text: str) -> None:
    images.hashed_files.update({path: images.HashedFile(*entry) for path, entry in json.loads(text).items()})


def _refuse_breakpoint(*arguments: Any, **options: Any) -> None:
    """Ray's own hook would open a port, and wait there unseen for a debugger."""
    raise TrainingError("It called breakpoint(), but a Ray trial has no terminal. Use `gcdbench run`.")

"""What a config asks for, set against what an output folder already has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gcdbench.config.spec import RunSpec
from gcdbench.grid.tasks import Task


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    hash: str
    label: str
    done: bool
    row: str
    training: str
    """The keys of its leaderboard row and of its training."""


@dataclass(frozen=True)
class Plan:
    out: Path
    runs: Sequence[PlannedRun]
    cache_bytes: int
    """What the missing banks and masks will take."""
    warnings: Sequence[str]
    tasks: Sequence[Task]
    inputs: Sequence[Path]
    """Some of the files that the tasks read. Like `tasks` and the next two, not public."""
    hashes: Sequence[str]
    """Of each spec that was asked for."""
    plugins: Mapping[str, str]
    """The digest of each plugin's code, by kind and name."""
    later_runs: int = 0
    """Under `select`, while `runs` are the candidates': about how many follow on the whole split."""

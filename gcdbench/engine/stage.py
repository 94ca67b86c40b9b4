"""A piece of work whose result is stored under a key, and so is done once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from gcdbench.files import remove_partials

VERSION = 2
"""Part of every key. Raise it when the engine or the primitive model would give another result."""

Progress = Callable[[float], None]
"""Told the finished share of some work."""


class Stage(ABC):
    kind: ClassVar[str]
    effort: ClassVar[float] = 1.0
    """Roughly its share of the time of the task that it is part of."""

    key: str
    result: Path
    """Written last and atomically, so the stage is done exactly when it exists."""
    needs: Sequence["Stage"] = ()
    bytes_needed: int = 0

    @property
    def leader(self) -> "Stage":
        """Short stages are scheduled in one task with the long one that they follow."""
        return self

    @abstractmethod
    def make(self, progress: Progress) -> None: ...

    def ensure(self, progress: Progress) -> None:
        """Make the result, unless it exists or another process is making it."""
        self.result.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.result.with_name(f".{self.result.name}.lock")):
            if not self.result.exists():
                remove_partials(self.result)
                self.make(progress)

    def missing(self, seen: set[str]) -> Iterator["Stage"]:
        """What is left to do for this stage, upstream first, apart from the keys in `seen`."""
        if self.key not in seen:
            seen.add(self.key)
            if not self.result.exists():
                for need in self.needs:
                    yield from need.missing(seen)
                yield self

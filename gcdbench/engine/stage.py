"""A piece of work whose result is stored under a key, and so is done once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal, Protocol

from gcdbench.core.errors import DamagedError
from gcdbench.core.files import remove_partials
from gcdbench.store.integrity import DAMAGED, lock_of, set_aside
from gcdbench.store.records import StageRecord, checkpoint_of

VERSION = 2
"""Part of every key. Raise it when the engine or the primitive model would give another result."""


class Progress(Protocol):
    def __call__(
        self, share: float, /, *, note: str = "", metrics: Mapping[str, float] | None = None
    ) -> None:
        """Told the finished share of some work, and at times something for the user or for a tracker."""


def unwatched(share: float, /, *, note: str = "", metrics: Mapping[str, float] | None = None) -> None:
    pass


class Stage(ABC):
    kind: ClassVar[str]
    effort: ClassVar[float] = 1.0
    """Roughly its share of the time of the task that it is part of."""
    stored_as: ClassVar[type[StageRecord]] = StageRecord

    key: str
    result: Path
    """A record, written last and atomically, with the digests of `files`."""
    files: Sequence[Path] = ()
    needs: Sequence["Stage"] = ()
    bytes_needed: int = 0

    @property
    def scheduled_with(self) -> "Stage":
        """Short stages are scheduled in one task with the long one that they follow."""
        return self

    @property
    def checkpoint(self) -> Path:
        return checkpoint_of(self.result)

    @abstractmethod
    def make(self, progress: Progress) -> None: ...

    def state(self) -> Literal["done", "missing", "damaged"]:
        try:
            (record := self.stored_as.read(self.result)).require_files(self.result.parent)
        except FileNotFoundError:
            return "missing"
        except DamagedError:
            return "damaged"
        return "done" if self.is_ours(record) else "damaged"

    def is_ours(self, record: StageRecord) -> bool:
        """A whole record may still have been copied into another's place."""
        return True

    def ensure(self, progress: Progress) -> None:
        """Make the result unless it is there, waiting for any other process that is making it."""
        if self.state() == "done":
            return
        for need in self.needs:  # a cache may have been pruned or damaged since the grid was planned
            need.ensure(progress)
        self.result.parent.mkdir(parents=True, exist_ok=True)
        with lock_of(self.result):
            if (state := self.state()) == "done":
                return
            if state == "damaged":
                for path in (self.result, *self.files):
                    set_aside(path)
                progress(
                    0,
                    note=f"{self.result} or its data was damaged: set aside as *{DAMAGED}, and made again.",
                )
            for path in (self.result, self.checkpoint, *self.files):
                remove_partials(path)
            self.make(progress)
            self.checkpoint.unlink(missing_ok=True)

    def missing(self, seen: set[str]) -> Iterator["Stage"]:
        """What is left to do for this stage, upstream first, apart from the keys in `seen`."""
        if self.key in seen:
            return
        seen.add(self.key)
        if self.state() != "done":
            for need in self.needs:
                yield from need.missing(seen)
            yield self

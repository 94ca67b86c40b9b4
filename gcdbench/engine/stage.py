"""The base class of stages: pieces of work whose results are stored under a key, and computed only once."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from gcdbench.core import registry
from gcdbench.core.errors import DamagedError
from gcdbench.core.files import remove_partials
from gcdbench.core.keys import key_of
from gcdbench.engine import group
from gcdbench.store.integrity import DAMAGED, lock_of, set_aside
from gcdbench.store.records import CacheRecord, StageRecord, checkpoint_of


class Progress(Protocol):
    def __call__(
        self, share: float, /, *, note: str = "", metrics: Mapping[str, float] | None = None
    ) -> None:
        """Reports the finished share of some work, with any note for the user and metrics for trackers."""


def unwatched(share: float, /, *, note: str = "", metrics: Mapping[str, float] | None = None) -> None:
    """A `Progress` that ignores the reports."""


class Stage(ABC):
    """One step on the way from a spec to its record.

    A stage object only describes its work, and lives as long as the grid. It must keep no model or tensor.
    """

    effort: ClassVar[float] = 1.0
    """Its rough duration relative to the other stages of its task, for the progress bar."""
    stored_as: ClassVar[type[StageRecord]] = StageRecord
    """The class of its record."""

    kind: str
    """A word for what it computes, such as `bank`. Stages of one kind share a progress bar."""
    key: str
    """A hash of everything that its result depends on."""
    code: Mapping[str, str]
    """The digests of the code that computes it and its needs, as `registry.code_of` gives them."""
    result: Path
    """Its record, which is written last and atomically, and holds the digests of `files`."""
    files: Sequence[Path] = ()
    needs: Sequence["Stage"] = ()
    """The stages whose results it reads."""
    bytes_needed: int = 0
    """The disk space that it takes in the cache."""
    output_bytes: int = 0
    """The disk space that it takes in the output folder."""

    def set_key(
        self, content: Any, components: Iterable[tuple[str, str]] = (), modules: Iterable[str] = ()
    ) -> None:
        """Derives `code` and `key`, once `needs` is set.

        Args:
            content: The settings and the data that the result depends on, in a form that JSON can hold.
            components: The kind and name of each component that computes it.
            modules: The modules that compute it, beyond the stage's own and what that imports.
        """
        self.code = registry.code_of([type(self).__module__, *modules], components)
        self.key = key_of([content, self.code, [need.key for need in self.needs]])
        for need in self.needs:
            self.code = {**self.code, **need.code}

    @property
    def scheduled_with(self) -> "Stage":
        """The main stage of its task. A short stage runs in the task of the long one that it follows."""
        return self

    @property
    def checkpoint(self) -> Path:
        return checkpoint_of(self.result)

    @abstractmethod
    def make(self, progress: Progress) -> None:
        """Computes the stage, and writes its files and then its record."""

    def state(self) -> Literal["done", "missing", "damaged"]:
        try:
            (record := self.stored_as.read(self.result)).require_files(self.result.parent)
        except FileNotFoundError:
            return "missing"
        except DamagedError:
            return "damaged"
        if not self.is_ours(record):
            return "damaged"
        is_outdated = record.made_from and self.made_from() not in ("", record.made_from)
        return "missing" if is_outdated else "done"

    def made_from(self) -> str:
        """Returns the digest of the stored outputs that it reads, or an empty string if there are none.

        A GPU does not repeat a training exactly, so one that is made again outdates what read it.
        """
        return ""

    def is_ours(self, record: StageRecord) -> bool:
        """Returns whether an intact record is this stage's, and was not copied here from another."""
        return True

    def ensure(self, progress: Progress) -> None:
        """Computes the result unless it is stored. If another process is computing it, waits for that."""
        if self.state() == "done":
            return
        with group.alone():
            for need in self.needs:  # a cache may have been pruned or damaged since the grid was planned
                need.provide(progress)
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

    def provide(self, progress: Progress) -> None:
        """Makes the result available to a stage that reads it in this process."""
        self.ensure(progress)

    def missing(self, seen: set[str]) -> Iterator["Stage"]:
        """Yields the unfinished stages up to this one, upstream first. It skips and extends `seen`."""
        if self.key in seen:
            return
        seen.add(self.key)
        if self.state() != "done":
            for need in self.needs:
                yield from need.missing(seen)
            yield self

    def shared_seconds(self) -> dict[str, float]:
        """Returns the seconds that the cached stages upstream took, by kind, where the cache still says."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for stage in with_upstream(self.needs).values():
            if issubclass(stage.stored_as, CacheRecord):
                with suppress(FileNotFoundError, DamagedError):
                    seconds[stage.kind] += getattr(stage.stored_as.read(stage.result), "seconds", 0)
        return {kind: total for kind, total in seconds.items() if total}


def with_upstream(stages: Iterable[Stage]) -> dict[str, Stage]:
    """Returns some stages and all that they need, directly or not, by key."""
    found: dict[str, Stage] = {}
    pending = list(stages)
    while pending:
        if (stage := pending.pop()).key not in found:
            found[stage.key] = stage
            pending += stage.needs
    return found

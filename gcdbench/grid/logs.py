"""Writes the log of a run or of a shared stage."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def append(log: Path, text: str) -> None:
    """Adds text to a log. A log that cannot be written is no error, since a full disk may be the failure."""
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)


class Printer:
    """Sends all that this process prints during a run's turns to that run's logs. An empty log is not kept.

    The file descriptors are redirected, so a log also gets what C libraries print, and a crash's stack.
    """

    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def use(self, log: Path) -> None:
        """Chooses the log, from within a turn."""
        self.close()
        log.parent.mkdir(parents=True, exist_ok=True)
        self._file = log.open("ab")
        _redirect([self._file.fileno()] * 2)

    def close(self) -> None:
        _flush()
        if file := self._file:
            self._file = None
            with file:
                if not os.fstat(file.fileno()).st_size:
                    Path(file.name).unlink(missing_ok=True)

    @contextmanager
    def turn(self) -> Iterator[None]:
        originals = [os.dup(1), os.dup(2)]
        try:
            if self._file:
                _redirect([self._file.fileno()] * 2)
            yield
        finally:
            _redirect(originals)
            for each in originals:
                os.close(each)


def _redirect(targets: Sequence[int]) -> None:
    _flush()
    for descriptor, target in enumerate(targets, start=1):
        os.dup2(target, descriptor)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()

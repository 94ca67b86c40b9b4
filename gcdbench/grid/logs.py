"""Writes the log of a run or of a shared stage."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def append(log: Path, text: str) -> None:
    """Adds text to a log. A log that cannot be written is no error, since a full disk may be the failure."""
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)


@contextmanager
def printing_to(log: Path) -> Iterator[None]:
    """Sends all that this process prints to a log, which is kept only if it is not empty.

    The file descriptors are redirected, so the log also gets what C libraries print, and a crash's stack.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    _flush()
    with log.open("ab") as file, ExitStack() as stack:
        stack.callback(lambda: None if os.fstat(file.fileno()).st_size else log.unlink(missing_ok=True))
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush)
        yield


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()

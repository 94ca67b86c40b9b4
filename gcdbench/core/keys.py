"""Hashes that name results, and the random streams of a seed."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


def key_of(content: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return key_of_text(canonical(content))


def canonical(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)


def key_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stream_seed(seed: int, *names: str | int) -> int:
    """The seed of one named stream, so that draws for one purpose never shift those for another."""
    return int(key_of([seed, *names]), 16) >> 1


def stream(seed: int, *names: str | int) -> "np.random.Generator":
    import numpy as np

    return np.random.default_rng(stream_seed(seed, *names))


FileVersion = tuple[Path, int, int, int]


def file_version(path: Path) -> FileVersion:
    """Changes whenever the file does, so that what was read from it can be remembered."""
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    return _digest(file_version(path))


@lru_cache(maxsize=1 << 18)
def _digest(version: FileVersion) -> str:
    with version[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Hashes that name results, and the independent random streams that one seed gives."""

import hashlib
import json
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


def key_of(content: Any) -> str:
    """Returns a short, stable hash of anything that JSON can hold."""
    return key_of_text(canonical(content))


def canonical(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)


def key_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stream_seed(seed: int, *names: str | int) -> int:
    """Returns the seed of one named stream, so that draws for one purpose never shift those for another."""
    return int(key_of([seed, *names]), 16) >> 1


def stream(seed: int, *names: str | int) -> "np.random.Generator":
    import numpy as np

    return np.random.default_rng(stream_seed(seed, *names))


FileVersion = tuple[Path, int, int, int]


def file_version(path: Path) -> FileVersion:
    """Returns a value that changes whenever the file does, so that what was read from it can be cached."""
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    return _digest(file_version(path))


def content_digest(path: Path) -> str:
    """Returns a short hash of a file's bytes, or of the names and bytes of all the files in a folder."""
    return _folder_digest(path) if path.is_dir() else file_digest(path)[:16]


def forget_folder_digests() -> None:
    """Makes `content_digest` look at folders again. It lists each only once for a whole command."""
    _folder_digest.cache_clear()


@cache
def _folder_digest(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if path.is_file())
    return key_of({path.relative_to(folder).as_posix(): file_digest(path) for path in files})


@lru_cache(maxsize=1 << 18)
def _digest(version: FileVersion) -> str:
    with version[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

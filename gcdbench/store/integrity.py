"""File locks between processes, and checks that a stored file is still what was written."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gcdbench.core.keys import file_digest, file_version

DAMAGED = ".damaged"
_BYTES_WORTH_A_STAMP = 2**20


def lock_of(path: Path) -> FileLock:
    """Returns the lock that guards a file. The system frees it when its process ends, even by a kill."""
    return FileLock(path.with_name(f".{path.name}.lock"))


def is_locked(path: Path) -> bool:
    return is_held(Path(lock_of(path).lock_file))


def is_held(lock_file: Path) -> bool:
    try:
        if lock_file.exists():
            with FileLock(lock_file, timeout=0):
                pass
    except Timeout:
        return True
    except OSError:
        pass  # the lock is in another user's folder, which this process only reads
    return False


def digests(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: stamp(path, file_digest(path)) for path in paths}


def is_intact(path: Path, digest: str) -> bool:
    """Returns whether a file has a digest.

    A large file is hashed again only if its size or its times have changed, since a bank may be 400 GB.
    """
    with suppress(OSError):
        if _stamp_file(path).read_bytes() == _stamp_text(path, digest):
            return True
    if intact := path.is_file() and file_digest(path) == digest:
        stamp(path, digest)
    return intact


def stamp(path: Path, digest: str) -> str:
    """Notes beside a large file that it has this digest at its present size and times. Returns it."""
    with suppress(OSError):
        if path.stat().st_size >= _BYTES_WORTH_A_STAMP:
            _stamp_file(path).write_bytes(_stamp_text(path, digest))
    return digest


def set_aside(path: Path) -> None:
    """Renames a damaged file to `*.damaged`, so that nothing is lost when it is made again."""
    with suppress(FileNotFoundError):
        path.replace(path.with_name(path.name + DAMAGED))


def _stamp_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.checked")


def _stamp_text(path: Path, digest: str) -> bytes:
    return f"{digest} {file_version(path)[1:]}".encode()

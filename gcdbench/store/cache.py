"""Lists and prunes the cache folder, in which each shared stage has a folder `KIND/KEY`."""

import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gcdbench.core.errors import InputError, suggest
from gcdbench.core.files import cache_folder
from gcdbench.store.integrity import DAMAGED, is_held, lock_of
from gcdbench.store.records import CacheRecord

_MARKER = ".gcdbench"
"""An empty file that tells an unfinished entry from a folder that is not gcdbench's to delete."""
_DAY = 86_400


@dataclass(frozen=True)
class CacheEntry:
    """One token bank, primitive model or other shared stage in the cache.

    Attributes:
        folder: Where it is stored. The folder's name is the key that `prune_cache` takes.
        about: A description of its content, or `unfinished`.
        size: Its size in bytes.
        last_used: When a run last read or wrote it.
        in_use: Whether a running command is using it.
    """

    folder: Path
    about: str
    size: int
    last_used: datetime
    in_use: bool


@contextmanager
def using(folders: Iterable[Path]) -> Iterator[None]:
    """Holds a lock in each entry, so that pruning leaves it alone and knows when it was last used."""
    with ExitStack() as stack:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / _MARKER).exists():
                (folder / _MARKER).touch()
            lock = lock_of(folder / f"reader-{uuid.uuid4().hex}")
            stack.callback(Path(lock.lock_file).unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def entries() -> list[CacheEntry]:
    """Returns the entries of the cache, the least recently used first."""
    found = []
    for folder in cache_folder().glob("*/*"):
        if not re.fullmatch("[0-9a-f]{16}", folder.name):
            continue
        # Another command may be changing it, and the cache folder may hold other things too.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            files = list(folder.iterdir())
            if (about := _about(files)) or folder / _MARKER in files:
                used = datetime.fromtimestamp(folder.stat().st_mtime).astimezone()
                in_use = any(is_held(path) for path in files if path.suffix == ".lock")
                found.append(CacheEntry(folder, about or "unfinished", _size(files), used, in_use))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(keys: Sequence[str], older_than: float | None) -> int:
    """Deletes entries, and damaged or half-written files. An entry that is in use is left alone.

    Args:
        keys: The entries to delete.
        older_than: Also deletes the entries that have not been used for this many days.

    Returns:
        The number of bytes freed.
    """
    found, freed = entries(), 0
    if unknown := set(keys) - (names := {entry.folder.name for entry in found}):
        raise InputError(f"The cache has no entry {min(unknown)!r}. {suggest(min(unknown), names)}")
    for entry in (entry for entry in found if not entry.in_use):
        old = older_than is not None and entry.last_used.timestamp() <= time.time() - older_than * _DAY
        if old or entry.folder.name in keys:
            shutil.rmtree(entry.folder)
            freed += entry.size
        else:
            leftovers = [path for path in entry.folder.iterdir() if path.suffix in (DAMAGED, ".partial")]
            freed += _size(leftovers)
            for path in leftovers:
                path.unlink()
    return freed


def _about(files: Sequence[Path]) -> str:
    for path in sorted(path for path in files if path.suffix == ".json"):
        with suppress(InputError):
            return CacheRecord.read(path).about
    return ""


def _size(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)

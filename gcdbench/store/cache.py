"""Lists and prunes the cache folder."""

import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gcdbench.core.errors import InputError, suggest
from gcdbench.core.files import cache_folder
from gcdbench.store.integrity import DAMAGED, is_held
from gcdbench.store.records import CacheRecord

_KINDS = ("banks", "primitives")
_DAY = 86_400


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    about: str
    size: int
    """In bytes."""
    last_used: datetime
    in_use: bool


def entries() -> list[CacheEntry]:
    """The least recently used first."""
    found = []
    for folder in _folders():
        with suppress(FileNotFoundError):  # another command is changing it
            files = list(folder.iterdir())
            used = datetime.fromtimestamp(folder.stat().st_mtime).astimezone()
            in_use = any(is_held(path) for path in files if path.suffix == ".lock")
            found.append(CacheEntry(folder, _about(files), _size(files), used, in_use))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(keys: Sequence[str], older_than: float | None) -> int:
    """Gives the bytes freed. What was set aside always goes, and what a command is using never does."""
    found, freed = entries(), 0
    if strangers := set(keys) - (names := {entry.folder.name for entry in found}):
        raise InputError(f"The cache has no entry {min(strangers)!r}. {suggest(min(strangers), names)}")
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


def _folders() -> Iterator[Path]:
    """Only those with a key's name, in case the cache folder holds other things too."""
    for kind in _KINDS:
        for folder in (cache_folder() / kind).glob("*"):
            if re.fullmatch("[0-9a-f]{16}", folder.name) and folder.is_dir():
                yield folder


def _about(files: Sequence[Path]) -> str:
    for path in sorted(path for path in files if path.suffix == ".json"):
        with suppress(InputError):
            return CacheRecord.read(path).about
    return "unfinished"


def _size(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)

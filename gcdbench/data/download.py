"""Public archives into folders."""

import hashlib
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.files import require_writable
from gcdbench.data.datasets.benchmark import Archive

Downloading = Callable[[str, int, int | None], None]
"""Told a file's name, the bytes so far and, if known, those in all."""

_SECONDS_OF_SILENCE, _RETRIES = 30, 2


def download(archive: Archive, folder: Path, progress: Downloading) -> Path:
    """The checked file. One that is there is used, and one that was cut short is resumed."""
    import gdown

    path = folder / archive.url.rpartition("/")[2]
    require_writable(folder, "the download", "Choose another --root.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if not path.exists():
            gdown.download(
                archive.url,
                str(path),
                quiet=True,
                use_cookies=False,
                resume=True,
                retries=_RETRIES,
                timeout=_SECONDS_OF_SILENCE,
                progress=lambda done, total: progress(path.name, done, total),
            )
    except (OSError, gdown.DownloadError) as error:
        raise InputError(
            f"The download of {archive.url} failed ({_cause(error)}). Call the command again to resume it, "
            f"or put that file in {folder} yourself."
        ) from None
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found not in archive.md5:
        raise InputError(
            f"{path} has the MD5 {found}, not the published {archive.md5[0]}, so it was not unpacked. "
            "Delete it, and call the command again."
        )
    return path


def unpack(path: Path) -> None:
    """Beside the archive. Nothing appears until all of it is out, and nothing is replaced."""
    import gdown

    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=path.parent) as scratch:
        try:
            gdown.extractall(str(path), scratch)
        except (ValueError, EOFError, tarfile.TarError) as error:
            raise InputError(f"Cannot unpack {path} safely: {error}.") from None
        for made in Path(scratch).iterdir():
            _move_in(made, path.parent / made.name)


def _move_in(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for inner in source.iterdir():
            _move_in(inner, target / inner.name)
    elif not target.exists():
        shutil.move(source, target)


def _cause(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    return getattr(error, "strerror", None) or type(error).__name__

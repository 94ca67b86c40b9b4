"""Downloads, checks and unpacks the public archives of datasets."""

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
"""Is called with a file's name, the bytes downloaded so far, and its size if that is known."""

_SECONDS_OF_SILENCE, _RETRIES = 30, 2
_GONE = (401, 403, 404, 410)


def download(archive: Archive, folder: Path, progress: Downloading) -> Path:
    """Returns the archive after checking its MD5. An existing file is used, and a partial one resumed."""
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
        raise InputError(f"The download of {archive.url} failed {_explain(error, folder)}") from None
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found not in archive.md5:
        raise InputError(
            f"{path} has the MD5 {found}, not the published {archive.md5[0]}, so it was not unpacked. "
            "Delete it, and call the command again."
        )
    return path


def unpack(path: Path) -> None:
    """Unpacks an archive into its folder. Files appear only when all are out, and replace none."""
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


def _explain(error: Exception, folder: Path) -> str:
    response = getattr(error, "response", None)
    if response is None:
        cause = getattr(error, "strerror", None) or type(error).__name__
    else:
        cause = f"HTTP {response.status_code}"
        if response.status_code in _GONE:
            return (
                f"({cause}): the server no longer offers it. Get that file elsewhere and put it in {folder}, "
                "or give an unpacked copy as --root."
            )
    return f"({cause}). Call the command again to resume it, or put that file in {folder} yourself."

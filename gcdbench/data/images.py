"""One image, wherever it is stored."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gcdbench.errors import InputError
from gcdbench.keys import FileVersion, file_digest, file_version

_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True, eq=False)
class Picture:
    name: str
    source: Path | NDArray[np.uint8]

    def open(self) -> Image.Image:
        if not isinstance(self.source, Path):
            return Image.fromarray(self.source).convert("RGB")
        try:
            with Image.open(self.source) as image:
                return image.convert("RGB")
        except _UNREADABLE as error:
            raise InputError(f"Cannot decode {self.source}: {error}. Restore the file.") from None

    def digest(self) -> str:
        """A hash of the content alone: not of the name, the place or the class."""
        if isinstance(self.source, Path):
            return file_digest(self.source)
        return hashlib.sha256(str(self.source.shape).encode() + self.source.tobytes()).hexdigest()

    def fault(self) -> str | None:
        """Why the image cannot be read, as far as its header tells."""
        if not isinstance(self.source, Path):
            return None
        try:
            _read_header(file_version(self.source))
        except FileNotFoundError:
            return "missing"
        except _UNREADABLE:
            return "not a readable image"
        return None


@lru_cache(maxsize=1 << 18)
def _read_header(version: FileVersion) -> None:
    Image.open(version[0]).close()

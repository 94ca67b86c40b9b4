"""One image, wherever and however it is stored."""

import hashlib
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gcdbench.core.errors import InputError
from gcdbench.core.keys import FileVersion, file_digest, file_version

MOST_PIXELS = 178_956_970
"""Pillow's own limit. Decoded, such an image takes 0.7 GB."""
MOST_ELONGATED = 100
"""A view is cut from an image scaled by its shorter side, which would make a thin one enormous."""

# Raster formats only: Pillow hands some others to outside programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "TGA")
_DRAFT_MARGIN = 4
"""Decoding a JPEG at no less than so many times the wanted size leaves no visible trace."""


class _AbsurdSizeError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Picture:
    name: str
    source: Path | NDArray[np.uint8]

    def open(self, side: int | None = None) -> Image.Image:
        """Upright and in RGB. With `side`, a JPEG far larger than that is decoded at a fraction."""
        if not isinstance(self.source, Path):
            return Image.fromarray(self.source).convert("RGB")
        try:
            return _decode(self.source, side)
        except Exception as error:  # Pillow's readers raise nearly every kind
            raise InputError(f"Cannot decode {self.source}: {_explain(error)}. Restore the file.") from None

    def digest(self) -> str:
        """A hash of the content alone: not of the name, the place or the class."""
        if isinstance(self.source, Path):
            return file_digest(self.source)
        return hashlib.sha256(str(self.source.shape).encode() + self.source.tobytes()).hexdigest()

    def fault(self, *, decode: bool) -> str | None:
        """Why the image cannot be read. Without `decode`, only as far as its header tells."""
        try:
            if not isinstance(self.source, Path):
                _check_size(self.source.shape[1], self.source.shape[0])
                return None
            return _fault(file_version(self.source), decode)
        except (OSError, ValueError, _AbsurdSizeError, Image.DecompressionBombError) as error:
            return _explain(error)


def find_faults(pictures: Sequence[Picture], *, decode: bool = True) -> dict[Picture, str]:
    """Every unreadable picture, with the reason."""
    # Pillow warns of large images and odd metadata, neither of which is a fault.
    with warnings.catch_warnings(action="ignore"):
        if not decode:
            faults = [picture.fault(decode=False) for picture in pictures]
        else:
            from joblib import cpu_count

            with ThreadPoolExecutor(cpu_count()) as pool:
                faults = list(pool.map(lambda picture: picture.fault(decode=True), pictures))
    return {picture: fault for picture, fault in zip(pictures, faults, strict=True) if fault}


def require_readable(pictures: Sequence[Picture]) -> None:
    if faults := find_faults(pictures):
        lines = (
            f"  {picture.source if isinstance(picture.source, Path) else picture.name}: {fault}"
            for picture, fault in faults.items()
        )
        count = "1 image" if len(faults) == 1 else f"{len(faults)} images"
        raise InputError("\n".join([f"dataset: {count} cannot be read. Restore or replace:", *lines]))


def skippable_faults(pictures: Sequence[Picture]) -> dict[Picture, str]:
    """Those to leave out, unless that would leave none."""
    if len(faults := find_faults(pictures)) == len(pictures):
        require_readable(pictures)
    return faults


def looks_like_an_image(path: Path) -> bool:
    """By its first bytes."""
    try:
        with _open(path) as image:
            return image.format != "TGA"  # it has no signature, so other files may pass for it
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


@lru_cache(maxsize=1 << 19)
def _fault(version: FileVersion, decode: bool) -> str | None:
    try:
        if decode:
            _decode(version[0], side=1)
        else:
            with _open(version[0]) as image:
                _check_size(*image.size)
    except Exception as error:
        return _explain(error)
    return None


def _open(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _decode(path: Path, side: int | None) -> Image.Image:
    with _open(path) as image:
        _check_size(*image.size)
        if side:
            image.draft(None, (_DRAFT_MARGIN * side, _DRAFT_MARGIN * side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep greys at 255, and show what lies under transparent pixels."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these have no agreed range
        values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)
        image = Image.fromarray(
            np.round(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
        )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MOST_ELONGATED * min(width, height):
        raise _AbsurdSizeError(
            f"{width} x {height} pixels, with one side over {MOST_ELONGATED} times the other; crop it"
        )


def _explain(error: Exception) -> str:
    match error:
        case FileNotFoundError() | NotADirectoryError():
            return "missing"
        case Image.DecompressionBombError():
            return f"over the limit of {MOST_PIXELS:,} pixels; scale it down"
        case _AbsurdSizeError():
            return str(error)
        case UnidentifiedImageError():
            return "not a readable image; save it as JPEG or PNG"
        case OSError(strerror=str(reason)):
            return reason.lower()
    return f"damaged ({error})"

"""Decodes an image from a file or an array, and explains why one cannot be read."""

import hashlib
import re
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.keys import FileVersion, file_digest, file_version

MOST_PIXELS = 178_956_970
"""Pillow's own limit. Decoded, such an image takes 0.7 GB."""
MOST_ELONGATED = 100
"""A view is cut from an image scaled by its shorter side, which would make a thin one enormous."""

# Raster formats only: Pillow hands some others to outside programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "TGA")
_DRAFT_MARGIN = 4
"""A large JPEG is decoded at no less than this multiple of the wanted size, which leaves no visible trace."""
_SENSOR_BITS = (8, 10, 12, 14, 16)
"""The depths of the cameras and scanners that store their values, unscaled, in 16 bits."""
_MOST_SATURATED = 0.01
"""The share of an image's values that may exceed the depth, as a sensor's hot pixels do."""
_DARK = 128
"""Under this level an image has only a background, as it would not even use 8 bits."""
_DEEP_COLOUR = re.compile(r"(RGBA?;16)([BLN])")
_COMMON_TIFF_CODECS = re.compile(r"raw|packbits|jpeg|group[34]|tiff_(lzw|adobe_deflate|deflate|ccitt)")
_MOST_FAULTS_LISTED = 20


class _UnusableError(InputError):
    """An image is intact, but cannot be used. The message says why."""


class _Inspection(NamedTuple):
    fault: str | None
    is_16_bit: bool = False


class HashedFile(NamedTuple):
    digest: str
    size: int
    modified_ns: int
    changed_ns: int
    level: int = 0
    """A 16-bit image's highest value, apart from any hot pixels."""
    peak: int | None = None
    """Its highest value of all. It is None for any other image."""


hashed_files: dict[str, HashedFile] = {}
"""The hashed image files whose header is sound, by path. Ray's trials start with those of the command."""


def _known(version: FileVersion) -> HashedFile | None:
    entry = hashed_files.get(str(version[0]))
    return entry if entry and entry[1:4] == version[1:] else None


def _hashed(path: Path) -> HashedFile:
    if known := _known(version := file_version(path)):
        return known
    header = _inspect(version, False)
    entry = HashedFile(file_digest(path), *version[1:], *(_levels_in(path) if header.is_16_bit else ()))
    if not header.fault:
        hashed_files[str(path)] = entry
    return entry


@dataclass(frozen=True, eq=False)
class Picture:
    """One image of a dataset. It is decoded only when it is needed.

    Attributes:
        name: A name that is unique in its dataset. Output files list the image under it.
        source: The image's file, or its pixels as a uint8 array of shape `(H, W, 3)` or `(H, W)`.
        bit_depth: The number of bits at which a 16-bit file is white. gcdbench sets one depth for a whole
            dataset. If None, it is chosen for this image alone.

    Examples:
        >>> import numpy as np
        >>> Picture("grey", np.zeros((4, 6), dtype=np.uint8)).open().size
        (6, 4)
    """

    name: str
    source: Path | NDArray[np.uint8]
    bit_depth: int | None = None

    def open(self, side: int | None = None) -> Image.Image:
        """Decodes the image.

        Args:
            side: The size in pixels at which it will be used. A far larger JPEG is then decoded at a lower
                resolution, which is faster.

        Returns:
            The image in RGB, rotated as its EXIF data says.

        Raises:
            InputError: If the file cannot be decoded.
        """
        if not isinstance(self.source, Path):
            return Image.fromarray(self.source).convert("RGB")
        try:
            return _decode(self.source, side, self.bit_depth)
        except Exception as error:  # Pillow's readers raise nearly every kind
            raise InputError(f"Cannot decode {self.source}: {_explain(error)}.") from None

    def digest(self) -> str:
        """Hashes the image's content.

        Returns:
            A SHA-256 in hexadecimal, which does not depend on the image's name, location or class.
        """
        if not isinstance(self.source, Path):
            return hashlib.sha256(str(self.source.shape).encode() + self.source.tobytes()).hexdigest()
        return _hashed(self.source).digest

    def fault(self, *, decode: bool) -> str | None:
        """Checks whether the image can be read.

        Args:
            decode: Whether to decode the whole file. Otherwise only its header is checked.

        Returns:
            The reason why it cannot be read, or None if it can.
        """
        try:
            if not isinstance(self.source, Path):
                _check_size(self.source.shape[1], self.source.shape[0])
                return None
            version = file_version(self.source)
            return _inspect(version, decode, self.bit_depth).fault if decode or not _known(version) else None
        except (OSError, ValueError, _UnusableError, Image.DecompressionBombError) as error:
            return _explain(error)


def at_one_depth(pictures: Sequence[Picture], bit_depth: int | None = None) -> list[Picture]:
    """Gives all 16-bit files one depth, so that a dark image stays darker than a bright one."""
    files = {each: _hashed(each.source) for each in pictures if isinstance(each.source, Path)}
    levels = {each: (file.level, file.peak) for each, file in files.items() if file.peak is not None}
    depth = bit_depth or _depth_for(*levels.values())
    return [replace(each, bit_depth=depth) if each in levels else each for each in pictures]


def find_faults(pictures: Sequence[Picture], *, decode: bool = True) -> dict[Picture, str]:
    """Returns every unreadable picture, with the reason."""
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
    """Decodes every picture, and lists the unreadable ones in one error."""
    if faults := find_faults(pictures):
        lines = (
            f"{picture.source if isinstance(picture.source, Path) else picture.name}: {fault}"
            for picture, fault in faults.items()
        )
        count = "1 image" if len(faults) == 1 else f"{len(faults)} images"
        raise InputError(
            f"dataset: {count} cannot be read. Restore, convert or replace:\n"
            f"{first_few(lines, _MOST_FAULTS_LISTED)}"
        )


def skippable_faults(pictures: Sequence[Picture]) -> dict[Picture, str]:
    """Returns the unreadable pictures, so that they can be left out. It is an error if all of them are."""
    if len(faults := find_faults(pictures)) == len(pictures):
        require_readable(pictures)
    return faults


def looks_like_an_image(path: Path) -> bool:
    """Whether a file starts like an image, whatever its name."""
    try:
        with _open(path) as image:
            return image.format != "TGA"  # it has no signature, so other files may pass for it
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


@lru_cache(maxsize=1 << 19)
def _inspect(version: FileVersion, decode: bool, bit_depth: int | None = None) -> _Inspection:
    try:
        if decode:
            _decode(version[0], 1, bit_depth)
            return _Inspection(None)
        with _open(version[0]) as image:
            _check_size(*image.size)
            return _Inspection(None, _is_deep_grey(image) or _is_deep_colour(image))
    except Exception as error:
        return _Inspection(_explain(error))


def _levels_in(path: Path) -> tuple[int, ...]:
    try:
        with _open(path) as image:
            return _levels(_deep_values(image, path))
    except Exception:  # reported when the image is decoded
        return ()


def _open(path: Path) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _decode(path: Path, side: int | None, bit_depth: int | None) -> Image.Image:
    with _open(path) as image:
        _check_size(*image.size)
        if side:
            image.draft(None, (_DRAFT_MARGIN * side, _DRAFT_MARGIN * side))
        if bit_depth != 16 and _is_deep_colour(image):
            values = _deep_values(image, path)
            if (
                depth := bit_depth or _depth_for(_levels(values))
            ) < 16:  # at 16 bits, Pillow's own reading is right
                return _scaled(values, depth)
        return in_rgb(_upright(image), bit_depth)


def _upright(image: Image.Image) -> Image.Image:
    """Loads the pixels, and applies the EXIF rotation."""
    try:
        image.load()
    except OSError:
        # libtiff gives the same error for a codec that it lacks as for a damaged file.
        codec = str(image.info.get("compression"))
        if image.format == "TIFF" and not _COMMON_TIFF_CODECS.fullmatch(codec):
            raise _UnusableError(
                f"a TIFF compressed with {codec}, which Pillow could not decode; save it as PNG"
            ) from None
        raise
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_values(image: ImageFile.ImageFile, path: Path) -> NDArray[Any]:
    """Returns all 16 bits of an image's greys or colours."""
    if _is_deep_grey(image):
        return np.asarray(_upright(image))
    return (np.asarray(_upright(image)).astype(np.uint16) << 8 | _low_bytes(path))[..., :3]


def _levels(values: NDArray[Any]) -> tuple[int, int]:
    """Returns an image's highest value without its hot pixels, and with them.

    Hot pixels are few and scattered. A bright spot of 2 x 2 pixels is signal, however little it covers.
    """
    pairs = np.minimum(values[1:], values[:-1])
    spots = np.minimum(pairs[:, 1:], pairs[:, :-1])
    most = np.quantile(values, 1 - _MOST_SATURATED, method="inverted_cdf")
    return int(spots.max(initial=most)), int(values.max())


def _depth_for(*levels: tuple[int, int]) -> int:
    """The smallest depth that holds some images. If all else is dark, lone pixels are their signal."""
    level, peak = map(max, zip((0, 0), *levels, strict=True))
    return next(bits for bits in _SENSOR_BITS if (peak if level < _DARK else level) < 1 << bits)


def _scaled(values: NDArray[Any], depth: int) -> Image.Image:
    white = (1 << depth) - 1
    if (values > white).mean() > _MOST_SATURATED:
        raise _UnusableError(
            f"its values reach {values.max():,}, but the training images are read at {depth} bits, up to "
            f"{white:,}; rescale it, or train with a higher dataset.bit_depth"
        )
    shades = np.round(values / 257) if depth == 16 else np.minimum(values, white) >> (depth - 8)
    return Image.fromarray(shades.astype(np.uint8))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    return bool(image.tile and _DEEP_COLOUR.fullmatch(_raw_mode(image.tile[0].args)))


def _low_bytes(path: Path) -> NDArray[np.uint8]:
    """Pillow keeps only the high byte of 16-bit colour, and so the low one if the byte order is swapped."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(arguments: Any) -> Any:
        mode = _DEEP_COLOUR.sub(lambda match: match[1] + opposite[match[2]], _raw_mode(arguments))
        return (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode

    with _open(path) as image:
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        return np.asarray(_upright(image))


def in_rgb(image: Image.Image, bit_depth: int | None = None) -> Image.Image:
    """Pillow's own conversion would clip deep greys at 255, and show what lies under transparent pixels."""
    if _is_deep_grey(image):
        values = np.asarray(image)
        image = _scaled(values, bit_depth or _depth_for(_levels(values)))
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
        raise _UnusableError(
            f"{width} x {height} pixels, with one side over {MOST_ELONGATED} times the other; crop it"
        )


def _explain(error: Exception) -> str:
    match error:
        case FileNotFoundError() | NotADirectoryError():
            return "missing"
        case Image.DecompressionBombError():
            return f"over the limit of {MOST_PIXELS:,} pixels; scale it down"
        case _UnusableError():
            return str(error)
        case UnidentifiedImageError():
            return "not a readable image, or in an unsupported format; save it as JPEG or PNG"
        case OSError(strerror=str(reason)):
            return reason.lower()
    if isinstance(error, NotImplementedError) or re.search(
        "(?i)unsupported|not (available|supported)", str(error)
    ):
        return f"uses an unsupported codec ({error}); save it as JPEG or PNG"
    return f"damaged ({error})"

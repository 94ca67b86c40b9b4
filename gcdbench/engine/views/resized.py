"""Images that are decoded and resized once. The papers' random crop is then a matter of indexing."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.core.files import cache_folder, existing_ancestor
from gcdbench.data.augmentations.base import Place, resize_for_crop
from gcdbench.data.split import Images
from gcdbench.engine import hardware
from gcdbench.engine.views import resident
from gcdbench.engine.views.ahead import in_a_thread, in_workers
from gcdbench.engine.views.arrays import Rows, chunks

Places = Callable[[NDArray[np.int64]], Sequence[Sequence[Place]]]
"""Takes the widths and heights of B images as (B, 2), and gives the places of each of V views in each."""
_USUAL_ASPECT = 4 / 3


def expected_bytes(images: int, size: int, crop_fraction: float) -> int:
    """Forecasts the size of some resized photographs, without reading them."""
    return int(images * 3 * _USUAL_ASPECT * (size / crop_fraction) ** 2)


class ResizedImages:
    """The pixels of all images, one after another: on the GPU if they fit, or in main memory, or in a file.

    Args:
        images: The images.
        size: The side of a view.
        crop_fraction: That side, as a fraction of a resized image's shorter one.
    """

    def __init__(self, images: Images, size: int, crop_fraction: float) -> None:
        def resized(rows: Rows) -> list[NDArray[np.uint8]]:
            with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images and odd metadata
                opened = (images.pictures[row].open(size) for row in rows)
                return [np.asarray(resize_for_crop(image, size, crop_fraction)) for image in opened]

        resident.make_room_on_the_host()
        folder = existing_ancestor(cache_folder())
        # It stays in main memory up to the given size. Beyond that it is a file that no folder lists.
        self._file = SpooledTemporaryFile(max(1, hardware.room_in_main_memory()), dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        shapes: list[tuple[int, ...]] = []
        for arrays in in_workers(resized, list(chunks(len(images)))):
            for array in arrays:
                self._file.write(array.tobytes())
                shapes.append(array.shape[1::-1])
        images.require_unchanged(range(len(images)))

        self._size, self._shapes, self._reading = size, np.array(shapes), Lock()
        self._starts = _starts(self._shapes)
        self.on_the_card = self._upload() if resident.make_room(self._file.tell()) else None

    def crops(self, batches: Sequence[tuple[Rows, Places]]) -> Iterator[Tensor]:
        """Yields the views of each batch as uint8 pixels (V·B, H, W, 3) on the device, first views first."""
        pixels = self.on_the_card
        fetched = in_a_thread(self._read, [rows for rows, _ in batches] if pixels is None else [])
        for rows, places in batches:
            shapes = self._shapes[rows]
            if pixels is None:
                yield self._cut(hardware.upload(next(fetched)), _starts(shapes)[:-1], shapes, places)
            else:
                yield self._cut(pixels, self._starts[rows], shapes, places)

    def _cut(self, pixels: Tensor, starts: Rows, shapes: NDArray[np.int64], places: Places) -> Tensor:
        """Cuts the views out of `pixels` (P, 3), in which the batch's images begin at `starts`."""
        left, top, mirrored = np.array(places(shapes)).transpose(2, 0, 1)
        widths = np.broadcast_to(shapes[:, 0], left.shape)
        corners = starts + top * widths + left + mirrored * (self._size - 1)
        strides = torch.from_numpy(np.stack([corners, widths, 1 - 2 * mirrored]))
        corner, down, across = hardware.upload(strides).view(3, -1, 1, 1)
        along = torch.arange(self._size, device=pixels.device)
        return pixels[corner + along[:, None] * down + along * across]

    def _read(self, rows: Rows) -> Tensor:
        """Returns the pixels of some images as (P, 3), on the host."""
        starts = _starts(self._shapes[rows])
        pixels = torch.empty(int(starts[-1]), 3, dtype=torch.uint8, pin_memory=hardware.gpus() > 0)
        with self._reading:
            for row, target in zip(rows, np.split(pixels.numpy(), starts[1:-1]), strict=True):
                self._file.seek(3 * self._starts[row])
                self._file.readinto(target.data)
        return pixels

    def _upload(self) -> Tensor:
        pixels = torch.empty(int(self._starts[-1]), 3, dtype=torch.uint8, device=hardware.device())
        for rows in chunks(len(self._shapes)):
            pixels[self._starts[rows[0]] : self._starts[rows[-1] + 1]] = self._read(rows)
        self._file.close()
        return pixels


def _starts(shapes: NDArray[np.int64]) -> Rows:
    """The number of pixels before each image, followed by the number of all."""
    return np.concatenate([[0], shapes.prod(axis=1).cumsum()])

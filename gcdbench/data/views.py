"""Decodes images and turns them into batches of augmented views."""

import math
import signal
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gcdbench.core.keys import stream_seed
from gcdbench.data.augmentations.base import Augmentation, centre_crop, resize_for_crop
from gcdbench.data.augmentations.crop import Crop
from gcdbench.data.images import Picture

View = tuple[Augmentation, int] | None
"""An augmentation with the seed of its draw, or None for the centre crop."""

_single_threaded: set[frozenset[type]] = set()
"""The sets of augmentations that were seen to draw from Python's or NumPy's global generator."""
_IDLE_SECONDS = 60
"""Worker processes end after this long without work, also if their parent was killed."""


def render(
    pictures: Sequence[Picture], views: Sequence[Sequence[View]], size: int, threads: int
) -> NDArray[np.uint8]:
    """Makes the views of each picture, decoding it once. Returns (views, pictures, size, size, 3).

    A view depends only on its picture and its seed, and the global generators are left as they were.
    """
    from gcdbench.data.seeding import global_generators_restored

    def render_all(*, seed_globals: bool) -> NDArray[np.uint8]:
        one = partial(_render_one, size=size, seed_globals=seed_globals)
        with (
            warnings.catch_warnings(action="ignore"),
            ThreadPoolExecutor(1 if seed_globals else threads) as pool,
        ):
            return np.stack(list(pool.map(one, pictures, views)), axis=1)

    kinds = frozenset(type(view[0]) for wanted in views for view in wanted if view)
    if all(map(_is_plain_crop, kinds)):
        return render_all(seed_globals=False)
    # Python's and NumPy's global generators can be seeded for only one thread at a time. Most augmentations
    # never use them, so the threads are given up only for those that turn out to.
    with global_generators_restored() as were_used:
        if kinds not in _single_threaded:
            batch = render_all(seed_globals=False)
            if not were_used():
                return batch
            _single_threaded.add(kinds)
        return render_all(seed_globals=True)


def render_in_processes(
    pictures: Sequence[Picture], views: Sequence[Sequence[View]], size: int, workers: int
) -> NDArray[np.uint8]:
    """Equals `render`, without the threads' contest for Python's lock, which would starve a GPU.

    A worker has not loaded the plugins, so anything but the built-in crop is left to `render`.
    """
    from joblib.externals.loky import get_reusable_executor

    kinds = {type(view[0]) for wanted in views for view in wanted if view} | set(map(type, pictures))
    if workers == 1 or not kinds <= {Crop, Picture}:
        return render(pictures, views, size, workers)
    pool = get_reusable_executor(workers, timeout=_IDLE_SECONDS, initializer=_prepare_worker)
    one = partial(_render_one, size=size, seed_globals=False)
    return np.stack(list(pool.map(one, pictures, views, chunksize=math.ceil(len(views) / workers))), axis=1)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C
    warnings.simplefilter("ignore")


def augment(view: View, image: Image.Image, size: int, *, seed_globals: bool) -> Image.Image:
    """Makes one view. With `seed_globals` it also seeds Python's and NumPy's global generators."""
    if view is None:
        return centre_crop(image, size)
    augmentation, seed = view
    if _is_plain_crop(type(augmentation)):
        return augmentation(image, size, np.random.default_rng(seed))
    # This imports torch, which the worker processes are spared.
    from gcdbench.data.seeding import PrivateTorchGenerator, seed_global_generators

    if seed_globals:
        seed_global_generators(stream_seed(seed, "global"))
    with PrivateTorchGenerator(stream_seed(seed, "torch")):
        return augmentation(image, size, np.random.default_rng(seed))


def _render_one(
    picture: Picture, wanted: Sequence[View], *, size: int, seed_globals: bool
) -> NDArray[np.uint8]:
    image, fractions = picture.open(size), {_plain_crop_fraction(view) for view in wanted}
    if len(fractions) == 1 and (fraction := fractions.pop()):
        # Resizing is most of a crop's work. An image that already has its size is left as it is.
        image = resize_for_crop(image, size, fraction)
    return np.stack([np.asarray(augment(view, image, size, seed_globals=seed_globals)) for view in wanted])


def _plain_crop_fraction(view: View) -> float | None:
    if view and isinstance(crop := view[0], Crop) and _is_plain_crop(type(crop)):
        return crop.params.crop_fraction
    return None


def _is_plain_crop(kind: type[Augmentation]) -> bool:
    """The built-in crop draws only from its `random` argument, so it is spared the cost of the seeding."""
    return kind.__call__ is Crop.__call__

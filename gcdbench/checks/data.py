"""The contracts of datasets and augmentations."""

from collections import Counter
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from gcdbench.checks.contract import Check, Subject, describe, in_another_process, require
from gcdbench.data.datasets.base import UNLABELLED, Listing
from gcdbench.data.images import Picture, require_readable
from gcdbench.data.split import load_split
from gcdbench.engine.views.pixels import render

_SAMPLE = 50


def _sample(listing: Listing) -> list[Any]:
    return list(listing.pictures[:: max(1, len(listing.pictures) // _SAMPLE)])


def listing_shapes(subject: Subject) -> None:
    listing = subject.build().listing()
    require(
        isinstance(listing, Listing),
        f"listing() returned {describe(listing)}. Return Listing(pictures, classes).",
    )
    require(
        len(listing.pictures) == len(listing.classes) > 0,
        f"It lists {len(listing.pictures)} pictures and {len(listing.classes)} classes. List one class for "
        "each picture.",
    )
    require(
        all(isinstance(each, Integral) and int(each) >= UNLABELLED for each in listing.classes),
        "Give classes as whole numbers from 0, or -1 for an image without one. Names go in `class_names`.",
    )
    ((name, uses),) = Counter(picture.name for picture in listing.pictures).most_common(1)
    require(uses == 1, f"{uses} pictures are named {name!r}. Give each its own name.")
    require_readable(_sample(listing))
    for picture in _sample(listing):
        picture.open()


def listing_repeatability(subject: Subject) -> None:
    results = []
    for process in (1, 2):
        with in_another_process(process):
            listing = subject.build().listing()
        names, digests = (
            [each.name for each in listing.pictures],
            [each.digest() for each in _sample(listing)],
        )
        results.append((names, list(listing.classes), digests))
    require(
        results[0] == results[1],
        "Two listings differ. Sort the files, and seed any generator with a constant.",
    )


def split(subject: Subject) -> None:
    loaded = load_split(subject.build())
    labels, digests = loaded.visible.labels, np.array(loaded.visible.images.digests)
    copies = np.isin(digests[labels < 0], digests[labels >= 0]).mean()
    require(
        copies < 0.5, f"{copies:.0%} of the unlabelled images are copies of labelled ones. List each once."
    )


def _images() -> list[Image.Image]:
    random = np.random.default_rng(0)
    shapes = [(40, 40, 3), (30, 90, 3), (90, 30, 3), (8, 8, 3)]
    return [Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]


def view_shapes(subject: Subject) -> None:
    for seed, (image, original) in enumerate(zip(_images(), _images(), strict=True)):
        view = subject.build()(image, 28, np.random.default_rng(seed))
        require(isinstance(view, Image.Image), f"It returned {describe(view)}. Return a PIL image.")
        require(
            (view.mode, view.size) == ("RGB", (28, 28)),
            f"It returned a {view.mode} image of {view.size}. Return an RGB image of size x size.",
        )
        require(
            image == original, "It changes the image, from which other views are cut too. Work on a copy."
        )


def view_repeatability(subject: Subject) -> None:
    pictures = [Picture(str(row), np.asarray(image)) for row, image in enumerate(_images())]
    results = []
    for process in (1, 2):
        with in_another_process(process):
            seeds = np.tile(np.arange(8), (len(pictures), 1))
            results.append(render(pictures, [subject.build()] * 8, seeds, 28))
    require(
        np.array_equal(results[0], results[1]),
        "Two views with the same seed differ. Draw from the `random` argument or from a global generator, "
        "which is seeded for each view. Do not create a generator, and keep no state between calls.",
    )


DATASET = [
    Check("shapes", listing_shapes, "Fix the listing, or give the data's path with --set.", blocks=True),
    Check("repeatability", listing_repeatability),
    Check("split", split, "Change the listing, or the split with --set."),
]
AUGMENTATION = [Check("shapes", view_shapes, blocks=True), Check("repeatability", view_repeatability)]

"""Divides a dataset into what training may see and what only the scorer may."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture
from gcdbench.errors import InputError, first_few
from gcdbench.keys import key_of

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Images:
    """Images in the order of their content's hash: a shuffle that says nothing of class, name or split."""

    pictures: Sequence[Picture]
    digests: Sequence[str]

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def fingerprint(self) -> str:
        return key_of(list(self.digests))

    def first(self, count: int) -> "Images":
        return self if count >= len(self) else Images(self.pictures[:count], self.digests[:count])


@dataclass(frozen=True, eq=False)
class Visible:
    """All that training and evaluators get. Known classes are numbered from 0, and the rest read -1."""

    images: Images
    labels: NDArray[np.int64]
    num_known: int
    num_classes: int
    """The true count. Components get it only under `num_classes: given`."""

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.labels.tolist(), self.num_known, self.num_classes])


@dataclass(frozen=True, eq=False)
class HeldOut:
    images: Images
    truth: NDArray[np.int64]

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.images.fingerprint, self.truth.tolist()])


@dataclass(frozen=True, eq=False)
class Split:
    visible: Visible
    truth: NDArray[np.int64]
    held_out: HeldOut | None = None

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.visible.fingerprint, self.truth.tolist()])


def load_split(dataset: Dataset, *, held_out: bool = False) -> Split:
    listing = dataset.listing()
    known = _known_classes(listing, dataset.params)
    novel = sorted(set(listing.classes) - set(known))
    targets = {original: target for target, original in enumerate([*known, *novel])}
    truth = np.array([targets[original] for original in listing.classes], dtype=np.int64)

    labelled = draw_labelled(truth < len(known), dataset.params.labelled_fraction, dataset.params.split_seed)
    if len(labelled) in (0, len(truth)):
        raise InputError(
            f"dataset.labelled_fraction: {len(labelled)} of {len(truth)} images would be labelled, "
            "and GCD needs both kinds. Change it, or dataset.known_classes."
        )
    labels = np.full_like(truth, UNLABELLED)
    labels[labelled] = truth[labelled]

    images, order = _shuffled(listing.pictures)
    visible = Visible(images, labels[order], len(known), len(targets))
    return Split(visible, truth[order], _held_out(dataset, targets) if held_out else None)


def _held_out(dataset: Dataset, targets: Mapping[int, int]) -> HeldOut:
    listing = dataset.held_out_listing()
    if not listing.pictures:
        raise InputError("held_out: this copy of the dataset lists no held-out image. Set it to false.")
    images, order = _shuffled(listing.pictures)
    # A class that no training image has is novel.
    truth = [targets.get(original, len(targets) + original) for original in listing.classes]
    return HeldOut(images, np.array(truth, dtype=np.int64)[order])


def _shuffled(pictures: Sequence[Picture]) -> tuple[Images, NDArray[np.int64]]:
    """The images, and where in the listing each one was."""
    if faults := [f"{picture.source}: {fault}" for picture in pictures if (fault := picture.fault())]:
        raise InputError(f"dataset: {len(faults)} images cannot be read. Restore them:\n{first_few(faults)}")
    digests = [picture.digest() for picture in pictures]
    order = np.argsort(digests, kind="stable")
    return Images([pictures[row] for row in order], [digests[row] for row in order]), order


def draw_labelled(is_known: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.int64]:
    """The positions that the field's reference loader labels: unstratified, by NumPy's legacy generator."""
    candidates = np.flatnonzero(is_known)
    drawn = np.random.RandomState(seed).permutation(len(candidates))[: int(fraction * len(candidates))]
    return np.sort(candidates[drawn])


def _known_classes(listing: Listing, params: DatasetParams) -> Sequence[int]:
    present = sorted(set(listing.classes))
    if not present:
        raise InputError("dataset: it lists no training image. Check that the copy is whole.")
    if isinstance(params.known_classes, int):
        if params.known_classes > len(present):
            raise InputError(
                f"dataset.known_classes: {params.known_classes} is more than the dataset has. "
                f"The nearest valid value is {len(present)}."
            )
        return present[: params.known_classes]
    known = params.known_classes or listing.standard_known_classes
    if absent := sorted(set(known) - set(present)):
        whose = "the list" if params.known_classes else "the standard split"
        raise InputError(
            f"dataset.known_classes: this copy has {len(present)} classes ({present[0]} to {present[-1]}), "
            f"and lacks {len(absent)} of {whose}, such as {absent[0]}. Set dataset.known_classes to a "
            f"count, such as {max(1, len(present) // 2)}, or to a list of classes that it has."
        )
    return known

"""Divides a dataset into what training may see and what only the scorer may."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gcdbench.core.errors import InputError, TrainingError, did_you_mean, first_few
from gcdbench.core.keys import file_digest, key_of
from gcdbench.data.datasets.base import UNLABELLED, Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture, find_faults, require_readable, skippable_faults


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

    def require_unchanged(self, rows: Iterable[int]) -> None:
        """Or what was made of the new file would be stored under the old one's key."""
        for row in rows if self.digests else ():
            if isinstance(path := self.pictures[row].source, Path) and file_digest(path) != self.digests[row]:
                raise TrainingError(f"{path} changed after the grid started. Call the command again.")

    def first(self, count: int) -> "Images":
        return self if count >= len(self) else Images(self.pictures[:count], self.digests[:count])


@dataclass(frozen=True, eq=False)
class Visible:
    """All that training and evaluators get. Known classes are numbered from 0, and the rest read -1."""

    images: Images
    labels: NDArray[np.int64]
    num_known: int
    num_classes: int | None
    """The true count, if there is a truth. Components get it only under `num_classes: given`."""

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
    truth: NDArray[np.int64] | None
    """None where the unlabelled images really have no label."""
    known_names: Sequence[str]
    held_out: HeldOut | None = None
    departure: str = ""
    """Why a copy of a benchmark cannot give the reference split."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each image that was skipped cannot be read."""

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.visible.fingerprint, None if self.truth is None else self.truth.tolist()])

    def warnings(self) -> dict[str, str]:
        found = {}
        if self.departure:
            found["non-reference"] = (
                f"This copy cannot give the reference split: {self.departure}. Its rows rank apart, and do "
                "not compare with published scores."
            )
        if self.left_out:
            lines = first_few(f"{name}: {fault}" for name, fault in self.left_out.items())
            found["left-out"] = f"Unreadable images were left out ({len(self.left_out)}):\n{lines}"
        return found


def load_split(dataset: Dataset, *, held_out: bool = False) -> Split:
    listing, params = dataset.listing(), dataset.params
    has_truth = UNLABELLED not in listing.classes
    faults = skippable_faults(listing.pictures) if dataset.skips_unreadable else {}
    listing = listing.only([row for row, picture in enumerate(listing.pictures) if picture not in faults])

    present = sorted(set(listing.classes) - {UNLABELLED})
    known = (
        _known_classes(listing, present, params) if has_truth else _given_classes(listing, present, params)
    )
    targets = {original: target for target, original in enumerate(dict.fromkeys([*known, *present]))}
    truth = np.array([targets.get(original, UNLABELLED) for original in listing.classes], dtype=np.int64)
    labels = _hide_labels(truth, len(known), params) if has_truth else truth

    images, order = _shuffled(listing.pictures)
    return Split(
        Visible(images, labels[order], len(known), len(targets) if has_truth else None),
        truth[order] if has_truth else None,
        [listing.name_of(original) for original in known],
        _held_out(dataset, targets) if held_out else None,
        listing.departure,
        {picture.name: fault for picture, fault in faults.items()},
    )


def _hide_labels(truth: NDArray[np.int64], known: int, params: DatasetParams) -> NDArray[np.int64]:
    labelled = draw_labelled(truth < known, params.labelled_fraction, params.split_seed)
    if len(labelled) in (0, len(truth)):
        raise InputError(
            f"dataset.labelled_fraction: {len(labelled)} of {len(truth)} images would be labelled, "
            "and GCD needs both kinds. Change it, or dataset.known_classes."
        )
    labels = np.full_like(truth, UNLABELLED)
    labels[labelled] = truth[labelled]
    return labels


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
    # Decoding takes long, so it waits until a header is bad or there is work to do on the images.
    if find_faults(pictures, decode=False):
        require_readable(pictures)
    digests = [picture.digest() for picture in pictures]
    order = np.argsort(digests, kind="stable")
    return Images([pictures[row] for row in order], [digests[row] for row in order]), order


def draw_labelled(is_known: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.int64]:
    """The positions that the field's reference loader labels: unstratified, by NumPy's legacy generator."""
    candidates = np.flatnonzero(is_known)
    drawn = np.random.RandomState(seed).permutation(len(candidates))[: int(fraction * len(candidates))]
    return np.sort(candidates[drawn])


def _given_classes(listing: Listing, present: Sequence[int], params: DatasetParams) -> Sequence[int]:
    if changed := params.changes_to_the_draw():
        raise InputError(
            f"dataset.{changed[0]}: some images have no label, so the split is theirs and none is drawn. "
            "Remove the setting, or those images."
        )
    if not present or UNLABELLED not in listing.classes:
        lacking = "unlabelled" if present else "labelled"
        raise InputError(f"dataset: no readable image is {lacking}, and GCD needs both kinds. Add some.")
    return present


def _known_classes(listing: Listing, present: Sequence[int], params: DatasetParams) -> Sequence[int]:
    if not present:
        raise InputError("dataset: it lists no training image. Check that the copy is whole.")
    if isinstance(params.known_classes, int):
        if params.known_classes > len(present):
            raise InputError(
                f"dataset.known_classes: {params.known_classes} is more than the dataset has. "
                f"The nearest valid value is {len(present)}."
            )
        return present[: params.known_classes]
    chosen = params.known_classes or listing.standard_known_classes or present[: max(1, len(present) // 2)]
    indices = {listing.name_of(index): index for index in present}
    if strangers := [name for name in chosen if isinstance(name, str) and name not in indices]:
        hint = did_you_mean(strangers[0], indices)
        raise InputError(f"dataset.known_classes: the dataset has no class {strangers[0]!r}.{hint}")
    known = [indices[each] if isinstance(each, str) else each for each in chosen]
    if absent := sorted(set(known) - set(present)):
        whose = "the list" if params.known_classes else "the standard split"
        raise InputError(
            f"dataset.known_classes: this copy has {len(present)} classes ({present[0]} to {present[-1]}), "
            f"and lacks {len(absent)} of {whose}, such as {absent[0]}. Set dataset.known_classes to a "
            f"count, such as {max(1, len(present) // 2)}, or to a list of classes that it has."
        )
    return known

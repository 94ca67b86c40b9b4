"""Divides a dataset into what training may see and the true classes, which only the scorer may see."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gcdbench.core.errors import InputError, TrainingError, did_you_mean, first_few
from gcdbench.core.keys import key_of, stream
from gcdbench.data import duplicates
from gcdbench.data.datasets.base import UNLABELLED, Dataset, DatasetParams, Listing
from gcdbench.data.datasets.benchmark import Benchmark
from gcdbench.data.datasets.own import SKIP_CONFLICTS, OwnParams, require_plain_indices
from gcdbench.data.images import Picture, at_one_depth, find_faults, require_readable, skippable_faults

_CLASSES_SHOWN = 30


@dataclass(frozen=True, eq=False)
class Images:
    """Images sorted by the hash of their content, so that the order reveals nothing about their classes."""

    pictures: Sequence[Picture]
    digests: Sequence[str]

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def bit_depth(self) -> int | None:
        """The depth at which the 16-bit images are read. None if there are none."""
        return next((each.bit_depth for each in self.pictures if each.bit_depth), None)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the decoded pixels of all images."""
        return key_of([*self.digests, *filter(None, [self.bit_depth])])

    def require_unchanged(self, rows: Iterable[int]) -> None:
        """Fails if a file has changed, whose results would otherwise be stored under the old file's key."""
        for row in rows if self.digests else ():
            picture = self.pictures[row]
            if isinstance(picture.source, Path) and picture.digest() != self.digests[row]:
                raise TrainingError(
                    f"{picture.source} changed after the grid started. Call the command again."
                )

    def first(self, count: int) -> "Images":
        return self if count >= len(self) else Images(self.pictures[:count], self.digests[:count])

    def only(self, rows: NDArray[np.int64]) -> "Images":
        return Images([self.pictures[row] for row in rows], [self.digests[row] for row in rows])


@dataclass(frozen=True, eq=False)
class Visible:
    """What training and evaluators may see. Labels count the known classes from 0, and -1 means no label."""

    images: Images
    labels: NDArray[np.int64]
    num_known: int
    num_classes: int | None
    """The true number of classes, if it is known. Components get it only under `num_classes: given`."""
    groups: NDArray[np.int64] | None = None
    """Each image's place in `group_names`. Training gets it only if a component sets `uses_groups`."""
    group_names: Sequence[str] = ()

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.labels.tolist(), self.num_known, self.num_classes])

    def has_label_of(self, images: Images) -> NDArray[np.bool_]:
        """Tells for each of some images whether it is a labelled image, or an identical copy of one."""
        labelled = {self.images.digests[row] for row in np.flatnonzero(self.labels >= 0).tolist()}
        return np.array([digest in labelled for digest in images.digests], dtype=bool)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The test images with their true classes."""

    images: Images
    truth: NDArray[np.int64]

    @cached_property
    def fingerprint(self) -> str:
        return key_of([self.images.fingerprint, self.truth.tolist()])


@dataclass(frozen=True, eq=False)
class Split:
    """A dataset divided into labelled and unlabelled images."""

    visible: Visible
    truth: NDArray[np.int64] | None
    """The true class of every image. None if the unlabelled images really have no label."""
    known_names: Sequence[str]
    held_out: HeldOut | None = None
    departure: str = ""
    """Why a copy of a benchmark cannot give the reference split."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each image that was skipped cannot be used."""
    summary: Sequence[str] = ()
    """Sentences that tell the user how their files were understood, to be shown before any work."""
    other_warnings: Mapping[str, str] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    """The names of the classes in `truth`, the known ones first."""
    is_reference: bool = False
    """Whether this is a benchmark's official split."""
    positions: NDArray[np.int64] | None = None
    """Each image's place in the dataset's own order, by which the papers draw."""

    @cached_property
    def scored(self) -> NDArray[np.bool_]:
        """Whether each image is scored: the unlabelled ones, unless training saw their label on a copy.

        The copies in an official split are scored, as they are in every published result.
        """
        visible = self.visible
        return visible.labels < 0 if self.is_reference else ~visible.has_label_of(visible.images)

    @cached_property
    def fingerprint(self) -> str:
        is_used = self.scored | (self.visible.labels >= 0)
        truth = None if self.truth is None else np.where(is_used, self.truth, UNLABELLED).tolist()
        return key_of([self.visible.fingerprint, truth])

    def warnings(self) -> dict[str, str]:
        """Returns the warnings about the data that every run on it carries, by their short names."""
        found = dict(self.other_warnings)
        if self.departure:
            found["non-reference"] = (
                f"This copy cannot give the reference split: {self.departure}. Its rows are ranked "
                "separately, and are not comparable with published scores."
            )
        if self.left_out:
            lines = first_few(f"{name}: {fault}" for name, fault in self.left_out.items())
            found["left-out"] = f"Images were left out ({len(self.left_out)}):\n{lines}"
        return found


def load_split(dataset: Dataset, *, held_out: bool = False, describes_labels: bool = True) -> Split:
    """Lists and hashes a dataset's images, and hides the labels of the unlabelled ones."""
    listing, params = dataset.listing(), dataset.params
    own = params if isinstance(params, OwnParams) else None
    has_truth = UNLABELLED not in listing.classes
    is_drawn = has_truth and listing.labelled is None
    faults = skippable_faults(listing.pictures) if dataset.skips_unreadable else {}
    listing = _without(listing, faults)
    if has_truth and "imbalance" in params.changes_to_the_draw():
        listing = listing.only(draw_long_tail(listing.classes, params.imbalance, params.split_seed))
    _require_sound_headers(listing.pictures)
    if own:
        faults |= _conflicts(listing, own)
        listing = _without(listing, faults)
    if own and is_drawn:
        require_plain_indices(listing, own)

    present = sorted(set(listing.classes) - {UNLABELLED})
    given = listing.labelled or [index != UNLABELLED for index in listing.classes]
    known = _known_classes(listing, present, params) if is_drawn else _given_classes(listing, given, params)
    targets = {original: target for target, original in enumerate(dict.fromkeys([*known, *present]))}
    truth = np.array([targets.get(original, UNLABELLED) for original in listing.classes], dtype=np.int64)
    labels = _hide_labels(truth, len(known), params) if is_drawn else np.where(given, truth, UNLABELLED)

    images, order = _shuffled(listing.pictures, own.bit_depth if own else None)
    group_names, groups = _numbered_groups(listing, order)
    count = len(targets) if has_truth else None
    visible = Visible(images, labels[order], len(known), count, groups, group_names)
    copies = [order[rows].tolist() for rows in duplicates.identical_groups(images.digests)]
    summary = duplicates.describe_copies(listing, copies)
    if own:
        classes, hidden = _describe(listing, visible, is_drawn=is_drawn)
        summary = [classes, *[hidden] * describes_labels, *summary]
    if images.bit_depth:
        summary.append(f"All 16-bit images are read at a depth of {images.bit_depth} bits.")
    is_reference = isinstance(dataset, Benchmark) and not (listing.departure or params.changes_to_the_draw())
    if has_truth and describes_labels and not is_reference:
        summary += _describe_twins(visible)
    return Split(
        visible,
        truth[order] if has_truth else None,
        [listing.name_of(original) for original in known],
        held_out=_held_out(dataset, targets, visible, is_reference=is_reference) if held_out else None,
        departure=listing.departure,
        left_out={picture.name: fault for picture, fault in faults.items()},
        summary=[*listing.notes, *summary],
        other_warnings=listing.warnings,
        class_names=[listing.name_of(original) for original in targets],
        is_reference=is_reference,
        positions=order,
    )


def _without(listing: Listing, pictures: Container[Picture]) -> Listing:
    return listing.only([row for row, picture in enumerate(listing.pictures) if picture not in pictures])


def _require_sound_headers(pictures: Sequence[Picture]) -> None:
    """Decoding takes long, so it waits until a header is bad or there is work to do on the images."""
    if find_faults(pictures, decode=False):
        require_readable(pictures)


def _conflicts(listing: Listing, params: OwnParams) -> dict[Picture, str]:
    """Returns the images that have two labels, which is an error unless they are to be left out."""
    groups = duplicates.conflicts(listing)
    if groups and not params.skip_conflicts:
        lines = (", ".join(f"{each.name} ({label})" for each, label in group.items()) for group in groups)
        raise InputError(
            f"dataset: the same image has different labels. {SKIP_CONFLICTS}:\n{first_few(lines)}"
        )
    return {picture: "the same image has different labels" for group in groups for picture in group}


def _numbered_groups(
    listing: Listing, order: NDArray[np.int64]
) -> tuple[list[str], NDArray[np.int64] | None]:
    """Returns the sorted names of the groups, and the number of each image's in the given order."""
    if listing.groups is None:
        return [], None
    names, numbers = np.unique([str(group) for group in listing.groups], return_inverse=True)
    return names.tolist(), numbers.astype(np.int64)[order]


def draw_long_tail(classes: Sequence[int], imbalance: float, seed: int) -> list[int]:
    """Draws the positions of the images that a long-tailed form of a dataset keeps.

    The classes are put in a random order, and the fraction that they keep falls exponentially from 1 to
    `1 / imbalance` along it (the profile of Cui et al., CVPR 2019). Every class keeps at least one image.
    """
    random, indices, kept = stream(seed, "imbalance"), np.asarray(classes), []
    ranked = random.permutation(np.unique(indices))
    for index, fraction in zip(ranked, np.geomspace(1, 1 / imbalance, len(ranked)), strict=True):
        members = random.permutation(np.flatnonzero(indices == index))
        kept += members[: max(1, round(fraction * len(members)))].tolist()
    return sorted(kept)


def _describe(listing: Listing, visible: Visible, *, is_drawn: bool) -> list[str]:
    """Says which classes were found, how many images have no label, and whether labels are hidden."""
    sizes = sorted(Counter(index for index in listing.classes if index != UNLABELLED).items())
    shown = [f"{listing.name_of(index)} ({size:,})" for index, size in sizes[:_CLASSES_SHOWN]]
    more = f", and {len(sizes) - len(shown):,} more" if len(sizes) > len(shown) else ""
    unlabelled = f"{(visible.labels < 0).sum():,} of {len(visible.labels):,} images"
    if is_drawn:
        split = (
            f"Every image has a label, so labels are hidden to make a benchmark: {visible.num_known} of "
            f"{visible.num_classes} classes are known, and {unlabelled} lose their label and are scored."
        )
    elif visible.num_classes:
        split = f"{unlabelled} have no label. They are scored against their true classes."
    else:
        split = f"{unlabelled} have no label. No label is hidden, so nothing is scored."
    return [f"Classes, with their numbers of images: {', '.join(shown)}{more}.", split]


def _describe_twins(visible: Visible) -> list[str]:
    """Counts the unlabelled images that are not scored, and refuses a split in which none would be."""
    has_label = visible.has_label_of(visible.images)
    if has_label.all():
        raise InputError(
            "dataset: every unlabelled image is a copy of a labelled one, so none can be scored. List each "
            "image once."
        )
    twins = int((has_label & (visible.labels < 0)).sum())
    return [f"Unlabelled images that are copies of a labelled one, and are not scored: {twins:,}."] * (
        twins > 0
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


def _held_out(
    dataset: Dataset, targets: Mapping[int, int], visible: Visible, *, is_reference: bool
) -> HeldOut:
    listing = dataset.held_out_listing()
    _require_sound_headers(listing.pictures)
    images, order = _shuffled(listing.pictures, visible.images.bit_depth)
    if not is_reference:
        listing = listing.only(order[~visible.has_label_of(images)].tolist())
        images, order = _shuffled(listing.pictures, visible.images.bit_depth)
    if not listing.pictures:
        raise InputError(
            "held_out: this copy of the dataset lists no held-out image, or only copies of labelled ones. "
            "Set it to false."
        )
    # A class that no training image has is novel.
    truth = [targets.get(original, len(targets) + original) for original in listing.classes]
    return HeldOut(images, np.array(truth, dtype=np.int64)[order])


def _shuffled(pictures: Sequence[Picture], bit_depth: int | None) -> tuple[Images, NDArray[np.int64]]:
    """Returns the images sorted by their hashes, and the position that each had in the listing."""
    pictures = at_one_depth(pictures, bit_depth)
    digests = [picture.digest() for picture in pictures]
    order = np.argsort(digests, kind="stable")
    return Images([pictures[row] for row in order], [digests[row] for row in order]), order


def draw_labelled(is_known: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.int64]:
    """Draws the labelled positions as Vaze et al. do: unstratified, with NumPy's legacy generator."""
    candidates = np.flatnonzero(is_known)
    drawn = np.random.RandomState(seed).permutation(len(candidates))[: int(fraction * len(candidates))]
    return np.sort(candidates[drawn])


def _given_classes(listing: Listing, labelled: Sequence[bool], params: DatasetParams) -> Sequence[int]:
    """Returns the known classes of a dataset that fixes its own split: those with a labelled image."""
    changed = params.changes_to_the_draw()
    if listing.labelled is not None and "imbalance" in changed:
        changed = [name for name in changed if name not in ("imbalance", "split_seed")]
    if changed:
        raise InputError(
            f"dataset.{changed[0]}: some images have no label, so the split is fixed and none is drawn. "
            "Remove the setting, or those images."
        )
    if all(labelled) or not any(labelled):
        lacking = "unlabelled" if any(labelled) else "labelled"
        raise InputError(f"dataset: no readable image is {lacking}, and GCD needs both kinds. Add some.")
    return sorted({index for index, has_label in zip(listing.classes, labelled, strict=True) if has_label})


def _known_classes(listing: Listing, present: Sequence[int], params: DatasetParams) -> Sequence[int]:
    if not present:
        raise InputError("dataset: it lists no training image. Check that the copy is complete.")
    if isinstance(params.known_classes, int):
        if params.known_classes > len(present):
            raise InputError(
                f"dataset.known_classes: {params.known_classes} is more than the dataset has. "
                f"The nearest valid value is {len(present)}."
            )
        return present[: params.known_classes]
    chosen = params.known_classes or listing.standard_known_classes or present[: max(1, len(present) // 2)]
    indices = {listing.name_of(index): index for index in present}
    if unknown := [name for name in chosen if isinstance(name, str) and name not in indices]:
        hint = did_you_mean(unknown[0], indices)
        raise InputError(f"dataset.known_classes: the dataset has no class {unknown[0]!r}.{hint}")
    known = [indices[each] if isinstance(each, str) else each for each in chosen]
    if absent := sorted(set(known) - set(present)):
        whose = "the list" if params.known_classes else "the standard split"
        raise InputError(
            f"dataset.known_classes: this copy has {len(present)} classes ({present[0]} to {present[-1]}), "
            f"and lacks {len(absent)} of {whose}, such as {absent[0]}. Set dataset.known_classes to a "
            f"count, such as {max(1, len(present) // 2)}, or to a list of classes that it has."
        )
    return known

"""Divides a dataset into the stages of continual GCD, with the draws of Happy (Ma et al., NeurIPS 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gcdbench.config.continual import Continual
from gcdbench.core.errors import InputError
from gcdbench.core.keys import key_of, stream
from gcdbench.data.datasets.base import UNLABELLED, Dataset, NoHeldOutError
from gcdbench.data.datasets.benchmark import Benchmark
from gcdbench.data.split import HeldOut, Split, load_split

Numbers = NDArray[np.int64]

_PUBLISHED_IMAGES = {"cifar100": (400, 25), "cub": (25, 5), "imagenet100": (1000, 60)}
"""The images that a stage has of each new class, and of each earlier one."""
_DEFAULT_SHARES = (0.8, 0.05)
"""The same for any other dataset, as shares of its median class. They are CIFAR-100's."""
_TEST_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class ContinualSplit(Split):
    """All the training images, of which each stage sees a part, and the test images.

    Classes are numbered in the order of their arrival.
    """

    stages: Sequence[Split] = field(kw_only=True)
    """Each stage's own images. Its `num_classes` counts the classes so far."""
    rows: Sequence[Numbers] = field(kw_only=True)
    """The places of each stage's images among all the training images."""

    @cached_property
    def fingerprint(self) -> str:
        return key_of([[stage.visible.images.fingerprint, stage.fingerprint] for stage in self.stages])

    def test_rows(self, stage: int) -> Numbers:
        """The places of the test images whose classes have arrived by a stage."""
        assert self.held_out is not None
        return np.flatnonzero(self.held_out.truth < (self.stages[stage].visible.num_classes or 0))


def load_stages(dataset: Dataset, settings: Continual) -> ContinualSplit:
    """Lists and hashes a dataset's images, and draws those of each stage."""
    whole, test, notes = _with_test_images(dataset, settings.data_fraction)
    assert whole.truth is not None
    classes = len(whole.class_names)
    known = whole.visible.num_known
    known = known if dataset.params.known_classes else min(known, classes // 2)
    if known < 2 or classes - known < settings.stages:
        raise InputError(
            f"continual.stages: stage 0 needs two classes and each of the {settings.stages} later stages "
            f"one, but {known} of the {classes} classes are known. Lower it, or set dataset.known_classes."
        )
    new, earlier = _images_of_a_class(dataset, whole.truth, settings)
    listed = _as_listed(whole)
    order, drawn = draw_stages(whole.truth[listed], known, new, earlier, settings, dataset.params.split_seed)

    # Ascending rows follow the images' hashes, so their order says nothing of their classes.
    rows, targets = [np.sort(listed[each]) for each in drawn], np.argsort(order)
    truth, names = targets[whole.truth], [whole.class_names[each] for each in order]
    labels = np.full_like(truth, UNLABELLED)
    labels[rows[0]] = truth[rows[0]]
    if empty := sorted(set(range(known)) - set(labels.tolist())):
        raise InputError(
            f"continual.labelled_fraction: the known class {names[empty[0]]!r} has too few images to have a "
            "labelled one. Raise it or continual.data_fraction, or add images."
        )
    arriving = (classes - known) // settings.stages
    counts = [known + stage * arriving for stage in range(len(rows))]
    visible = replace(whole.visible, labels=labels, num_known=known, num_classes=counts[-1])
    whole = replace(whole, visible=visible, truth=truth, known_names=names[:known], class_names=names)
    stages = [_only(whole, own, count) for own, count in zip(rows, counts, strict=True)]

    is_present = test.truth < classes
    test = HeldOut(test.images, np.where(is_present, targets[test.truth * is_present], classes))
    if not (test.truth < known).any():
        raise InputError("dataset: no test image is of a known class, so stage 0 cannot be scored. Add some.")
    unused = f" {classes - counts[-1]} of the classes never arrive." * (classes > counts[-1])
    notes.append(
        f"Stage 0 has {len(rows[0]):,} labelled images of {known} classes. Each of the {settings.stages} "
        f"later stages adds {arriving} more, with up to {new:,} unlabelled images of each new class and "
        f"{earlier:,} of each earlier one.{unused}"
    )
    return ContinualSplit(**vars(replace(whole, held_out=test, summary=notes)), stages=stages, rows=rows)


def draw_stages(
    classes: Numbers, known: int, new: int, earlier: int, settings: Continual, split_seed: int
) -> tuple[Numbers, list[Numbers]]:
    """Repeats the authors' draws with NumPy's legacy generator. Stages overlap, as theirs do.

    Args:
        classes: Each image's class, in the dataset's own order of images. The known classes come first.
        known: The number of known classes.
        new: The images of each new class in a stage. A smaller class gives all that it has.
        earlier: The images of each earlier class in a stage.
        settings: The settings under `continual`.
        split_seed: The seed of the known classes' images.

    Returns:
        The classes in the order of their arrival, and the positions of each stage's images.
    """

    def draw(images: Numbers, count: int) -> Numbers:
        return images[random.permutation(len(images))[:count]]

    members = [np.flatnonzero(classes == each) for each in range(classes.max() + 1)]
    labelled = []
    for own in members[:known]:
        random = np.random.RandomState(split_seed)
        labelled.append(draw(own, int(settings.labelled_fraction * len(own))))
    pools = list(map(np.setdiff1d, members, labelled))
    stages = [[draw(pool, earlier) for pool in pools] for _ in range(settings.stages)]

    random = np.random.RandomState(settings.order_seed)
    others = known + random.permutation(len(members) - known)
    arriving = len(others) // settings.stages
    for before, stage in enumerate(stages):
        stage += [
            draw(members[each], earlier if place < before * arriving else new)
            for place, each in enumerate(others[: (before + 1) * arriving])
        ]
    return np.concatenate([np.arange(known), others]), list(map(np.concatenate, [labelled, *stages]))


def _with_test_images(dataset: Dataset, fraction: float) -> tuple[Split, HeldOut, list[str]]:
    """Returns the training images, the test images, and sentences about them for the user."""
    try:
        has_test_images = bool(dataset.held_out_listing().pictures)
    except NoHeldOutError:
        has_test_images = False
    whole = load_split(dataset, held_out=has_test_images, describes_labels=False)
    if whole.truth is None:
        raise InputError(
            "continual: the stages are drawn by class, and some of the dataset's images have none. Leave "
            "those out, or remove `continual`."
        )
    truth, notes = whole.truth, list(whole.summary)
    if not (test := whole.held_out):
        shuffled = stream(dataset.params.split_seed, "test images").permutation(len(truth))
        rows = _first_of_each_class(truth, shuffled, _TEST_SHARE)
        test = HeldOut(whole.visible.images.only(rows), truth[rows])
        departure = whole.departure or "it has no test images" * isinstance(dataset, Benchmark)
        whole = _only(whole, np.setdiff1d(np.arange(len(truth)), rows))
        whole = replace(whole, departure=departure, is_reference=False)
        notes.append(f"The dataset has no test images, so {_TEST_SHARE:.0%} of each class are held out.")

    assert whole.truth is not None
    rows = _first_of_each_class(test.truth, np.arange(len(test.truth)), fraction)
    if not whole.is_reference:  # an official test set is scored whole, as in every published result
        trained_on = set(whole.visible.images.digests)
        rows = rows[[test.images.digests[row] not in trained_on for row in rows]]
    whole = _only(whole, _first_of_each_class(whole.truth, _as_listed(whole), fraction))
    return whole, HeldOut(test.images.only(rows), test.truth[rows]), notes


def _only(split: Split, rows: Numbers, classes: int | None = None) -> Split:
    """Selects some of a split's images, and gives them another number of classes if there is one."""
    assert split.truth is not None
    assert split.positions is not None
    visible = replace(
        whole := split.visible,
        images=whole.images.only(rows),
        labels=whole.labels[rows],
        num_classes=classes or whole.num_classes,
        groups=None if whole.groups is None else whole.groups[rows],
    )
    return replace(split, visible=visible, truth=split.truth[rows], positions=split.positions[rows])


def _as_listed(split: Split) -> Numbers:
    """Returns a split's rows in the dataset's own order."""
    assert split.positions is not None
    return np.argsort(split.positions)


def _first_of_each_class(classes: Numbers, order: Numbers, share: float) -> Numbers:
    """Returns the ascending rows of a share of each class, and of at least one, taken in some order."""
    members = (order[classes[order] == each] for each in np.unique(classes))
    return np.sort(np.concatenate([own[: max(1, round(share * len(own)))] for own in members]))


def _images_of_a_class(dataset: Dataset, classes: Numbers, settings: Continual) -> tuple[int, int]:
    """The images that a stage has of each new class, and of each earlier one."""
    if published := _PUBLISHED_IMAGES.get(dataset.params.name):
        defaults = settings.data_fraction * np.array(published)
    else:
        defaults = np.median(np.bincount(classes)) * np.array(_DEFAULT_SHARES)
    new, earlier = (max(1, round(float(each))) for each in defaults)
    return settings.new_images or new, earlier if settings.earlier_images is None else settings.earlier_images

"""Makes a smaller GCD problem from the labelled images alone, on which hyperparameters can be chosen."""

from collections.abc import Sequence

import numpy as np

from gcdbench.config.validation import Validation
from gcdbench.core.errors import InputError
from gcdbench.core.keys import stream
from gcdbench.data.datasets.base import UNLABELLED
from gcdbench.data.split import Split, Visible


def validation_split(visible: Visible, known_names: Sequence[str], settings: Validation) -> Split:
    """Hides all labels of some known classes and some labels of the others. The hidden ones are scored."""
    rows, random = np.flatnonzero(visible.labels >= 0), stream(settings.split_seed, "validation")
    classes = random.permutation(np.unique(visible.labels[rows]))
    if len(classes) < 2:
        raise InputError(
            "select: validation hides some known classes, and only one has labelled images. Label a second, "
            "or remove `select`."
        )
    known = len(classes) - int(np.clip(round(settings.hidden_classes * len(classes)), 1, len(classes) - 1))
    numbers = np.zeros(visible.num_known, dtype=np.int64)
    numbers[classes] = np.arange(len(classes))
    truth = numbers[visible.labels[rows]]

    labels = np.full_like(truth, UNLABELLED)
    for number in range(known):
        members = random.permutation(np.flatnonzero(truth == number))
        labels[members[int(settings.hidden_labels * len(members)) :]] = number
    names = [known_names[each] for each in classes]
    groups = None if visible.groups is None else visible.groups[rows]
    smaller = Visible(visible.images.only(rows), labels, known, len(classes), groups, visible.group_names)
    return Split(smaller, truth, names[:known], class_names=names)

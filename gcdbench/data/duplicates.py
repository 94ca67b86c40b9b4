"""Finds identical images by the hashes of their content."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gcdbench.core.errors import InputError, first_few
from gcdbench.data.datasets.base import UNLABELLED, Listing


def identical_groups(digests: Sequence[str]) -> list[list[int]]:
    """Returns the positions of the images in each group of two or more identical ones."""
    groups = defaultdict(list)
    for row, digest in enumerate(digests):
        groups[digest].append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def require_one_label_each(listing: Listing, groups: Iterable[Sequence[int]]) -> None:
    """Refuses identical images that are in different classes."""
    conflicts = []
    for rows in groups:
        by_class = {listing.classes[row]: listing.pictures[row].name for row in rows}
        by_class.pop(UNLABELLED, None)
        if len(by_class) > 1:
            conflicts.append(", ".join(f"{name} ({listing.name_of(n)})" for n, name in by_class.items()))
    if conflicts:
        raise InputError(
            "dataset: the same image has different labels. Keep one label for each, and remove the other "
            f"copies:\n{first_few(conflicts)}"
        )


def describe_copies(listing: Listing, groups: Sequence[Sequence[int]]) -> list[str]:
    """Returns a sentence on the identical images, or nothing if there are none."""
    if not groups:
        return []
    first, second = (listing.pictures[row].name for row in groups[0][:2])
    copies = sum(len(rows) - 1 for rows in groups)
    return [f"Images that are identical copies of another: {copies:,}, such as {second} of {first}."]

"""Finds identical images by the hashes of their content."""

from collections import defaultdict
from collections.abc import Sequence

from gcdbench.data.datasets.base import UNLABELLED, Listing
from gcdbench.data.images import Picture


def identical_groups(digests: Sequence[str]) -> list[list[int]]:
    """Returns the positions of the images in each group of two or more identical ones."""
    groups = defaultdict(list)
    for row, digest in enumerate(digests):
        groups[digest].append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def conflicts(listing: Listing) -> list[dict[Picture, str]]:
    """Returns each group of identical images that has two labels, with the name of each image's class."""
    found = []
    for rows in identical_groups([picture.digest() for picture in listing.pictures]):
        mentions = {
            (listing.pictures[row].name, listing.classes[row], listing.labelled and listing.labelled[row])
            for row in rows
        }
        names, classes, _ = map(set, zip(*mentions, strict=True))
        # A copy may lack its label, but a table may not list one file both with and without it.
        if len(classes - {UNLABELLED}) > 1 or len(mentions) > len(names):
            found.append({listing.pictures[row]: _label(listing, row) for row in rows})
    return found


def _label(listing: Listing, row: int) -> str:
    return "no label" if listing.classes[row] == UNLABELLED else listing.name_of(listing.classes[row])


def describe_copies(listing: Listing, groups: Sequence[Sequence[int]]) -> list[str]:
    """Returns a sentence on the identical images, or nothing if there are none."""
    if not groups:
        return []
    first, second = (listing.pictures[row].name for row in groups[0][:2])
    copies = sum(len(rows) - 1 for rows in groups)
    return [f"Images that are identical copies of another: {copies:,}, such as {second} of {first}."]

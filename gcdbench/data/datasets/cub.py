"""CUB-200-2011."""

from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import SSB_SPLIT, Archive, Benchmark, read_pairs
from gcdbench.data.images import Picture

_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt")


@register("dataset", "cub")
class Cub(Benchmark):
    """CUB-200-2011's birds, with the 100 known classes of the Semantic Shift Benchmark."""

    title = "CUB"
    citation = f"Wah et al., The Caltech-UCSD Birds-200-2011 Dataset, 2011; {SSB_SPLIT}"
    key = "cub"
    own_folders = ("CUB_200_2011", "images")
    tree = f"  CUB_200_2011/\n    {', '.join(_LISTS)}\n    images/001.Black_footed_Albatross/*.jpg"
    origin = (
        "It is at https://data.caltech.edu/records/65de6-vp158, for non-commercial research and education."
    )
    archives = (
        Archive(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            ("97eceeb196236b17998738112f37df78",),
        ),
    )

    def holds(self, folder: Path) -> bool:
        return any((folder / name).is_file() for name in _LISTS[1:])

    def read(self, *, training: bool) -> Listing:
        self.require(*_LISTS, "images")
        names = read_pairs(self.folder / _LISTS[0])
        classes, is_training = (_read_numbers(self.folder / name, names) for name in _LISTS[1:])
        # The order of images.txt, which is not that of the file names, decides which images are labelled.
        kept = [image for image in names if bool(is_training[image]) == training and classes[image] >= 1]
        return Listing(
            pictures=[Picture(names[image], self.folder / "images" / names[image]) for image in kept],
            classes=[classes[image] - 1 for image in kept],
        )


def _read_numbers(path: Path, images: dict[str, str]) -> dict[str, int]:
    entries = read_pairs(path)
    for image in images:
        if not entries.get(image, "").isdecimal():
            raise InputError(f"{path} has no number for image {image}. Restore the file from CUB's archive.")
    return {image: int(entries[image]) for image in images}

"""FGVC-Aircraft. As in the reference, the copyright banner stays on the images."""

from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.benchmark import SSB_SPLIT, Archive, Benchmark, read_pairs
from gcdbench.data.images import Picture

_TRAINING, _TEST = "images_variant_trainval.txt", "images_variant_test.txt"
_SITE = "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft"


@register("dataset", "aircraft")
class Aircraft(Benchmark):
    """FGVC-Aircraft's 100 variants, with the 50 known classes of the Semantic Shift Benchmark."""

    title = "FGVC-Aircraft"
    citation = f"Maji et al., Fine-Grained Visual Classification of Aircraft, 2013; {SSB_SPLIT}"
    key = "aircraft"
    own_folders = ("fgvc-aircraft-2013b", "data", "images")
    tree = f"  fgvc-aircraft-2013b/data/\n    {_TRAINING}, {_TEST}\n    images/0034309.jpg"
    origin = f"It is at {_SITE}, for non-commercial research only."
    archives = (
        Archive(
            f"{_SITE}/archives/fgvc-aircraft-2013b.tar.gz",
            ("d4acdd33327262359767eeaa97a4f732", "32eca553f897e747706144f3bb444df0"),
        ),
    )

    def holds(self, folder: Path) -> bool:
        return any((folder / name).is_file() for name in (_TRAINING, "variants.txt"))

    def read(self, *, training: bool) -> Listing:
        self.require(_TRAINING, "images")
        path = self.folder / (_TRAINING if training else _TEST)
        if not path.exists():
            raise self.no_held_out(f"{path} is missing. Restore it from the archive.")
        variants = read_pairs(path)
        indices = {name: index for index, name in enumerate(self.reference.class_names)}
        if unknown := set(variants.values()) - indices.keys():
            raise InputError(
                f"{path} names {min(unknown)!r}, which is not one of the 100 variants. Restore it from "
                "the archive."
            )
        return Listing(
            pictures=[Picture(f"{image}.jpg", self.folder / "images" / f"{image}.jpg") for image in variants],
            classes=[indices[variant] for variant in variants.values()],
        )

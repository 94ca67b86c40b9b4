"""What the datasets of users' own images share."""

import unicodedata
from abc import ABC
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from gcdbench.core.settings import NotInKey
from gcdbench.data.datasets.base import UNLABELLED, Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture

BenchmarkName = Literal["cub", "cars", "aircraft", "herbarium19", "cifar10", "cifar100", "imagenet100"]


class OwnParams(DatasetParams):
    recipe: Annotated[BenchmarkName | None, NotInKey()] = Field(
        None, description="the benchmark whose published settings the methods take"
    )
    skip_unreadable: Annotated[bool, NotInKey()] = Field(
        False, description="leave out unreadable images with a warning, in place of stopping"
    )


class OwnImages(Dataset, ABC):
    Params: ClassVar[type[DatasetParams]] = OwnParams
    citation = "the source of your images"

    params: OwnParams

    @property
    def skips_unreadable(self) -> bool:
        return self.params.skip_unreadable


def class_name(text: str) -> str:
    """Empty for no label. macOS spells accents in another way than other systems do."""
    name = unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()
    return "" if name.casefold() in ("unlabelled", "unlabeled") else name


def by_name(pictures: Sequence[Picture], labels: Sequence[str]) -> Listing:
    """Classes are numbered in the order of their sorted names."""
    names = [class_name(label) for label in labels]
    class_names = dict(enumerate(sorted(set(names) - {""})))
    indices = {name: index for index, name in class_names.items()}
    return Listing(pictures, [indices.get(name, UNLABELLED) for name in names], class_names=class_names)

"""What a dataset declares and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from gcdbench.core.errors import InputError
from gcdbench.core.registry import Component, ComponentSpec
from gcdbench.core.settings import Seed, problem
from gcdbench.data.images import Picture

UNLABELLED = -1


@dataclass(frozen=True)
class Listing:
    """Images in the dataset's own order, which the labelled draw depends on."""

    pictures: Sequence[Picture]
    classes: Sequence[int]
    """If any is `UNLABELLED`, the split is the listing's own, and nothing can be scored."""
    standard_known_classes: Sequence[int] = ()
    """If empty, the first half of the classes."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    departure: str = ""
    """Why a copy of a benchmark cannot give the reference split."""

    def name_of(self, index: int) -> str:
        return self.class_names.get(index, str(index))

    def only(self, rows: Sequence[int]) -> Self:
        return replace(
            self, pictures=[self.pictures[row] for row in rows], classes=[self.classes[row] for row in rows]
        )


def _check_known_classes(value: Any) -> Any:
    if isinstance(value, list | tuple) and value:
        indices = all(type(item) is int and item >= 0 for item in value)
        if indices or all(isinstance(item, str) for item in value):
            if len(set(value)) < len(value):
                raise problem(f"lists a class twice: {list(value)}. List each once.")
            return tuple(value)
    if value is None or (type(value) is int and value >= 1):
        return value
    raise problem(
        f"expected a count (the first n classes), a list of indices from 0 or a list of names, got {value!r}."
    )


KnownClasses = Annotated[
    int | tuple[int, ...] | tuple[str, ...] | None, BeforeValidator(_check_known_classes)
]


class DatasetParams(ComponentSpec):
    known_classes: KnownClasses = Field(
        None, description="a count (the first n), or a list of indices or names; unset for the standard split"
    )
    labelled_fraction: float = Field(0.5, gt=0, le=1, description="labelled share of the known-class images")
    split_seed: Seed = Field(0, description="seed of the labelled draw")

    def changes_to_the_draw(self) -> list[str]:
        fields = DatasetParams.model_fields.items()
        return [name for name, field in fields if name != "name" and getattr(self, name) != field.default]


class Dataset(Component, ABC):
    kind = "dataset"
    Params: ClassVar[type[DatasetParams]] = DatasetParams
    least_params = DatasetParams
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Defaults for the rest of a spec."""

    def __init__(self, params: DatasetParams) -> None:
        self.params = params

    @property
    def skips_unreadable(self) -> bool:
        return False

    @abstractmethod
    def listing(self) -> Listing: ...

    def held_out_listing(self) -> Listing:
        """The test split, which training never sees."""
        raise InputError(
            f"held_out: the dataset '{self.params.name}' has no held-out split. Set it to false."
        )

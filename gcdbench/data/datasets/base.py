"""What a dataset declares and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from gcdbench.data.images import Picture
from gcdbench.errors import InputError
from gcdbench.registry import Component, ComponentSpec
from gcdbench.settings import Seed, problem


@dataclass(frozen=True)
class Listing:
    """Images in the dataset's own order, which the labelled draw depends on."""

    pictures: Sequence[Picture]
    classes: Sequence[int]
    standard_known_classes: Sequence[int]


def _check_known_classes(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(type(item) is int and item >= 0 for item in value):
        if len(set(value)) < len(value):
            raise problem(f"lists a class twice: {list(value)}. List each once.")
        return tuple(value)
    if value is None or (type(value) is int and value >= 1):
        return value
    raise problem(f"expected a count (the first n classes) or a list of indices from 0, got {value!r}.")


class DatasetParams(ComponentSpec):
    known_classes: Annotated[int | tuple[int, ...] | None, BeforeValidator(_check_known_classes)] = Field(
        None, description="a count (the first n) or a list of indices; unset for the standard split"
    )
    labelled_fraction: float = Field(0.5, gt=0, le=1, description="labelled share of the known-class images")
    split_seed: Seed = Field(0, description="seed of the labelled draw")


class Dataset(Component, ABC):
    Params: ClassVar[type[DatasetParams]] = DatasetParams
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Defaults for the rest of a spec."""

    def __init__(self, params: DatasetParams) -> None:
        self.params = params

    @abstractmethod
    def listing(self) -> Listing: ...

    def held_out_listing(self) -> Listing:
        """The test split, which training never sees."""
        raise InputError(
            f"held_out: the dataset '{self.params.name}' has no held-out split. Set it to false."
        )

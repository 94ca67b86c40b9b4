"""The base class of datasets, their common settings, and the list of images that they return."""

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
_APPLIED_BY_GCDBENCH = object()
"""Marks a setting that gcdbench applies. A plugin that declares its own loses the mark, and applies it."""


class NoHeldOutError(InputError):
    """Raised for the test images of a dataset, or of a copy, that has none."""


@dataclass(frozen=True)
class Listing:
    """The images of a dataset with their classes, before any label is hidden.

    The labelled images are drawn by their position, so a dataset must always list them in the same order.

    Attributes:
        pictures: The images.
        classes: The class index of each image, from 0. If any is -1 (no label), the images with a class are
            the labelled set, no split is drawn, and no accuracy can be computed.
        standard_known_classes: The indices of the known classes, unless the config sets others. If empty,
            the first half of the classes are known.
        class_names: The name of each class index. An index without a name is shown as a number.
        departure: Why this copy of a benchmark cannot give the reference split. Empty if it can.
        labelled: Whether each image is labelled, for a dataset that fixes its own split and also has the
            true class of every image. If None, the split is drawn.
        notes: Sentences that tell the user how the files were read. They are shown before any work.
        warnings: Doubts about the data, by a short name. They are stored with every run.
        groups: The name of each image's group, such as its domain. Runs then also score each group.

    Examples:
        >>> from pathlib import Path
        >>> pictures = [Picture(name, Path(name)) for name in ("a.jpg", "b.jpg")]
        >>> Listing(pictures, classes=[0, 1], class_names={0: "robin", 1: "wren"}).name_of(1)
        'wren'
    """

    pictures: Sequence[Picture]
    classes: Sequence[int]
    standard_known_classes: Sequence[int] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)
    departure: str = ""
    labelled: Sequence[bool] | None = None
    notes: Sequence[str] = ()
    warnings: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.groups is not None and len(self.groups) != len(self.pictures):
            raise InputError(
                f"dataset: the listing has {len(self.pictures):,} images and {len(self.groups):,} `groups`. "
                "Give the group of each image."
            )

    def name_of(self, index: int) -> str:
        """Looks up the name of a class.

        Args:
            index: A class index.

        Returns:
            Its name, or the index as text if it has none.
        """
        return self.class_names.get(index, str(index))

    def only(self, rows: Sequence[int]) -> Self:
        """Selects some of the images.

        Args:
            rows: The positions of the images to keep, in their new order.

        Returns:
            A listing of those images.
        """
        return replace(
            self,
            pictures=[self.pictures[row] for row in rows],
            classes=[self.classes[row] for row in rows],
            labelled=None if self.labelled is None else [self.labelled[row] for row in rows],
            groups=None if self.groups is None else [self.groups[row] for row in rows],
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
    """The settings that every dataset has. A dataset's own `Params` extends this class."""

    known_classes: KnownClasses = Field(
        None,
        description="The known classes: a count (the first n), or a list of indices or names. By default "
        "the dataset's standard split.",
    )
    labelled_fraction: float = Field(
        0.5, gt=0, le=1, description="The fraction of the known classes' images that is labelled."
    )
    split_seed: Seed = Field(0, description="Seed of the draw of the labelled images, and of `imbalance`.")
    imbalance: Annotated[float, _APPLIED_BY_GCDBENCH] = Field(
        1.0,
        ge=1,
        le=1000,
        description="Makes the dataset long-tailed: the classes keep from all down to 1/imbalance of their "
        "images.",
    )

    def changes_to_the_draw(self) -> list[str]:
        """Finds the settings that make the split differ from the standard one.

        Returns:
            The names of those that are not at their default.
        """
        names = [name for name in DatasetParams.model_fields if name not in ("name", "imbalance")]
        changed = [name for name in names if getattr(self, name) != DatasetParams.model_fields[name].default]
        is_inherited = _APPLIED_BY_GCDBENCH in type(self).model_fields["imbalance"].metadata
        return [*changed, "imbalance"] if is_inherited and self.imbalance != 1 else changed


class Dataset(Component, ABC):
    """The base class of datasets. A dataset lists its images, and gcdbench draws the split.

    Args:
        params: The dataset's settings, an instance of its `Params`.

    Attributes:
        recipe: Defaults that the dataset sets for other sections of a config, such as
            `{"augmentation": {"flip": False}}`.
    """

    kind = "dataset"
    Params: ClassVar[type[DatasetParams]] = DatasetParams
    least_params = DatasetParams
    recipe: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, params: DatasetParams) -> None:
        self.params = params

    @property
    def skips_unreadable(self) -> bool:
        """Whether unreadable images are left out with a warning. Otherwise they are an error."""
        return False

    @abstractmethod
    def listing(self) -> Listing:
        """Lists the training images.

        Returns:
            Every training image with its true class, in the same order on every call.
        """

    def held_out_listing(self) -> Listing:
        """Lists the test images, which training never sees. `held_out` and `continual` score them.

        Returns:
            Every test image with its true class, numbered as in `listing`.

        Raises:
            InputError: If the dataset has no test split, which is the default.
        """
        raise NoHeldOutError(
            f"held_out: the dataset '{self.params.name}' has no held-out split. Set it to false."
        )

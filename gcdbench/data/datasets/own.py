"""What the datasets of users' own images share: their settings, and the meaning of a label."""

import json
import math
import re
import unicodedata
from abc import ABC
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from gcdbench.core.errors import InputError
from gcdbench.core.settings import Location, NotInKey, problem
from gcdbench.data.datasets.base import UNLABELLED, Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture

BenchmarkName = Literal["cub", "cars", "aircraft", "herbarium19", "cifar10", "cifar100", "imagenet100"]
Place = Callable[[int], str]
"""Says where the label at a position was written, such as "labels.csv, line 6"."""

FILLER = r"(?:images?|imgs?|photos?|pictures?|pics|files|samples|data|set|pool|\d)*"
"""Matches the words that people add to a folder's name without changing what it means."""
_NO_LABEL = re.compile(rf"{FILLER}(?:(?:un|not)labell?ed|untagged|unannotated|nolabels?){FILLER}")
_NO_CLASS = (
    "unknowns?|undefined|unclassified|uncategori[sz]ed|unsorted|unassigned|unidentified|tolabel|tosort|test|"
    "testing|val|validation"
)
_BARE_WORDS = re.compile(rf"na|nan|none|null|nil|unk|tbd|todo|unlabell?ed|{_NO_CLASS}")
_DOUBTFUL_NAMES = re.compile(rf".*unlabel.*|(?:{_NO_CLASS}){FILLER}")
_DOUBTFUL_SIGNS = re.compile(r"-1|-100|-99+|\?+|-+|\\n|-?inf|#[a-z/0]+[!?]")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_ALWAYS_NO_LABEL = ("unlabelled", "unlabeled")
SKIP_CONFLICTS = "Keep one label for each, or set dataset.skip_conflicts to true to leave these images out"


def _as_name(value: Any) -> Any:
    """YAML reads a name such as -1 or 2024 as a number."""
    return str(value) if type(value) in (int, float) else value


def _as_names(value: Any) -> Any:
    if value is None:
        return None
    names = tuple(map(_as_name, value if isinstance(value, list | tuple) else [value]))
    if not all(isinstance(name, str) for name in names):
        raise problem(f"expected a name or a list of names, got {value!r}. Put quotes around each name.")
    return names


_Column = Annotated[str | None, BeforeValidator(_as_name)]
_Names = Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)]


class OwnParams(DatasetParams):
    recipe: Annotated[BenchmarkName | None, NotInKey()] = Field(
        None, description="The benchmark whose published hyperparameters the methods use."
    )
    skip_unreadable: Annotated[bool, NotInKey()] = Field(
        False, description="Whether to leave out unreadable images with a warning, instead of stopping."
    )
    skip_conflicts: Annotated[bool, NotInKey()] = Field(
        False,
        description="Whether to leave out images that have two labels with a warning, instead of stopping.",
    )
    numeric_labels: Annotated[bool, NotInKey()] = Field(
        True,
        description="Whether classes named by numbers sort as numbers, and a table's 1.0 is the label 1. "
        "Otherwise they are text, and 10 comes before 2.",
    )
    bit_depth: Annotated[int | None, NotInKey()] = Field(
        None,
        ge=8,
        le=16,
        description="The number of bits at which a 16-bit image is white. By default the smallest of 8, 10, "
        "12, 14 and 16 that holds the values of all images, apart from hot pixels.",
    )
    unlabelled: _Names = Field(
        None,
        description="The folder names or labels that mean no label, such as [NA]. Once this is set, any "
        "other name is a class, except `unlabelled` and an empty label.",
    )
    path_column: _Column = Field(None, description="The heading of a table's column of image paths.")
    label_column: _Names = Field(
        None, description="The heading of a table's column of labels, or a list of its one-hot columns."
    )
    truth_column: _Column = Field(
        None,
        description="The heading of a column with the true class of every image. The labels then fix the "
        "split, and the images without one are scored.",
    )
    group_column: _Column = Field(
        None,
        description="The heading of a column with each image's group, such as its domain. Runs then also "
        "score each group.",
    )
    image_folder: Annotated[Location | None, NotInKey()] = Field(
        None, description="The folder that holds a table's images. By default the table's own."
    )
    encoding: _Column = Field(
        None,
        description="A table's text encoding, such as gbk or cp1251. By default UTF-8, UTF-16 with a byte "
        "order mark, or Windows-1252.",
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise problem(
                f"{name!r} is not a text encoding. Give one such as utf-8, gbk or cp1251."
            ) from None
        return name


class OwnImages(Dataset, ABC):
    """The base class of the datasets `folder` and `table`."""

    Params: ClassVar[type[DatasetParams]] = OwnParams
    citation = "the source of your images"

    params: OwnParams

    @property
    def skips_unreadable(self) -> bool:
        return self.params.skip_unreadable


def letters_of(text: str) -> str:
    """Returns a name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def plain_number(text: str) -> str:
    """Turns 1.0 into 1, as pandas writes it in a column with gaps, and so too NumPy's 1.00e+00."""
    if text.isdecimal():  # East Asian keyboards type wide digits
        return unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+[01]\d", text) and (number := Decimal(text)) % 1 == 0:
        return str(int(number))
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def is_word_for_nothing(text: str) -> bool:
    """Whether a text is just a word that people and programs write for "no class", such as NA or -1."""
    return bool(_BARE_WORDS.fullmatch(letters_of(text)) or _DOUBTFUL_SIGNS.fullmatch(_as_marker(text)))


def _may_mean_nothing(name: str) -> bool:
    """People add to such a word when they name a folder, as in `unknown_2` or `test images`."""
    return is_word_for_nothing(name) or bool(_DOUBTFUL_NAMES.fullmatch(letters_of(name)))


def class_name(text: str, params: OwnParams) -> str:
    """Returns the class that a label or a folder's name stands for, or "" if it means no label."""
    name = _tidy(text)
    if params.unlabelled is None:
        return "" if _NO_LABEL.fullmatch(letters_of(name)) else name
    markers = {_as_marker(_tidy(each)) for each in (*params.unlabelled, *_ALWAYS_NO_LABEL)}
    return "" if _as_marker(name) in markers else name


def group_name(text: str, params: OwnParams) -> str:
    """Returns the group that a cell stands for."""
    return plain_number(_tidy(text)) if params.numeric_labels else _tidy(text)


def by_name(pictures: Sequence[Picture], labels: Sequence[str], params: OwnParams, place: Place) -> Listing:
    """Numbers the classes in the order of their sorted names, with those that are numbers first."""

    def rank(name: str) -> tuple[float, str]:
        return float(name) if params.numeric_labels and _NUMBER.fullmatch(name) else math.inf, name

    meanings = {label: class_name(label, params) for label in set(labels)}
    names = [meanings[label] for label in labels]
    class_names = dict(enumerate(sorted(set(names) - {""}, key=rank)))
    indices = {name: index for index, name in class_names.items()}
    require_plain_classes(labels, params, place)
    markers = sorted(repr(label) for label, name in meanings.items() if label.strip() and not name)
    return Listing(
        pictures,
        [indices.get(name, UNLABELLED) for name in names],
        class_names=class_names,
        notes=[f"Taken to mean no label: {', '.join(markers)}."] if markers else [],
    )


def require_plain_classes(labels: Sequence[str], params: OwnParams, place: Place) -> None:
    """Refuses a label that may be a class or mean no label, until `unlabelled` says which."""
    meanings = {label: class_name(label, params) for label in dict.fromkeys(labels)}
    doubtful = [label for label, name in meanings.items() if _may_mean_nothing(name)]
    if not doubtful or params.unlabelled is not None:
        return
    # The setting replaces the names that are recognised now, so the advice must repeat them.
    markers = [
        label
        for label, name in meanings.items()
        if not name and _as_marker(_tidy(label)) not in ("", *_ALWAYS_NO_LABEL)
    ]
    if_no_label, if_class = (
        json.dumps(each, ensure_ascii=False) for each in (markers + doubtful[:20], markers)
    )
    raise InputError(
        f"{place(labels.index(doubtful[0]))}: {doubtful[0]!r} may be a class, or mean no label. Set "
        f"dataset.unlabelled to {if_no_label} if it means no label, or to {if_class} if it is a class."
    )


def require_plain_indices(listing: Listing, params: OwnParams) -> None:
    """Refuses `known_classes` whose numbers mean some classes as indices, and others as names."""
    if not (params.numeric_labels and isinstance(params.known_classes, tuple)):
        return
    by_number = {float(name): name for name in listing.class_names.values() if _NUMBER.fullmatch(name)}
    numbers = [each for each in params.known_classes if isinstance(each, int)]
    as_names = [by_number[number] for number in numbers if number in by_number]
    as_indices = [listing.class_names.get(number) for number in numbers]
    if len(as_names) == len(numbers) and set(as_names) != set(as_indices):
        raise InputError(
            f"dataset.known_classes: the classes are named by numbers, and {numbers} would count them from 0 "
            f"in their order. Give their names in quotes, such as {json.dumps(as_names)}."
        )


def require_distinct_names(listing: Listing, place: Place, other_fix: str = "") -> None:
    """Refuses two classes whose names differ only in case or spacing, which is usually a typing slip."""
    spellings: dict[str, int] = {}
    for index in dict.fromkeys(each for each in listing.classes if each != UNLABELLED):
        first = spellings.setdefault(" ".join(listing.name_of(index).casefold().split()), index)
        if first != index:
            raise InputError(
                f"{place(listing.classes.index(index))}: the classes {listing.name_of(first)!r} and "
                f"{listing.name_of(index)!r} differ only in case or spacing. Spell them alike, or give two "
                f"classes clearly different names.{other_fix}"
            )


def _tidy(text: str) -> str:
    # macOS composes accented letters differently from other systems.
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _as_marker(name: str) -> str:
    return plain_number(name.casefold())

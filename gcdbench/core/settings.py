"""The strict base of all settings, and what of them enters a stage's key."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, EnumType
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticCustomError

from gcdbench.core.errors import InputError, suggest
from gcdbench.core.files import absolute


@dataclass(frozen=True)
class NotInKey:
    """Marks a field that cannot change a result."""


@dataclass(frozen=True)
class AddedLater:
    """Marks a field that released keys lack. It stays out of them while it has the value they assumed."""

    old_value: Any


def problem(message: str, field: str = "") -> PydanticCustomError:
    """An error for a validator to raise. `field` is the culprit's path below the value being validated."""
    return PydanticCustomError("setting", "{message}", {"message": message, "field": field})


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise problem(f"unknown key. {suggest(key, cls.model_fields)}", str(key))
        return data | {name: read(data[name]) for name, read in _readers(cls).items() if name in data}

    def identity(self) -> dict[str, Any]:
        """The values that a result depends on, as JSON."""
        return self._identity_without(set())

    def _identity_without(self, fields: set[str]) -> dict[str, Any]:
        values = self.model_dump(mode="json", exclude=fields or None)
        for name, marks in _key_marks(type(self)).items():
            value = getattr(self, name)
            if marks and (NotInKey() in marks or AddedLater(value) in marks):
                values.pop(name, None)
            elif isinstance(values.get(name), dict) and isinstance(value, Settings):
                values[name] = value.identity()
        return values

    def locations(self) -> list[Path]:
        """Paths are no part of an identity, but two of them may hold different data."""
        return [value for value in flatten(self.model_dump()).values() if isinstance(value, Path)]

    @classmethod
    def leaves(cls) -> dict[str, FieldInfo]:
        """Every key that can be set, in dotted form."""
        leaves: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                leaves |= {f"{name}.{path}": leaf for path, leaf in field.annotation.leaves().items()}
            else:
                leaves[name] = field
        return leaves


@cache
def _key_marks(model: type[Settings]) -> dict[str, list[NotInKey | AddedLater]]:
    fields = model.model_fields.items()
    return {
        name: [mark for mark in field.metadata if isinstance(mark, NotInKey | AddedLater)]
        for name, field in fields
    }


@cache
def _readers(model: type[Settings]) -> dict[str, Callable[[Any], Any]]:
    """For the types that YAML writes as something else, and that strict validation would refuse."""

    def is_written_otherwise(annotation: Any) -> bool:
        if get_origin(annotation) in (Union, UnionType):
            return any(map(is_written_otherwise, get_args(annotation)))
        return (
            annotation in (tuple, Path) or get_origin(annotation) is tuple or isinstance(annotation, EnumType)
        )

    def read(name: str, adapter: TypeAdapter[Any], value: Any) -> Any:
        try:
            typed = (
                value
                if isinstance(value, Enum)
                else adapter.validate_json(json.dumps(value, default=str), strict=True)
            )
        except ValidationError as error:
            raise problem(str(explain(error)), name) from None
        return absolute(typed) if isinstance(typed, Path) else typed

    return {
        name: partial(read, name, TypeAdapter(field.annotation or Any))
        for name, field in model.model_fields.items()
        if is_written_otherwise(field.annotation)
        and not any(isinstance(mark, BeforeValidator) for mark in field.metadata)
    }


def _as_path(value: Any) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise problem(f"expected a path, got {value!r}. Put quotes around a name that looks like a number.")
    return absolute(value)


Location = Annotated[Path, BeforeValidator(_as_path), NotInKey()]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def within(path: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of some others, or lies below one."""
    return any(path == section or path.startswith(f"{section}.") for section in sections)


def explain(error: ValidationError, parent: str = "") -> InputError:
    """One line a mistake, with the field, the value and the fix."""
    return InputError("\n".join(dict.fromkeys(_explain_one(details, parent) for details in error.errors())))


def validated(model: type[Settings], values: Any, field: str) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise explain(error, field) from None


def _explain_one(details: ErrorDetails, parent: str) -> str:
    context, got = details.get("ctx", {}), details["input"]
    field = ".".join(str(part) for part in (parent, *details["loc"], context.get("field", "")) if part != "")
    match details["type"]:
        case "setting":
            message = details["msg"]
        case "missing":
            message = "is required. Add it to the config."
        case "literal_error":
            choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            message = f"{got!r} is not allowed. {suggest(got, choices)}"
        case "less_than_equal":
            message = f"{got!r} is too large. The nearest valid value is {context['le']}."
        case "greater_than_equal":
            message = f"{got!r} is too small. The nearest valid value is {context['ge']}."
        case "model_type":
            message = f"expected a mapping of settings, got {got!r}."
        case _:
            message = f"{details['msg'].replace('Input should', 'should')}, got {got!r}."
            if isinstance(got, list) and details["type"].endswith("_type"):
                message += " To try several values, list them under `grid`."
    return f"{field}: {message}" if field else message


def varying(
    rows: Iterable[Mapping[str, Any]],
    group: Callable[[Mapping[str, Any], str], object] = lambda row, key: None,
) -> list[str]:
    """The keys that take several values, among the rows that have them and are of one group."""
    values: defaultdict[tuple[str, object], set[str]] = defaultdict(set)
    for row in rows:
        for key, value in row.items():
            values[key, group(row, key)].add(repr(value))
    return list(dict.fromkeys(key for (key, _), seen in values.items() if len(seen) > 1))


def telling_apart(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The same, without a parameter that differs only from one method or component to the next."""

    def owners(row: Mapping[str, Any], key: str) -> object:
        name = f"{key.partition('.')[0]}.name"
        return row.get("method.name"), None if key == name else row.get(name)

    return varying(rows, owners)


def short_name(path: str) -> str:
    """A dotted key without its section, for labels and headings."""
    section, _, rest = path.partition(".")
    return section if rest in ("", "name") else path if rest in ("version", "code") else rest

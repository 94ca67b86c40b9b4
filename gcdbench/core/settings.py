"""The strictly validated base class of all settings, and which of their values enter a run's hash."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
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
from gcdbench.core.keys import content_digest


@dataclass(frozen=True)
class NotInKey:
    """Marks a parameter that cannot change a result, and so stays out of the run's hash.

    Write it as `log_file: Annotated[Location, NotInKey()]`.
    """


@dataclass(frozen=True)
class _PathNotInKey:
    """Marks a `Location`: the path stays out of the hash, although the file's content enters it."""


def problem(message: str, field: str = "") -> PydanticCustomError:
    """Makes an error for a validator to raise. `field` is the wrong setting's path below the value."""
    return PydanticCustomError("setting", "{message}", {"message": message, "field": field})


class Settings(BaseModel):
    """An immutable group of settings that refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise problem(f"unknown key. {suggest(key, cls.model_fields)}", str(key))
        data = _default_paths(cls) | data
        return data | {name: read(data[name]) for name, read in _readers(cls).items() if name in data}

    def identity(self) -> dict[str, Any]:
        """Collects the values that a result depends on.

        Returns:
            The settings as JSON values, without paths and without those that cannot change a result.
        """
        return self._identity_without(set())

    def _identity_without(self, fields: set[str]) -> dict[str, Any]:
        values = self.model_dump(mode="json", exclude=fields or None)
        for name, marks in _key_marks(type(self)).items():
            value = getattr(self, name)
            if marks:
                values.pop(name, None)
            elif isinstance(values.get(name), dict) and isinstance(value, Settings):
                values[name] = value.identity()
        return values

    def file_digests(self, skip: Collection[str] = ()) -> dict[str, Any]:
        """Hashes the content of the files and folders that the settings name.

        Args:
            skip: The names of settings to leave out. Those that are marked `NotInKey` always are.

        Returns:
            The entries of `identity()` that hold such a path, with `content:HASH` in place of each path.
        """

        def hashed(value: Any, plain: Any) -> Any:
            """`plain` is the same value as JSON."""
            if isinstance(value, Path) and value.exists():
                try:
                    return f"content:{content_digest(value)}"
                except OSError as error:
                    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
            if isinstance(value, Settings):
                return value.identity() | value.file_digests()
            if isinstance(value, dict):
                return dict(zip(plain, map(hashed, value.values(), plain.values()), strict=True))
            return list(map(hashed, value, plain)) if isinstance(value, list | tuple) else plain

        found = {}
        for name in _path_fields(type(self)):
            value, marks = getattr(self, name), _key_marks(type(self))[name]
            if name not in skip and NotInKey() not in marks:
                plain = self.model_dump(mode="json", include={name})[name]
                if (content := hashed(value, plain)) != plain:
                    found[name] = content
        return found

    def locations(self) -> list[Path]:
        """Lists the files and folders that the settings name.

        Returns:
            Their absolute paths.
        """
        return [value for value in flatten(self.model_dump()).values() if isinstance(value, Path)]

    @classmethod
    def leaves(cls) -> dict[str, FieldInfo]:
        """Lists every key that can be set.

        Returns:
            The pydantic field of each key, by its dotted path.
        """
        leaves: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                leaves |= {f"{name}.{path}": leaf for path, leaf in field.annotation.leaves().items()}
            else:
                leaves[name] = field
        return leaves


@cache
def _key_marks(model: type[Settings]) -> dict[str, list[object]]:
    fields = model.model_fields.items()
    return {
        name: [mark for mark in field.metadata if isinstance(mark, NotInKey | _PathNotInKey)]
        for name, field in fields
    }


@cache
def _path_fields(model: type[Settings]) -> list[str]:
    """Returns the fields that can hold a path, at any depth."""
    return [name for name, field in model.model_fields.items() if _holds_paths(field.annotation, (model,))]


def _holds_paths(annotation: Any, seen: tuple[type, ...]) -> bool:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Settings):
        fields = annotation.model_fields.values() if annotation not in seen else ()
        return any(_holds_paths(field.annotation, (*seen, annotation)) for field in fields)
    return annotation is Path or any(_holds_paths(part, seen) for part in get_args(annotation))


@cache
def _default_paths(model: type[Settings]) -> dict[str, str | Path]:
    """Returns the defaults that are paths. They are validated like typed ones, which makes them absolute."""
    defaults = {name: model.model_fields[name].default for name in _path_fields(model)}
    return {
        name: default for name, default in defaults.items() if default and isinstance(default, str | Path)
    }


@cache
def _readers(model: type[Settings]) -> dict[str, Callable[[Any], Any]]:
    """Returns converters for tuples, paths and enums, which YAML writes as lists and strings."""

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


Location = Annotated[Path, BeforeValidator(_as_path), _PathNotInKey()]
"""The type of a parameter that names a file or folder. Its content enters a run's hash, not its path."""
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def varying(
    rows: Iterable[Mapping[str, Any]],
    group: Callable[[Mapping[str, Any], str], object] = lambda row, key: None,
) -> list[str]:
    """The keys that take several values among the rows that have them and are in the same `group`."""
    values: defaultdict[tuple[str, object], set[str]] = defaultdict(set)
    for row in rows:
        for key, value in row.items():
            values[key, group(row, key)].add(repr(value))
    return list(dict.fromkeys(key for (key, _), seen in values.items() if len(seen) > 1))


def within(path: str, sections: Iterable[str]) -> bool:
    """Tells whether a dotted key is one of `sections`, or lies below one."""
    return any(path == section or path.startswith(f"{section}.") for section in sections)


def explain(error: ValidationError, parent: str = "") -> InputError:
    """Rewords pydantic's error as one line for each mistake, with the field, the value and the fix."""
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

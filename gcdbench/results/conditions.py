"""Reads the `KEY=VALUE` conditions of `--where` and `--baseline`, and the keys of `--pool`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from gcdbench.config.reading import parse_override
from gcdbench.core.errors import InputError, did_you_mean, suggest
from gcdbench.core.registry import KINDS
from gcdbench.results.rows import SHORT_NAMES, Row

Conditions = Mapping[str, tuple[Any, ...]]
"""The allowed values of each dotted key. A row must have one of them for every key."""


def read_conditions(texts: Iterable[str], rows: Sequence[Row], option: str) -> Conditions:
    """Parses conditions, and refuses a key or a value that none of the rows has. Errors name `option`."""
    conditions = parse_conditions(texts, rows, option)
    for path, values in conditions.items():
        key = path.removesuffix(".name")
        setting_named(key, rows, option)
        present = _values_of(path, rows)
        if absent := [value for value in values if value not in present]:
            choices = {str(each) or "none" for each in present}
            raise InputError(
                f"{option}: no row has {as_text({path: (absent[0],)})}. {suggest(absent[0], choices)}"
            )
    return conditions


def parse_conditions(texts: Iterable[str], rows: Sequence[Row], option: str) -> Conditions:
    """Repeating a key allows several values. A file may be given by its name or by its whole path."""
    conditions: dict[str, tuple[Any, ...]] = {}
    for text in listed(texts):
        key, typed = _split(text, option)
        path = _path_of(key)
        if typed not in (present := _values_of(path, rows)):
            typed = next((each for each in present if _is_named(each, typed)), typed)
        if typed not in (known := conditions.get(path, ())):
            conditions[path] = (*known, typed)
    return conditions


def setting_named(key: str, rows: Sequence[Row], option: str) -> str:
    """Returns the dotted key of a setting that some row has. It may be given as its column's name."""
    path = _path_of(key)
    if not any(path in row.settings for row in rows):
        known = {each.removesuffix(".name") for row in rows for each in row.settings}
        endings = sorted(each for each in known if each.endswith(f".{key}"))
        endings.sort(key=lambda each: each.count("."))  # `lr` more likely means training.lr than ffn.fit.lr
        hint = f" Did you mean '{endings[0]}'?" if endings else did_you_mean(key, known)
        raise InputError(f"{option}: no row has the setting '{key}'.{hint} Give a column's name.")
    return path


def satisfies(row: Row, conditions: Conditions) -> bool:
    return all(path in row.settings and row.settings[path] in values for path, values in conditions.items())


def as_text(conditions: Conditions) -> str:
    """Writes conditions as a user would type them, such as `method=simgcd|selex ffn=standard`."""
    return " ".join(
        f"{path.removesuffix('.name')}={'|'.join(str(value) or 'none' for value in values)}"
        for path, values in conditions.items()
    )


def listed(texts: Iterable[str]) -> list[str]:
    """Lets a caller give one text in place of a list."""
    return [texts] if isinstance(texts, str) else list(texts)


def _path_of(key: str) -> str:
    key = key.replace("η", "eta")
    return SHORT_NAMES.get(key) or (f"{key}.name" if key in KINDS else key)


def _values_of(path: str, rows: Sequence[Row]) -> list[Any]:
    return [row.settings[path] for row in rows if path in row.settings]


def _split(text: str, option: str) -> tuple[str, Any]:
    try:
        key, value = parse_override(text)
    except InputError:
        raise InputError(f"{option} {text}: expected KEY=VALUE, such as method=simgcd.") from None
    if key == "addons":
        names = value if isinstance(value, list) else [] if value is None else str(value).split()
        return key, " ".join(sorted(set(map(str, names)) - {"none"}))
    return key, value


def _is_named(setting: Any, typed: Any) -> bool:
    parts = PurePath(setting).parts if isinstance(setting, str) else ()
    return bool(parts) and PurePath(str(typed)).parts[-len(parts) :] == parts

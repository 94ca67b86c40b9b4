"""Reads a config together with the chain of configs that it extends. Each file is one layer."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gcdbench.config.reading import find_config, read_config
from gcdbench.core.errors import InputError
from gcdbench.core.plugins import loading as plugins

FORMAT = 1
_MAX_LAYERS = 20


class StoredRun(NamedTuple):
    """The parts of a run's record that are needed to make the run again."""

    hash: str
    spec: dict[str, Any]


@dataclass(frozen=True)
class Layer:
    values: dict[str, Any]
    """The file's keys, except `format`, `extends` and `plugins`."""
    places: Mapping[str, str]
    """The file and line of each setting."""
    plugins: list[plugins.Place]
    run: StoredRun | None = None
    """Set in place of `values` if the file is a run's record."""


def read_layers(config: str | Path | Mapping[str, Any]) -> list[Layer]:
    """Returns the layers of a config, starting with the one that extends no other."""
    if isinstance(config, Mapping):
        return _layers(dict(config), {}, Path.cwd(), ())
    return _of_file(find_config(config), str(config), ())


def as_setting(key: str) -> str:
    """Returns the setting that a typed key refers to, whether it is shared or an axis."""
    return key.removeprefix("grid.").replace("η", "eta")


@contextmanager
def with_line_numbers(places: Mapping[str, str]) -> Iterator[None]:
    """Puts the file and line before each line of an error message that starts with a setting."""

    def placed(message: str) -> str:
        path = message.removeprefix("grid: ").partition(": ")[0].removesuffix(" is given twice. Keep one.")
        inner = (place for key, place in places.items() if key.startswith(f"{path}."))
        place = places.get(path) or places.get(path.removesuffix(".name")) or next(inner, None)
        if not place and path.startswith("addons."):  # in a list, an add-on's name is not one of the keys
            place = places.get(".".join(["addons", *path.split(".")[2:]]))
        return f"{place}: {message}" if place else message

    try:
        yield
    except InputError as error:
        raise InputError("\n".join(map(placed, str(error).split("\n")))) from None


def _of_file(path: Path, shown: str, extending: tuple[Path, ...]) -> list[Layer]:
    if run := _stored_run(path):
        return [Layer({}, {}, [], run)]
    values, lines = read_config(path)
    places = {as_setting(key): f"{shown}, line {line}" for key, line in reversed(lines.items())}
    return _layers(values, places, path.parent, (*extending, path))


def _stored_run(path: Path) -> StoredRun | None:
    """Reads a run's record. Returns None for any other file, since a config may be JSON too."""
    try:
        content = json.loads(path.read_bytes()) if path.suffix == ".json" else None
    except (OSError, ValueError, RecursionError):
        return None  # `read_config` explains what is wrong with it
    match content:
        case {"imported": imported} if imported:
            raise InputError(f"{path} scores another program's work, so there is no run to make again.")
        case {"hash": str(run_hash), "spec": dict(spec)}:
            return StoredRun(run_hash, spec)
        case {"checksum": _} | {"identity": _}:
            raise InputError(f"{path} is not a config or a run's record. Give DIR/runs/HASH/record.json.")
    return None


def _layers(
    values: dict[str, Any], places: Mapping[str, str], folder: Path, files: tuple[Path, ...]
) -> list[Layer]:
    with with_line_numbers(places):
        _require_format(values.pop("format", FORMAT))
        own = plugins.locate(values.pop("plugins", None) or (), folder)
        base = _find_base(values.pop("extends"), folder, files) if "extends" in values else None
    return [*(_of_file(base, str(base), files) if base else ()), Layer(values, places, own)]


def _find_base(name: object, folder: Path, extending: tuple[Path, ...]) -> Path:
    if not isinstance(name, str | Path) or "\0" in str(name):
        raise InputError(f"extends: expected one config file or bundled config, got {name!r}.")
    try:
        base = find_config(folder / name if (folder / name).is_file() else name)
    except InputError as error:
        raise InputError(f"extends: {error}") from None
    if base in extending:
        raise InputError(f"extends: {base} would extend itself. Remove one `extends`.")
    if len(extending) >= _MAX_LAYERS:
        raise InputError(f"extends: over the limit of {_MAX_LAYERS} configs in a chain. Merge some.")
    return base


def _require_format(version: object) -> None:
    if version != FORMAT:
        fix = (
            "Upgrade gcdbench." if type(version) is int and version > FORMAT else f"Write `format: {FORMAT}`."
        )
        raise InputError(f"format: this gcdbench reads configs of format {FORMAT}, not {version!r}. {fix}")

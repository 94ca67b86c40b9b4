"""A config and those that it extends, each with the plugins that it names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcdbench.config.reading import find_config, read_config
from gcdbench.core.errors import InputError
from gcdbench.core.plugins import loading as plugins

FORMAT = 1
_MOST_LAYERS = 20


@dataclass(frozen=True)
class Layer:
    values: dict[str, Any]
    """Without `format`, `extends` and `plugins`."""
    places: Mapping[str, str]
    """Where in its file each setting stands."""
    plugins: list[plugins.Place]


def read_layers(config: str | Path | Mapping[str, Any]) -> list[Layer]:
    """The base first."""
    if isinstance(config, Mapping):
        return _layers(dict(config), {}, Path.cwd(), ())
    return _of_file(find_config(config), str(config), ())


def as_setting(key: str) -> str:
    return key.removeprefix("grid.").replace("η", "eta")


@contextmanager
def placing(places: Mapping[str, str]) -> Iterator[None]:
    """Put the file and the line before each complaint that starts with a setting."""

    def placed(complaint: str) -> str:
        path = complaint.removeprefix("grid: ").partition(": ")[0].removesuffix(" is given twice. Keep one.")
        inner = (place for key, place in places.items() if key.startswith(f"{path}."))
        place = places.get(path) or places.get(path.removesuffix(".name")) or next(inner, None)
        return f"{place}: {complaint}" if place else complaint

    try:
        yield
    except InputError as error:
        raise InputError("\n".join(map(placed, str(error).split("\n")))) from None


def _of_file(path: Path, shown: str, heirs: tuple[Path, ...]) -> list[Layer]:
    values, lines = read_config(path)
    places = {as_setting(key): f"{shown}, line {line}" for key, line in reversed(lines.items())}
    return _layers(values, places, path.parent, (*heirs, path))


def _layers(
    values: dict[str, Any], places: Mapping[str, str], folder: Path, files: tuple[Path, ...]
) -> list[Layer]:
    with placing(places):
        _require_format(values.pop("format", FORMAT))
        own = plugins.locate(values.pop("plugins", None) or (), folder)
        base = _find_base(values.pop("extends"), folder, files) if "extends" in values else None
    return [*(_of_file(base, str(base), files) if base else ()), Layer(values, places, own)]


def _find_base(name: object, folder: Path, heirs: tuple[Path, ...]) -> Path:
    if not isinstance(name, str | Path) or "\0" in str(name):
        raise InputError(f"extends: expected one config file or bundled config, got {name!r}.")
    try:
        base = find_config(folder / name if (folder / name).is_file() else name)
    except InputError as error:
        raise InputError(f"extends: {error}") from None
    if base in heirs:
        raise InputError(f"extends: {base} would extend itself. Remove one `extends`.")
    if len(heirs) >= _MOST_LAYERS:
        raise InputError(f"extends: over the limit of {_MOST_LAYERS} configs in a chain. Merge some.")
    return base


def _require_format(version: object) -> None:
    if version != FORMAT:
        fix = (
            "Upgrade gcdbench." if type(version) is int and version > FORMAT else f"Write `format: {FORMAT}`."
        )
        raise InputError(f"format: this gcdbench reads configs of format {FORMAT}, not {version!r}. {fix}")

"""Reads the config keys `table` and `published`, which shape a paper's table and change no run."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

from gcdbench.config.baseline import as_options
from gcdbench.config.paths import assignments
from gcdbench.core.errors import InputError, suggest

TABLE_KEYS = ("table", "published")


class Table(NamedTuple):
    """The values under `table`. Each row and dataset is a name, or an empty one, with `KEY=VALUE` texts."""

    rows: Sequence[tuple[str, list[str]]] = ()
    datasets: Sequence[tuple[str, list[str]]] = ()
    sources: Sequence[str] = ()
    """Parts of the names of the sources to prefer."""


def read_table_keys(values: Iterable[tuple[str, Any]]) -> tuple[Table, list[str]]:
    """Returns the table and the files of published scores, from a config's keys. A later key wins."""
    table: dict[Any, Any] = {}
    files = []
    for key, value in values:
        if key == "published":
            files = _texts(key, value)
        elif key == "table":
            if not (value in (None, "none") or isinstance(value, Mapping)):
                raise InputError(f"table: expected `rows`, `datasets` or `sources` under it, got {value!r}.")
            table = dict(value) if isinstance(value, Mapping) else {}
        elif str(key).startswith(("table.", "published.")):
            table[key.removeprefix("table.")] = value
    for key in table.keys() - set(Table._fields):
        raise InputError(f"table.{key}: unknown key. {suggest(key, Table._fields)}")
    rows, datasets = (_choices(key, table.get(key)) for key in ("rows", "datasets"))
    return Table(rows, datasets, _texts("table.sources", table.get("sources"))), files


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, "none") else [value]


def _texts(key: str, value: Any) -> list[str]:
    if not all(isinstance(each, str | PathLike) for each in _listed(value)):
        raise InputError(f"{key}: expected a list of names, got {value!r}. Put a number in quotes.")
    return list(map(fspath, _listed(value)))


def _choices(key: str, value: Any) -> list[tuple[str, list[str]]]:
    choices = []
    for name, own in value.items() if isinstance(value, Mapping) else (("", own) for own in _listed(value)):
        if not isinstance(own, str | Mapping):
            example = "Ours: {method: simgcd, addons: [ours]}" if key == "rows" else "Cars: cars"
            raise InputError(f"table.{key}: expected a name or settings, as in `{example}`, got {own!r}.")
        values = {"dataset": own} if key == "datasets" else {"method": own} if isinstance(own, str) else own
        source = tuple((path, str(text)) for path, text in values.items() if path == "source")
        try:
            settings = assignments({path: each for path, each in values.items() if path != "source"})
        except InputError as error:
            raise InputError(f"table.{key}: {error}") from None
        choices.append((" ".join(str(name).split()), as_options((*settings.items(), *source))))
    return choices

"""Browsing, writing and checking components."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.core import registry
from gcdbench.core.files import absolute, output_file

if TYPE_CHECKING:
    from gcdbench.checks.contract import CheckResult


import json

from gcdbench.core.files import write_text
from gcdbench.core.plugins.loading import Plugins, load_plugins


@dataclass(frozen=True)
class ComponentInfo:
    kind: str
    name: str
    description: str
    citation: str
    parameters: Mapping[str, tuple[Any, str]]
    """Each one's default (`...` if it is required) and description, by dotted name."""


def list_components(kind: str | None = None, *, plugins: Plugins = ()) -> list[ComponentInfo]:
    """What is registered, of one kind or of all."""
    load_plugins(plugins)
    found = []
    for each in registry.ALL_KINDS if kind is None else [registry.kind_named(kind)]:
        for name in registry.names(each):
            component = registry.get(each, name)
            parameters = {
                path: (
                    ... if field.is_required() else field.get_default(call_default_factory=True),
                    field.description or "",
                )
                for path, field in component.Params.leaves().items()
                if path != "name"
            }
            found.append(ComponentInfo(each, name, component.description(), component.citation, parameters))
    return found


def new_component(kind: str, name: str, folder: str | Path = ".") -> tuple[Path, Path]:
    """Write `NAME.py`, a small working component, and `NAME.yaml`, which compares it with a baseline."""
    from gcdbench.checks.scaffold import write_component

    return write_component(registry.kind_named(kind), name, absolute(folder))


def check(
    name: str, *, kind: str | None = None, plugins: Plugins = (), overrides: Iterable[str] = ()
) -> list["CheckResult"]:
    """Run the contract of every component of that name, on tiny made-up data and with no download."""
    load_plugins(plugins)
    from gcdbench.checks.running import check_named

    return check_named(name, kind, overrides)


def config_schema(*, plugins: Plugins = (), out: str | Path | None = None) -> dict[str, Any]:
    """The JSON Schema of a config, with every registered component. It is also written to `out`."""
    file = None if out is None else output_file(out, "gcdbench.schema.json")
    load_plugins(plugins)
    from gcdbench.config.schema import make_schema

    schema = make_schema()
    if file:
        write_text(file, json.dumps(schema, indent=1, ensure_ascii=False) + "\n")
    return schema

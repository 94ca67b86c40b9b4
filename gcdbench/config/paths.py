"""Settings by dotted path, such as `ffn.primitives.epochs`."""

from collections.abc import Mapping
from typing import Any

from gcdbench.config.spec import TrainingSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import flatten

Assignments = dict[str, Any]

SECTIONS = (*KINDS, "training", "num_classes", "held_out")
TOP_KEYS = ("seeds", "grid", "select", "plugins", "extends", "format")


def assignments(values: Mapping[Any, Any]) -> Assignments:
    """Nested or dotted keys as dotted ones, with a bare component name under `KIND.name`."""
    assigned: Assignments = {}
    for key, section in values.items():
        check_path(str(key))
        try:
            flat = flatten({key: section})
        except RecursionError:
            raise InputError(f"{key}: it contains itself. Remove the alias.") from None
        for typed, value in flat.items():
            if typed in SECTIONS and value is None:
                continue  # a heading with nothing under it
            path = f"{typed}.name" if typed in KINDS else typed.replace("η", "eta")
            if path in assigned:
                raise InputError(f"{path} is given twice. Keep one.")
            if (path.endswith(".name") or path == "num_classes") and isinstance(value, list):
                what = "name" if path.endswith(".name") else "value"
                raise InputError(f"{path}: expected one {what}. To try several, list them under `grid`.")
            assigned[path] = value
    return assigned


def check_path(path: str) -> str:
    """Refuse a path that starts outside every section."""
    section = path.partition(".")[0]
    if section in SECTIONS:
        return path
    homes = [f"{kind}.{path}" for kind in KINDS if owners(f"{kind}.{path}")]
    homes += [f"training.{path}"] if path in TrainingSpec.model_fields else []
    if homes and section not in ("seed", "name"):
        raise InputError(f"{path}: unknown key. Did you mean {' or '.join(map(repr, homes))}?")
    if section in TOP_KEYS:
        raise InputError(f"{path}: cannot be set here. Give `{section}` whole, at the top of the config.")
    raise InputError(f"{section}: unknown key. {suggest(section, (*SECTIONS, *TOP_KEYS))}")


def nest(assigned: Assignments) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in sorted(assigned.items(), key=lambda pair: pair[0].count(".")):
        *parents, last = path.split(".")
        below = nested
        for parent in parents:
            below = below.setdefault(parent, {})
            if not isinstance(below, dict):
                raise InputError(f"{path}: `{parent}` is set to {below!r}, so it has no settings. Keep one.")
        below[last] = value
    return nested


def kind_of(path: str) -> str | None:
    section = path.partition(".")[0]
    return section if section in KINDS else None


def lacks(kind: str, name: str, path: str) -> bool:
    return path.split(".")[1] not in registry.get(kind, name).Params.model_fields


def owners(path: str) -> list[str]:
    """The registered components that have a setting."""
    kind = path.partition(".")[0]
    return [name for name in registry.names(kind) if not lacks(kind, name, path)]

"""Addresses settings by a dotted path, such as `ffn.primitives.epochs` or `addons.lora.rank`."""

from collections.abc import Mapping
from typing import Any

from gcdbench.config.continual import Continual
from gcdbench.config.recipes import addons_by_name
from gcdbench.config.spec import TrainingSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import flatten

Assignments = dict[str, Any]
"""Values by dotted path. `addons` holds the sorted add-on names, and `addons.NAME.KEY` their settings."""

SECTIONS = (*KINDS, "addons", "training", "num_classes", "held_out", "continual", "recipe")
"""The keys of a config that describe a run."""
TOP_KEYS = (
    "seeds",
    "grid",
    "select",
    "search",
    "baseline",
    "table",
    "published",
    "plugins",
    "extends",
    "format",
)
"""The other keys of a config."""


def assignments(values: Mapping[Any, Any]) -> Assignments:
    """Turns nested or dotted keys into dotted ones. A bare component name goes under `KIND.name`."""
    assigned: Assignments = {}
    for key, section in values.items():
        check_path(str(key))
        if key == "continual" and section in ({}, True, "none", False):
            section = {"stages": Continual().stages} if section in ({}, True) else None
        try:
            flat = _addon_assignments(section) if key == "addons" else flatten({key: section})
        except RecursionError:
            raise InputError(f"{key}: it contains itself. Remove the alias.") from None
        for typed, value in flat.items():
            if typed in SECTIONS and value is None:
                continue  # a heading with nothing under it
            path = f"{typed}.name" if typed in KINDS else typed.replace("η", "eta")
            if path in assigned:
                raise InputError(f"{path} is given twice. Keep one.")
            if kind_of(path) == "addon" and path.split(".")[2:] in ([], ["name"]):
                raise InputError(
                    f"{path}: list add-ons as `addons: [NAME]`, and give their settings as `addons.NAME.KEY`."
                )
            if (path.endswith(".name") or path in ("num_classes", "recipe")) and isinstance(value, list):
                what = "name" if path.endswith(".name") else "value"
                raise InputError(f"{path}: expected one {what}. To try several, list them under `grid`.")
            assigned[path] = value
    return assigned


def _addon_assignments(value: Any) -> Assignments:
    if isinstance(value, list) and any(isinstance(item, list) for item in value):
        raise InputError("addons: expected one list of add-ons. To try several lists, put them under `grid`.")
    addons = addons_by_name(value)
    for settings in addons.values():
        del settings["name"]
    return {"addons": tuple(addons)} | flatten(addons, "addons.")


def check_path(path: str) -> str:
    """Returns the path if it starts with a section of a run, and raises `InputError` otherwise."""
    section = section_of(path)
    if section in SECTIONS:
        return path
    homes = [f"{kind}.{path}" for kind in KINDS if owners(f"{kind}.{path}")]
    homes += [f"addons.{name}.{path}" for name in registry.names("addon") if owners(f"addons.{name}.{path}")]
    homes += [f"training.{path}"] if path in TrainingSpec.model_fields else []
    if homes and section not in ("seed", "name"):
        raise InputError(f"{path}: unknown key. Did you mean {' or '.join(map(repr, homes))}?")
    if section in TOP_KEYS:
        raise InputError(f"{path}: cannot be set here. Give `{section}` whole, at the top of the config.")
    raise InputError(f"{section}: unknown key. {suggest(section, (*SECTIONS, *TOP_KEYS))}")


def nest(assigned: Assignments) -> dict[str, Any]:
    """Turns dotted keys into the nested mapping that `RunSpec.parse` reads."""
    nested: dict[str, Any] = {}
    for path, value in sorted(assigned.items(), key=lambda pair: pair[0].count(".")):
        *parents, last = path.split(".")
        below = nested
        for parent in parents:
            below = below.setdefault(parent, {})
            if not isinstance(below, dict):
                raise InputError(f"{path}: `{parent}` is set to {below!r}, so it has no settings. Keep one.")
        below[last] = addons_by_name(value) if path == "addons" else value
    return nested


def section_of(path: object) -> str:
    return str(path).partition(".")[0]


def kind_of(path: str) -> str | None:
    """Returns the kind of component that a path is a setting of, or None if it belongs to no component."""
    if path.startswith("addons."):
        return "addon"
    return section if (section := section_of(path)) in KINDS else None


def prefix_of(kind: str, name: str) -> str:
    """Returns the path under which a component's settings stand, such as `ffn` or `addons.lora`."""
    return f"addons.{name}" if kind == "addon" else kind


def has_setting(kind: str, name: str, path: str) -> bool:
    """Tells whether a path addresses one of this component's parameters."""
    prefix, fields = f"{prefix_of(kind, name)}.", registry.get(kind, name).Params.model_fields
    return path.startswith(prefix) and section_of(path.removeprefix(prefix)) in fields


def owners(path: str) -> list[str]:
    """Returns the names of the registered components that have a setting."""
    kind = kind_of(path)
    return [name for name in registry.names(kind) if has_setting(kind, name, path)] if kind else []

"""The JSON Schema of a config. It checks names, keys, types and ranges, but not which components combine."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from gcdbench.config.axes import DISTRIBUTIONS
from gcdbench.config.continual import Continual
from gcdbench.config.layers import FORMAT
from gcdbench.config.search import Search
from gcdbench.config.selection import Select
from gcdbench.config.spec import RunSpec, TrainingSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.settings import Seed, Settings

Schema = dict[str, Any]
Leaves = dict[str, Schema]
"""The schema of each setting, by dotted key."""

_TITLE = "A gcdbench config"
_TEXT: Schema = {"type": "string"}


def make_schema() -> Schema:
    """Returns the schema of a config with the components that are registered now."""
    definitions: Leaves = {}
    leaves = _prefixed("training", _leaves(TrainingSpec))
    leaves |= {name: _of_field(RunSpec.model_fields[name]) for name in ("num_classes", "held_out", "recipe")}
    leaves |= _prefixed("continual", _leaves(Continual))
    sections, exact = {"training": _mapping(_leaves(TrainingSpec))}, {}
    sections["continual"] = {"anyOf": [{"enum": [True, False, "none"]}, _mapping(_leaves(Continual))]}
    for kind in registry.KINDS:
        components = {name: registry.get(kind, name) for name in registry.names(kind)}
        names = _names(kind)
        own = {name: _leaves(each.Params) | {"name": names} for name, each in components.items()}
        # A grid lets a setting stand beside a component that lacks it, so any component's may.
        merged = _merged(own.values())
        leaves |= _prefixed(kind, merged)
        definitions[kind] = {"anyOf": [names, _mapping(merged)]}
        sections[kind] = {"$ref": f"#/definitions/{kind}"}
        exact[kind] = {
            "allOf": [_if_named(name, _mapping(each | {"name": _TEXT})) for name, each in own.items()]
        }

    addons = {name: _leaves(registry.get("addon", name).Params) for name in registry.names("addon")}
    for name, settings in addons.items():
        leaves |= _prefixed(f"addons.{name}", settings)
    definitions["addons"] = _addons(addons)
    sections["addons"] = {"$ref": "#/definitions/addons"}

    dotted = _mapping(leaves)
    seeds = _one_or_more(TypeAdapter(Seed).json_schema())
    axes = {key: _one_or_more(schema) for key, schema in leaves.items()}
    product = _mapping(axes | {"seeds": seeds})
    free = product["patternProperties"] = dotted.get("patternProperties", {})
    for key, schema in sections.items():
        product["properties"][key] = {"anyOf": [_one_or_more(schema), product["properties"].get(key, False)]}
    definitions["product"] = product
    definitions["baseline"] = product | {"properties": product["properties"] | {"addons": sections["addons"]}}
    select = _leaves(Select)
    select |= {"over": _one_or_more(_TEXT) | {"description": select["over"]["description"]}, "seeds": seeds}
    ranges = f"A range for each dotted setting, as one of {', '.join(DISTRIBUTIONS)}."
    search = _leaves(Search) | {"space": {"type": "object", "description": ranges}}
    choices = {"type": ["object", "array", "string"]}
    table = {"rows": choices, "datasets": choices, "sources": _one_or_more(_TEXT)}
    top = {
        "format": {"const": FORMAT},
        "extends": _TEXT | {"description": "A config file or bundled config that this one starts from."},
        "plugins": _one_or_more(_TEXT) | {"description": "Python files or modules that register components."},
        "seeds": seeds | {"description": "Every run is repeated with each of these seeds."},
        "grid": _one_or_more({"$ref": "#/definitions/product"})
        | {"description": "The axes to vary, or a list of such mappings."},
        "select": {"anyOf": [{"enum": ["validation", "none"]}, _mapping(select)]},
        "search": {"anyOf": [{"enum": ["none", None]}, _mapping(search)]},
        "baseline": {
            "anyOf": [{"enum": ["none", None]}, {"$ref": "#/definitions/baseline"}],
            "description": "The settings of the rows that the leaderboard compares the others with.",
        },
        "table": {
            "anyOf": [{"enum": ["none", None]}, _mapping(table)],
            "description": "The rows and datasets of a paper's table, in their order and under their names.",
        },
        "published": _one_or_more(_TEXT) | {"description": "CSV files with more published scores."},
        **_prefixed("table", table),
        **_prefixed("baseline", definitions["baseline"]["properties"]),
        **_prefixed("select", select),
        **_prefixed("search", search),
        **_prefixed("grid", product["properties"]),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": _TITLE,
        "type": "object",
        "properties": dotted["properties"] | sections | top,
        "patternProperties": free | {f"^grid[.]{pattern[1:]}": True for pattern in free},
        "additionalProperties": False,
        "if": {"anyOf": [{"required": ["grid"]}, {"required": ["extends"]}]},
        "else": {"properties": exact},
        "definitions": definitions,
    }


def require_replaceable(file: Path) -> None:
    """Refuses to write the schema over any other file, such as a config, a plugin or a record."""
    if file.suffix.lower() != ".json":
        raise InputError(f"--out: the schema is JSON, so {file} must end in .json.")
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as content:
            if f'"title": "{_TITLE}"'.encode() not in content.read(1024):
                raise InputError(f"--out: {file} exists and is not a schema. Choose another file.")


def _names(kind: str) -> Schema:
    described = [
        {"const": name, "description": registry.get(kind, name).description()}
        for name in registry.names(kind)
    ]
    return {"anyOf": described} if described else {"not": {}}


def _addons(addons: Mapping[str, Leaves]) -> Schema:
    """Returns the schema of `addons`: one add-on, a list of them, or their settings by name."""
    with_settings = [
        _mapping(leaves | {"name": {"const": name}}) | {"type": "object", "required": ["name"]}
        for name, leaves in addons.items()
    ]
    one = {"anyOf": [_names("addon"), *with_settings]}
    by_name = {
        path: leaf for name, leaves in addons.items() for path, leaf in _prefixed(name, leaves).items()
    }
    return {
        "anyOf": [one, {"type": "array", "items": one}, _mapping(by_name)],
        "description": "The add-ons that are added to the method.",
    }


def _leaves(model: type[Settings]) -> Leaves:
    leaves = {path: _of_field(field) for path, field in model.leaves().items()}
    return leaves | ({"η": leaves["eta"]} if "eta" in leaves else {})


def _of_field(field: FieldInfo) -> Schema:
    annotation: Any = Annotated[field.annotation, field]
    schema = TypeAdapter(annotation).json_schema()
    return _inlined(schema, schema.pop("$defs", {}))


def _inlined(schema: Any, definitions: Mapping[str, Schema]) -> Any:
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {key: _inlined(each, definitions) for key, each in schema.items() if key != "$ref"}
    others = dict(definitions)
    return (
        _inlined(others.pop(schema.get("$ref", "").rpartition("/")[2], {}), others) | rest
        if "$ref" in schema
        else rest
    )


def _merged(components: Iterable[Leaves]) -> Leaves:
    variants: dict[str, list[Schema]] = {}
    for leaves in components:
        for path, schema in leaves.items():
            if schema not in variants.setdefault(path, []):
                variants[path].append(schema)
    return {
        path: first
        if not others
        else {"anyOf": [first, *others], "description": first.get("description", "")}
        for path, (first, *others) in variants.items()
    }


def _mapping(leaves: Leaves) -> Schema:
    """Returns the schema of a mapping whose keys may be dotted or nested. A heading may be empty."""
    properties = dict(leaves)
    for heading in dict.fromkeys(
        path[:place] for path in leaves for place, sign in enumerate(path) if sign == "."
    ):
        below = {
            path.removeprefix(f"{heading}."): each
            for path, each in leaves.items()
            if path.startswith(f"{heading}.")
        }
        properties[heading] = _mapping(below)
    # A setting that is itself a free mapping, such as a parent's, may be continued with a dot.
    free = {f"^{path}[.]": True for path, each in leaves.items() if each.get("additionalProperties") is True}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False} | (
        {"patternProperties": free} if free else {}
    )


def _prefixed(section: str, leaves: Leaves) -> Leaves:
    return {f"{section}.{path}": schema for path, schema in leaves.items()}


def _one_or_more(schema: Schema) -> Schema:
    described = {"description": schema["description"]} if "description" in schema else {}
    return {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 1}], **described}


def _if_named(name: str, schema: Schema) -> Schema:
    return {
        "if": {"type": "object", "required": ["name"], "properties": {"name": {"const": name}}},
        "then": schema,
    }

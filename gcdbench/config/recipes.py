"""Lays what a user set over the defaults that components bring."""

from collections.abc import Mapping
from typing import Any

from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Settings, validated

DEFAULT_COMPONENTS = {"ffn": "standard", "augmentation": "crop"}
_DEFAULT_ESTIMATOR = "gcd"


def with_recipes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lay what the user set over the dataset's and the method's recipes. Then every component has a name."""
    values = as_mappings(values)
    for kind in ("dataset", "backbone", "method"):
        if "name" not in values.get(kind, {}):
            raise InputError(f"{kind}: is required. Choices: {', '.join(registry.names(kind))}.")
    dataset = registry.get("dataset", values["dataset"]["name"])
    method = registry.get("method", values["method"]["name"])
    benchmark = str(values["dataset"].get("recipe") or values["dataset"]["name"])
    readers = {"evaluator": method.default_evaluator, "estimator": _DEFAULT_ESTIMATOR}
    merged = as_mappings(DEFAULT_COMPONENTS | readers)
    for layer in (dataset.recipe, method.recipe(benchmark), values):
        merged = overlay(merged, as_mappings(layer))
    return merged


def component_spec(kind: str, values: Mapping[str, Any]) -> Any:
    return validated(registry.get(kind, values["name"]).Params, values, kind)


def as_mappings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A bare name stands for that component with its defaults."""
    mappings = {
        key: value.model_dump() if isinstance(value, Settings) else value for key, value in values.items()
    }
    return {
        key: {"name": value} if key in KINDS and not isinstance(value, Mapping) else value
        for key, value in mappings.items()
    }


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    if "name" in below and above.get("name", below["name"]) != below["name"]:
        return dict(above)  # a recipe's parameters for one component say nothing about another
    merged = dict(below)
    for key, value in above.items():
        both_nest = isinstance(value, Mapping) and isinstance(below.get(key), Mapping)
        merged[key] = overlay(below[key], value) if both_nest else value
    return merged

"""Fills in a config from the recipes, which are the default settings that components bring."""

from collections.abc import Mapping
from typing import Any

from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Settings, validated

DEFAULT_COMPONENTS = {"ffn": "standard", "augmentation": "crop"}
_DEFAULT_ESTIMATOR = "silhouette"


def with_recipes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the dataset's and the method's defaults to the user's settings, so every component has a name."""
    values = as_mappings(values)
    for kind in ("dataset", "backbone", "method"):
        if "name" not in values.get(kind, {}):
            raise InputError(f"{kind}: is required. Choices: {', '.join(registry.names(kind))}.")
    dataset = registry.get("dataset", values["dataset"]["name"])
    method = registry.get("method", values["method"]["name"])
    benchmark = str(values["dataset"].get("recipe") or values["dataset"]["name"])
    # Only the estimator `gcd` has `restarts`, and released configs may rely on it being the default.
    estimator = "gcd" if "restarts" in values.get("estimator", {}) else _DEFAULT_ESTIMATOR
    readers = {"evaluator": method.default_evaluator, "estimator": estimator}
    merged = as_mappings(DEFAULT_COMPONENTS | readers)
    run = (benchmark, values["backbone"]["name"], values["method"]["name"])
    for layer in (dataset.recipe, method.recipe(benchmark), {"method": method.defaults(*run)}, values):
        merged = overlay(merged, as_mappings(layer))
    if addons := addons_by_name(merged.get("addons")):
        merged["addons"] = {
            name: {**registry.get("addon", name).defaults(*run), **own} for name, own in addons.items()
        }
    return merged


def component_spec(kind: str, values: Mapping[str, Any]) -> Any:
    """Validates a component's settings against the `Params` of the component that they name."""
    return validated(registry.get(kind, values["name"]).Params, values, kind)


def addons_by_name(addons: Any) -> dict[str, dict[str, Any]]:
    """Reads the value of `addons`: one name, a list of names and mappings, or a mapping by name.

    The result is sorted by name, so that two orders of the same add-ons are one run.
    """
    if isinstance(addons, Mapping) and not isinstance(addons.get("name"), str):
        addons = [
            {"name": name, **own} if isinstance(own, Mapping) else own or name for name, own in addons.items()
        ]
    found: dict[str, dict[str, Any]] = {}
    for addon in addons if isinstance(addons, list | tuple) else [] if addons is None else [addons]:
        values = addon.model_dump() if isinstance(addon, Settings) else addon
        values = {"name": values} if isinstance(values, str) else values
        if not isinstance(values, Mapping) or not isinstance(name := values.get("name"), str):
            raise InputError(
                f"addons: expected a list such as [mine, {{name: lora, rank: 8}}], but it holds {addon!r}."
            )
        if name in found:
            raise InputError(f"addons: '{name}' is listed twice. List it once.")
        found[name] = dict(values)
    return dict(sorted(found.items()))


def as_mappings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Expands short forms, such as `ffn: moe`, into mappings, such as `ffn: {name: moe}`."""
    mappings = {
        key: value.model_dump() if isinstance(value, Settings) else value for key, value in values.items()
    }
    return {
        key: {"name": value} if key in KINDS and not isinstance(value, Mapping) else value
        for key, value in mappings.items()
    }


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two nested mappings. Where both have a value, `above` wins."""
    if "name" in below and above.get("name", below["name"]) != below["name"]:
        return dict(above)  # a recipe's parameters for one component say nothing about another
    merged = dict(below)
    for key, value in above.items():
        both_nest = isinstance(value, Mapping) and isinstance(below.get(key), Mapping)
        merged[key] = overlay(below[key], value) if both_nest else value
    return merged

"""Fills in a config from the recipes, which are the default settings that components bring."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Settings, validated

DEFAULT_COMPONENTS = {"ffn": "standard", "augmentation": "crop"}
ADAMW_LEARNING_RATE = 1e-3
_DEFAULT_ESTIMATOR = "silhouette"
_DEFAULT_FFN_BLOCKS = 2
BLOCKS_FOR_MASKS = 2
"""Masks weight the patch tokens, which reach the class token only through a later trained block."""


def with_defaults(given: Mapping[str, Any], compared_ffns: Collection[str] = ()) -> dict[str, Any]:
    """Adds every default that depends on the rest of the run. In this list, a later source wins.

    1. The defaults of each component's `Params`, which validation adds afterwards.
    2. The backbone's recipe, and an FFN variant in at most two of the trained blocks.
    3. The dataset's recipe.
    4. The method's recipe for the dataset, and then its `defaults` for the dataset and the backbone.
    5. Each add-on's `defaults`.
    6. AdamW's learning rate, and two trained blocks if an FFN of the config reads masks.
    7. The given settings.

    Args:
        given: The user's settings for one run, nested.
        compared_ffns: The FFNs of the config's other runs, so that ConGCD and its baselines train alike.
    """
    given = as_mappings(given)
    values = with_recipes(given)
    training = given.get("training")
    if isinstance(training, Mapping) and training.get("optimizer") == "adamw" and "lr" not in training:
        values = overlay(values, {"training": {"lr": ADAMW_LEARNING_RATE}})  # the recipes' are for SGD
    if mask_readers([values["ffn"]["name"], *compared_ffns]) and "trained_blocks" not in given["backbone"]:
        blocks = max(BLOCKS_FOR_MASKS, usual_blocks(values))
        values = overlay(values, {"backbone": {"trained_blocks": blocks}})

    # The backbone's recipe is the weakest, and is found last because it depends on the trained blocks.
    backbone = component_spec("backbone", values["backbone"])
    weakest = dict(registry.get("backbone", backbone.name).recipe(backbone))
    if "blocks" in registry.get("ffn", values["ffn"]["name"]).Params.model_fields:
        weakest["ffn"] = {"blocks": max(1, min(_DEFAULT_FFN_BLOCKS, backbone.trained_blocks))}
    values = overlay(weakest, values)
    if not has_adapters(values.get("addons") or ()) and isinstance(
        training := values.get("training"), Mapping
    ):
        # This rate is then in no key, so it must have no effect.
        values["training"] = {key: value for key, value in training.items() if key != "adapter_lr_scale"}
    return values


def with_recipes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Applies sources 3 to 5 of `with_defaults`, which is enough to give every component a name."""
    values = as_mappings(values)
    for kind in ("dataset", "backbone", "method"):
        if "name" not in values.get(kind, {}):
            raise InputError(f"{kind}: is required. Choices: {', '.join(registry.names(kind))}.")
    dataset = registry.get("dataset", values["dataset"]["name"])
    method = registry.get("method", values["method"]["name"])
    benchmark = str(values["dataset"].get("recipe") or values["dataset"]["name"])
    readers = {"evaluator": method.default_evaluator, "estimator": _DEFAULT_ESTIMATOR}
    merged = as_mappings(DEFAULT_COMPONENTS | readers)
    run = (benchmark, values["backbone"]["name"], values["method"]["name"])
    for layer in (dataset.recipe, method.recipe(benchmark), {"method": method.defaults(*run)}, values):
        merged = overlay(merged, as_mappings(layer))
    if addons := addons_by_name(merged.get("addons")):
        merged["addons"] = {
            name: {**registry.get("addon", name).defaults(*run), **own} for name, own in addons.items()
        }
    return merged


def usual_blocks(values: Mapping[str, Any]) -> int:
    """The number of trained blocks in the result of `with_recipes`, before masks can raise it."""
    fields = registry.get("backbone", values["backbone"]["name"]).Params.model_fields
    return values["backbone"].get("trained_blocks", fields["trained_blocks"].default)


def mask_readers(ffns: Iterable[str]) -> list[str]:
    """Those of the named FFNs that read masks."""
    return sorted({name for name in ffns if "masks" in registry.get("ffn", name).reads})


def has_adapters(addons: Iterable[str]) -> bool:
    """Whether any of the named add-ons adds weights to the trained blocks."""
    return any(registry.get("addon", name).has_adapters for name in addons)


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

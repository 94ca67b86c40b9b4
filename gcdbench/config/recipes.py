"""Fills in a config from the recipes, which are the default settings that components bring."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.papers import Paper
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Settings, validated, within

DEFAULT_COMPONENTS = {"ffn": "standard", "augmentation": "crop"}
ADAMW_LEARNING_RATE = 1e-3
_DEFAULT_ESTIMATOR = "silhouette"
_DEFAULT_FFN_BLOCKS = 2
_PAPERS_TRAINING = {"ffn_lr_scale": 1.0, "precision": "float32"}
RATE = "training.backbone_lr_scale"
BLOCKS_FOR_MASKS = 2
"""Masks weight the patch tokens, which reach the class token only through a later trained block."""


def with_defaults(given: Mapping[str, Any], compared_ffns: Collection[str] = ()) -> dict[str, Any]:
    """Adds every default that depends on the rest of the run. In this list, a later source wins.

    1. The defaults of each component's `Params`, which validation adds afterwards.
    2. The backbone's recipe, and an FFN variant in at most two of the trained blocks. The papers' learning
       rate replaces the backbone's where the run's authors trained that backbone, unless an FFN variant
       takes part.
    3. The dataset's recipe.
    4. The method's recipe for the dataset, its continual recipe in such a run, and then its `defaults`. An
       evaluator that the user names takes nothing from either recipe.
    5. The FFN's `defaults`, and each add-on's `defaults_at_rate` and then its `defaults`.
    6. Under `recipe: paper` or `closest`, the components' published settings.
    7. AdamW's learning rate, and two trained blocks if an FFN of the config reads masks.
    8. The given settings.

    Args:
        given: The user's settings for one run, nested.
        compared_ffns: The FFNs of the config's other runs, so that ConGCD and its baselines train alike.
            They change no run that asks for its published settings.
    """
    given = as_mappings(given)
    values, as_published = with_recipes(given), asks_for_papers(given)
    training = given.get("training")
    if isinstance(training, Mapping) and training.get("optimizer") == "adamw" and "lr" not in training:
        values = overlay(values, {"training": {"lr": ADAMW_LEARNING_RATE}})  # the recipes' are for SGD
    ffns = [values["ffn"]["name"], *(() if as_published else compared_ffns)]
    if mask_readers(ffns) and "trained_blocks" not in given["backbone"]:
        blocks = max(BLOCKS_FOR_MASKS, usual_blocks(values))
        values = overlay(values, {"backbone": {"trained_blocks": blocks}})

    # The backbone's recipe is the weakest, and is found last because it depends on the trained blocks.
    backbone = component_spec("backbone", values["backbone"])
    weakest = dict(registry.get("backbone", backbone.name).recipe(backbone))
    if "blocks" in registry.get("ffn", values["ffn"]["name"]).Params.model_fields:
        weakest["ffn"] = {"blocks": max(1, min(_DEFAULT_FFN_BLOCKS, backbone.trained_blocks))}
    if as_published:
        weakest = overlay(weakest, {"training": _PAPERS_TRAINING})
    # An FFN variant can collapse at the method's rate, and its baselines must train as it does.
    has_variant = not as_published and set(ffns) != {DEFAULT_COMPONENTS["ffn"]}
    if not has_variant and _authors_trained(values, backbone.trained_blocks):
        weakest = overlay(weakest, {"training": {"backbone_lr_scale": 1.0}})
    values = overlay(weakest, values)

    if isinstance(training := values.get("training", {}), Mapping):
        addons = values.get("addons") or {}
        # A plugin may add weights without saying so. Otherwise this rate would only change the run's key.
        learners = {("method", values["method"]["name"]), *(("addon", name) for name in addons)}
        is_for_a_plugin = (
            "adapter_lr_scale" in given.get("training", {}) and learners & registry.plugins().keys()
        )
        if not (has_adapters(addons) or is_for_a_plugin):
            values["training"] = {key: value for key, value in training.items() if key != "adapter_lr_scale"}
        scale = training.get("backbone_lr_scale", 1.0)
        if addons and type(scale) in (int, float) and scale >= 0:  # Validation refuses any other value.
            values["addons"] = {
                name: {**registry.get("addon", name).defaults_at_rate(scale), **own}
                for name, own in addons.items()
            }
    return values


def with_recipes(given: Mapping[str, Any]) -> dict[str, Any]:
    """Applies sources 3 to 6 of `with_defaults`, which is enough to give every component a name."""
    given = as_mappings(given)
    for kind in ("dataset", "backbone", "method"):
        if "name" not in given.get(kind, {}):
            raise InputError(f"{kind}: is required. Choices: {', '.join(registry.names(kind))}.")
    dataset = registry.get("dataset", given["dataset"]["name"])
    method = registry.get("method", given["method"]["name"])
    readers = {"evaluator": method.default_evaluator, "estimator": _DEFAULT_ESTIMATOR}
    values, run = as_mappings(DEFAULT_COMPONENTS | readers), run_of(given)
    continual = {} if given.get("continual") is None else method.continual_recipe(run[0])
    for layer in (dataset.recipe, method.recipe(run[0]), continual, {"method": method.defaults(*run)}):
        values = overlay(values, as_mappings(layer))
    if "name" in given.get("evaluator", {}):
        del values["evaluator"]  # It is then the same for every method.
    values = overlay(values, given)

    backbone, params = _unvalidated_backbone(given)
    ffn = registry.get("ffn", values["ffn"]["name"])
    values["ffn"] = overlay(ffn.defaults(backbone.family(params)), values["ffn"])
    if addons := addons_by_name(values.get("addons")):
        values["addons"] = {
            name: {**registry.get("addon", name).defaults(*run), **own} for name, own in addons.items()
        }
    if asks_for_papers(given):
        for paper in _papers(values).values():
            values = overlay(values, as_mappings(paper.settings))
        values = overlay(values, given | {"addons": addons_by_name(given.get("addons"))} if addons else given)
    return values


def run_of(values: Mapping[str, Any]) -> tuple[str, str, str]:
    """Names what the components' defaults depend on: the benchmark, the backbone and the method."""
    dataset, (backbone, params) = values["dataset"], _unvalidated_backbone(values)
    benchmark = str(dataset.get("recipe") or dataset["name"])
    return benchmark, backbone.standard_name(params), values["method"]["name"]


def _unvalidated_backbone(values: Mapping[str, Any]) -> tuple[Any, Any]:
    """The backbone's class and its settings so far, which are enough to name the network."""
    backbone = registry.get("backbone", values["backbone"]["name"])
    return backbone, backbone.Params.model_construct(**values["backbone"])


def asks_for_papers(given: Mapping[str, Any]) -> bool:
    return given.get("recipe") in ("paper", "closest")


def unknown_in_papers(values: Mapping[str, Any], given: Collection[str]) -> list[str]:
    """Says what keeps a run from having exactly its published settings.

    Args:
        values: The result of `with_recipes` or `with_defaults`.
        given: The dotted keys that the user gave. A setting that is given is no longer unknown.
    """
    reasons, (dataset, network, method), papers = [], run_of(values), _papers(values)
    # Every paper's learning rate was made for DINO.
    has_rate = network.startswith("dino-") or any(paper.covers_backbone for paper in papers.values())
    if papers and not has_rate and RATE not in given:
        reasons.append(f"the authors of '{method}' give no {RATE} for {network} on {dataset}")
    for name, paper in papers.items():
        if paper.obstacle:
            reasons.append(f"the published run of '{name}' cannot be repeated, as {paper.obstacle}")
        elif keys := [key for key in paper.unknown if not any(within(own, [key]) for own in given)]:
            reasons.append(f"on {dataset} the authors of '{name}' give no {', '.join(keys)}")
    return reasons


def _papers(values: Mapping[str, Any]) -> dict[str, Paper]:
    """What is published about each of the components that train, by its name."""
    if not registry.get("method", values["method"]["name"]).trains:
        return {}
    named = [(kind, values[kind]["name"]) for kind in ("method", "ffn")]
    named += [("addon", name) for name in values.get("addons") or ()]
    run = run_of(values)
    return {name: registry.get(kind, name).paper(*run) for kind, name in named}


def _authors_trained(values: Mapping[str, Any], blocks: int) -> bool:
    """Whether the run's authors trained its backbone. More blocks than theirs could collapse at that rate."""
    if not any(paper.covers_backbone for paper in _papers(values).values()):
        return False
    recipe = registry.get("method", values["method"]["name"]).recipe(run_of(values)[0])
    return blocks <= recipe.get("backbone", {}).get("trained_blocks", 1)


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

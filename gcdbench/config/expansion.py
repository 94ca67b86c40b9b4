"""Expands a config's axes into points, each of which is one run for every seed."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from gcdbench.config.axes import MAX_RUNS, Product, paths_in
from gcdbench.config.paths import Assignments, has_setting, kind_of, nest, owners, prefix_of
from gcdbench.config.recipes import with_recipes
from gcdbench.config.spec import RunSpec, spec_key
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.registry import KINDS

_TRAINED_BLOCKS = "backbone.trained_blocks"
_BLOCKS_FOR_MASKS = 2
"""Masks weight the patch tokens, which reach the class token only through a later trained block."""


class Point(NamedTuple):
    """One choice on every axis, with its run for each seed."""

    settings: Assignments
    runs: list[RunSpec]


class Expansion(NamedTuple):
    points: list[Point]
    notes: list[str]
    """Sentences about defaults that the config as a whole has changed, and axes that change nothing."""


def expand(
    shared: Assignments, products: Sequence[Product], seeds: Sequence[Any], inherited: Collection[str]
) -> Expansion:
    """Combines the shared settings with every choice on the axes, and validates the runs.

    A setting is dropped from a point whose components lack it. It is an error if every point lacks it,
    unless it was inherited through `extends`.
    """
    _require_few_runs(products, seeds)
    points: list[Assignments] = []
    used_anywhere: set[tuple[str, str]] = set()
    for product in products:
        used: set[tuple[str, str]] = set()
        for values in itertools.product(*product.values()):
            point = shared | {path: value for assigned in values for path, value in assigned.items()}
            components = _components(point)
            used |= components
            points.append({path: value for path, value in point.items() if _applies(path, components)})
        _require_used(paths_in(product), used)
        used_anywhere |= used
    # This comes before validation, which would report a mistyped key as a missing one.
    _require_used([path for path in shared if not (path in inherited and owners(path))], used_anywhere)

    blocks, notes = _blocks_for_masks(points)
    resolved = []
    for point, default in zip(points, blocks, strict=True):
        own_seeds = [point.pop("seeds")] if "seeds" in point else seeds
        runs = [RunSpec.parse(nest(default | point) | {"seed": _checked_seed(seed)}) for seed in own_seeds]
        resolved.append(Point(point, runs))
    specs = [point.runs[0] for point in resolved]
    if all(spec.num_classes != "estimate" for spec in specs) and any(
        spec.estimator != spec.recipe_for("estimator") for spec in specs
    ):
        raise InputError("estimator: no run estimates the class count. Add `num_classes: estimate`.")
    notes += [
        f"grid: every value of {axis} gives the same runs, so each is made only once. Remove this axis, or "
        "choose the settings under which it applies. `gcdbench list KIND` describes a component's settings."
        for axis in _axes_without_effect(products, specs)
    ]
    return Expansion(resolved, notes)


def _axes_without_effect(products: Sequence[Product], specs: Sequence[RunSpec]) -> list[str]:
    """Finds the axes that change no run, such as `ffn.fit.steps` where no row has `init: fitted`.

    Args:
        products: The grid's products.
        specs: One run of each point, in the order in which `expand` makes them.
    """
    keys, has_effect = map(spec_key, specs), dict[str, bool]()
    for product in products:
        choices = itertools.product(*(range(len(values)) for values in product.values()))
        key_at = {choice: next(keys) for choice in choices}
        for place, (axis, values) in enumerate(product.items()):
            if all(value == values[0] for value in values):  # one value, or an axis that --set has emptied
                continue
            has_effect[axis] = has_effect.get(axis) or any(
                key != key_at[*choice[:place], 0, *choice[place + 1 :]] for choice, key in key_at.items()
            )
    return [axis for axis, found in has_effect.items() if not found]


def _require_few_runs(products: Sequence[Product], seeds: Sequence[Any]) -> None:
    count = sum(
        math.prod(map(len, product.values())) * (1 if "seeds" in product else len(seeds))
        for product in products
    )
    if count > MAX_RUNS:
        raise InputError(
            f"grid: its axes and seeds make {count:,} runs, over the limit of {MAX_RUNS:,}. Vary one "
            "factor at a time, with a list under `grid`, or split the config."
        )


def _components(point: Assignments) -> set[tuple[str, str]]:
    """Returns the kind and name of each component of a point, including those that its recipes choose."""
    named = with_recipes({kind: point[f"{kind}.name"] for kind in KINDS if f"{kind}.name" in point})
    components = [(kind, named[kind]["name"]) for kind in KINDS]
    components += [("addon", name) for name in point.get("addons", ())]
    for kind, name in components:
        registry.get(kind, name)  # refuses a wrong name before anything is said of its settings
    return set(components)


def _applies(path: str, components: Iterable[tuple[str, str]]) -> bool:
    wanted = kind_of(path)
    return not wanted or any(has_setting(kind, name, path) for kind, name in components if kind == wanted)


def _require_used(paths: Iterable[str], used: set[tuple[str, str]]) -> None:
    for path in paths:
        if not (kind := kind_of(path)) or _applies(path, used):
            continue
        names = sorted(name for its_kind, name in used if its_kind == kind)
        if kind == "addon" and (addon := path.split(".")[1]) not in names:
            registry.get(kind, addon)
            raise InputError(f"{path}: no run has the add-on '{addon}'. List it under `addons`.")
        choices = {
            f"{prefix_of(kind, name)}.{own}"
            for name in names
            for own in registry.get(kind, name).Params.leaves()
        }
        elsewhere = f"It belongs to {', '.join(others)}. " if (others := owners(path)) else ""
        raise InputError(
            f"{path}: no chosen {kind} has this setting (chosen: {', '.join(names)}). "
            f"{elsewhere}{suggest(path, choices)}"
        )


def _blocks_for_masks(points: Sequence[Assignments]) -> tuple[list[Assignments], list[str]]:
    """Chooses each point's default number of trained blocks, so that ConGCD and its baselines train alike.

    Returns:
        For each point, the setting to use as a default, which is empty if nothing changes. Then the notes
        that tell the user.
    """
    unset: dict[int, int] = {}
    readers = set()
    for index, point in enumerate(points):
        if _TRAINED_BLOCKS in point or not registry.get("method", point["method.name"]).trains:
            continue
        values = with_recipes(nest(point))
        fields = registry.get("backbone", values["backbone"]["name"]).Params.model_fields
        unset[index] = values["backbone"].get("trained_blocks", fields["trained_blocks"].default)
        if "masks" in registry.get("ffn", values["ffn"]["name"]).reads:
            readers.add(values["ffn"]["name"])
    raised = {index for index, blocks in unset.items() if readers and blocks < _BLOCKS_FOR_MASKS}
    note = (
        f"{_TRAINED_BLOCKS} is not set, and the masks of {', '.join(sorted(readers))} need two trained "
        "blocks to have any effect. Every trained run therefore trains at least two, so that the rows can "
        f"be compared. Set {_TRAINED_BLOCKS} to choose another number."
    )
    defaults = [
        {_TRAINED_BLOCKS: _BLOCKS_FOR_MASKS} if index in raised else {} for index in range(len(points))
    ]
    return defaults, [note] if raised else []


def _checked_seed(seed: Any) -> int:
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise InputError(f"seeds: expected whole numbers from 0, such as [0, 1, 2], got {seed!r}.")
    return seed

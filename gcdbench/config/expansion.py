"""Expands a config's axes into points, each of which is one run for every seed."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from gcdbench.config.axes import MAX_RUNS, Product, paths_in
from gcdbench.config.paths import Assignments, has_setting, kind_of, nest, owners, prefix_of
from gcdbench.config.recipes import (
    BLOCKS_FOR_MASKS,
    asks_for_papers,
    mask_readers,
    usual_blocks,
    with_recipes,
)
from gcdbench.config.spec import RunSpec, spec_key
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.registry import KINDS

_TRAINED_BLOCKS = "backbone.trained_blocks"


class Point(NamedTuple):
    """One choice on every axis, with its run for each seed."""

    settings: Assignments
    runs: list[RunSpec]


class Expansion(NamedTuple):
    points: list[Point]
    notes: list[str]
    """Sentences about defaults that the config as a whole has changed, and axes that change nothing."""


def expand(
    shared: Assignments,
    products: Sequence[Product],
    seeds: Sequence[Any],
    inherited: Collection[str],
    compared_ffns: Collection[str] = (),
) -> Expansion:
    """Combines the shared settings with every choice on the axes, and validates the runs.

    A setting is dropped from a point whose components lack it. It is an error if every point lacks it,
    unless it was inherited through `extends`. `compared_ffns` are the FFNs of the whole config, if these
    settings are only one row of it.
    """
    _require_few_runs(products, seeds)
    points: list[Assignments] = []
    used_anywhere: set[tuple[str, str]] = set()
    ffns = set(compared_ffns)
    for product in products:
        used: set[tuple[str, str]] = set()
        for values in itertools.product(*product.values()):
            point = shared | {path: value for assigned in values for path, value in assigned.items()}
            components = _components(point)
            used |= components
            if _trains(point) and point.get(_TRAINED_BLOCKS) not in (0, 1):
                ffns.update(name for kind, name in components if kind == "ffn")
            points.append({path: value for path, value in point.items() if _applies(path, components)})
        _require_used(paths_in(product), used)
        used_anywhere |= used
    # This comes before validation, which would report a mistyped key as a missing one.
    _require_used([path for path in shared if not (path in inherited and owners(path))], used_anywhere)

    readers, resolved = mask_readers(ffns), []
    for point in points:
        own_seeds = [point.pop("seeds")] if "seeds" in point else seeds
        runs = [RunSpec.parse(nest(point) | {"seed": _checked_seed(seed)}, ffns) for seed in own_seeds]
        resolved.append(Point(point, runs))
    specs = [point.runs[0] for point in resolved]
    if all(spec.num_classes != "estimate" for spec in specs) and any(
        spec.estimator != spec.recipe_for("estimator") for spec in specs
    ):
        raise InputError("estimator: no run estimates the class count. Add `num_classes: estimate`.")
    notes = _note_on_masks(points, readers) + [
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


def _trains(point: Assignments) -> bool:
    return registry.get("method", point["method.name"]).trains


def _note_on_masks(points: Sequence[Assignments], readers: Sequence[str]) -> list[str]:
    """Tells the user if masks have raised the default number of trained blocks."""
    unset = (
        point
        for point in points
        if _trains(point) and _TRAINED_BLOCKS not in point and not asks_for_papers(point)
    )
    if not readers or all(usual_blocks(with_recipes(nest(point))) >= BLOCKS_FOR_MASKS for point in unset):
        return []
    return [
        f"{_TRAINED_BLOCKS} is not set, and the masks of {', '.join(readers)} need two trained "
        "blocks to have any effect. Every trained run therefore trains at least two, so that the rows can "
        f"be compared. Set {_TRAINED_BLOCKS} to choose another number."
    ]


def _checked_seed(seed: Any) -> int:
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise InputError(f"seeds: expected whole numbers from 0, such as [0, 1, 2], got {seed!r}.")
    return seed

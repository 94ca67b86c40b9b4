"""A config: shared settings and a grid over them, which expand into run specs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from gcdbench.config.layers import FORMAT, as_setting, placing, read_layers
from gcdbench.config.paths import TOP_KEYS, Assignments, assignments, check_path, kind_of, lacks, nest, owners
from gcdbench.config.reading import parse_overrides
from gcdbench.config.recipes import with_recipes
from gcdbench.config.selection import CandidateGroup, Point, Select, candidate_groups
from gcdbench.config.spec import RunSpec, distinct
from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.plugins import loading as plugins
from gcdbench.core.plugins.loading import Plugins
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import validated

MOST_RUNS = 100_000
"""Before axes collapse."""

Product = Mapping[str, list[Assignments]]
"""Each axis with its values. A value is what it assigns, which for a whole component is several settings."""


@dataclass(frozen=True)
class GridSpec:
    """The union of some products, each laid over the shared settings and run once a seed."""

    settings: Assignments
    seeds: list[Any]
    products: list[Product]
    places: Mapping[str, str] = field(default_factory=dict)
    """Where in its file each setting stands."""
    select: Mapping[str, Any] = field(default_factory=dict)
    inherited: frozenset[str] = frozenset()
    """The settings of a config that this one extends. They may be for components that it no longer runs."""

    @classmethod
    def load(
        cls,
        config: str | Path | Mapping[str, Any],
        overrides: Iterable[str] = (),
        extra_plugins: Plugins = (),
    ) -> Self:
        """From a file, a bundled config's name or a mapping, with `KEY=VALUE` overrides. Loads plugins."""
        base, *heirs = layers = read_layers(config)
        parsed = parse_overrides(overrides)
        plugins.load(
            [*(place for layer in layers for place in layer.plugins), *plugins.locate(extra_plugins)]
        )

        with placing(base.places):
            grid = cls._of(dict(base.values))
        for heir in heirs:
            grid = replace(grid, inherited=frozenset(filter(kind_of, grid.settings)))
            with placing(heir.places):
                own = {key: value for key, value in heir.values.items() if _section(key) not in TOP_KEYS}
                assignments(own)  # refuses a key that is given twice
                # As in one file, its axes win over its shared settings.
                grid = grid._with(sorted(heir.values.items(), key=lambda pair: _section(pair[0]) == "grid"))
        places = {key: place for layer in layers for key, place in layer.places.items()}
        for key, _ in parsed:
            places.pop(as_setting(key), None)
        with placing(places):
            return replace(grid._with(parsed), places=places)

    @classmethod
    def _of(cls, values: dict[str, Any]) -> Self:
        seeds, products = _listed("seeds", values.pop("seeds", 0)), _products(values.pop("grid", None))
        select = {key: values.pop(key) for key in list(values) if _section(key) == "select"}
        return cls(assignments(values), seeds, products)._with(select.items())

    def _with(self, overrides: Iterable[tuple[Any, Any]]) -> Self:
        grid = self
        # Names go first: a new component drops what the config set for the old one, not what is set here.
        for key, value in sorted(overrides, key=lambda pair: str(pair[0]).removesuffix(".name") not in KINDS):
            grid = grid._overridden(str(key), value)
        return grid

    @staticmethod
    def config_of(spec: RunSpec) -> dict[str, Any]:
        """A config of just this run."""
        unused = {"seed"} if spec.num_classes == "estimate" else {"seed", "estimator"}
        return {"format": FORMAT, **spec.model_dump(mode="json", exclude=unused), "seeds": [spec.seed]}

    def runs(self) -> list[RunSpec]:
        """Every distinct run, validated. A setting collapses for a component that lacks it."""
        return distinct(spec for point in self._checked_points() for spec in point.runs)

    def candidate_groups(self) -> list[CandidateGroup]:
        """Under `select`, the runs in groups that each have one winner. Otherwise none."""
        if not self.select:
            return []
        points = self._checked_points()
        axes = {path for product in self.products for path in _paths_in(product)}
        with placing(self.places):
            return candidate_groups(points, axes, validated(Select, dict(self.select), "select"))

    def _checked_points(self) -> list[Point]:
        count = sum(
            math.prod(map(len, product.values())) * (1 if "seeds" in product else len(self.seeds))
            for product in self.products
        )
        if count > MOST_RUNS:
            raise InputError(
                f"grid: its axes and seeds make {count:,} runs, over the limit of {MOST_RUNS:,}. Vary one "
                "factor at a time, with a list under `grid`, or split the config."
            )
        with placing(self.places):
            return self._resolved_points()

    def _resolved_points(self) -> list[Point]:
        points: list[Assignments] = []
        chosen_anywhere: set[tuple[str, str]] = set()
        for product in self.products:
            chosen: set[tuple[str, str]] = set()
            points += [self._collapsed(point, chosen) for point in self._points(product)]
            _require_used(_paths_in(product), chosen)
            chosen_anywhere |= chosen
        own = [path for path in self.settings if not (path in self.inherited and owners(path))]
        _require_used(own, chosen_anywhere)  # first, or a mistyped key would pass for a missing one

        resolved = []
        for point in points:
            seeds = [point.pop("seeds")] if "seeds" in point else self.seeds
            resolved.append(
                Point(point, [RunSpec.parse(nest(point) | {"seed": _checked_seed(seed)}) for seed in seeds])
            )
        specs = [point.runs[0] for point in resolved]
        if all(spec.num_classes != "estimate" for spec in specs) and any(
            spec.estimator != spec.recipe_for("estimator") for spec in specs
        ):
            raise InputError("estimator: no run estimates the class count. Add `num_classes: estimate`.")
        return resolved

    def _points(self, product: Product) -> Iterator[Assignments]:
        for values in itertools.product(*product.values()):
            yield self.settings | {path: value for assigned in values for path, value in assigned.items()}

    @staticmethod
    def _collapsed(point: Assignments, chosen: set[tuple[str, str]]) -> Assignments:
        named = with_recipes({kind: point[f"{kind}.name"] for kind in KINDS if f"{kind}.name" in point})
        names = {kind: named[kind]["name"] for kind in KINDS}
        for named_kind, name in names.items():
            registry.get(named_kind, name)  # refuses a wrong name before anything is said of its settings
        chosen.update(names.items())
        return {
            path: value
            for path, value in point.items()
            if not ((kind := kind_of(path)) and lacks(kind, names[kind], path))
        }

    def _overridden(self, key: str, value: Any) -> Self:
        if key == "grid":
            return replace(self, products=_products(value))
        if key.startswith("grid."):
            axes = _product({key.removeprefix("grid."): value})
            return replace(self, products=[{**product, **axes} for product in self.products])
        if key == "select":
            chosen = value if isinstance(value, Mapping) else {"by": value}
            return replace(self, select={} if value in (None, "none") else {"by": "validation", **chosen})
        if key.startswith("select."):
            return replace(
                self, select={"by": "validation", **self.select, key.removeprefix("select."): value}
            )
        if key == "plugins":
            raise InputError("--set plugins: give each as --plugin FILE.")
        if key == "seeds":
            return replace(self._without({"seeds"}), seeds=_listed(key, value))
        assigned = assignments({key: value})
        grid = self._without({*assigned, *self._made_idle_by(assigned)})
        return replace(grid, settings=grid.settings | assigned, inherited=self.inherited - assigned.keys())

    def _made_idle_by(self, assigned: Assignments) -> Iterator[str]:
        """What the config sets for a component that an override replaces, and the new one lacks."""
        for path in {*self.settings, *(path for product in self.products for path in _paths_in(product))}:
            kind = kind_of(path)
            replaced = (
                kind and (name := assigned.get(f"{kind}.name")) and lacks(kind, name, path) and owners(path)
            )
            if replaced or (kind == "estimator" and assigned.get("num_classes", "estimate") != "estimate"):
                yield path

    def _without(self, paths: set[str]) -> Self:
        def kept(assigned: Assignments) -> Assignments:
            return {path: value for path, value in assigned.items() if path not in paths}

        products: list[Product] = [
            {axis: [kept(value) for value in values] for axis, values in product.items()}
            for product in self.products
        ]
        return replace(self, settings=kept(self.settings), products=products)


def _section(key: object) -> str:
    return str(key).partition(".")[0]


def _products(grid: Any) -> list[Product]:
    products = grid if isinstance(grid, list) else [grid or {}]
    if not products or not all(isinstance(product, Mapping) for product in products):
        raise InputError("grid: expected axes such as `ffn.K: [4, 8]`, or a list of mappings of such axes.")
    return [_product(product) for product in products]


def _product(axes: Mapping[Any, Any], prefix: str = "") -> dict[str, list[Assignments]]:
    product: dict[str, list[Assignments]] = {}
    for key, values in axes.items():
        axis = f"{prefix}{key}"
        if isinstance(values, Mapping) and not isinstance(values.get("name"), str):
            added = _product(values, f"{axis}.")
        elif axis == "seeds":
            added = {axis: [{axis: seed} for seed in _listed(axis, values)]}
        else:
            name = axis.removesuffix(".name") if kind_of(axis) else check_path(axis)
            added = {name: [assignments({axis: value}) for value in _listed(f"grid: {axis}", values)]}
        if repeated := product.keys() & added.keys():
            raise InputError(f"grid: {min(repeated)} is given twice. Keep one.")
        product |= added
    return product


def _listed(field: str, values: Any) -> list[Any]:
    listed = list(values[: MOST_RUNS + 1]) if isinstance(values, list | tuple | range) else [values]
    if not listed:
        raise InputError(f"{field}: the list is empty. Give at least one value.")
    return listed


def _checked_seed(seed: Any) -> int:
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise InputError(f"seeds: expected whole numbers from 0, such as [0, 1, 2], got {seed!r}.")
    return seed


def _paths_in(product: Product) -> list[str]:
    return [path for values in product.values() for assigned in values for path in assigned]


def _require_used(paths: Iterable[str], chosen: set[tuple[str, str]]) -> None:
    for path in paths:
        if not (kind := kind_of(path)):
            continue
        names = sorted(name for its_kind, name in chosen if its_kind == kind)
        if all(lacks(kind, name, path) for name in names):
            choices = {f"{kind}.{own}" for name in names for own in registry.get(kind, name).Params.leaves()}
            elsewhere = f"It belongs to {', '.join(others)}. " if (others := owners(path)) else ""
            raise InputError(
                f"{path}: no chosen {kind} has this setting (chosen: {', '.join(names)}). "
                f"{elsewhere}{suggest(path, choices)}"
            )

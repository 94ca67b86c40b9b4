"""A config: shared settings and a grid of axes over them, which together expand into run specs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from gcdbench.config.axes import Product, as_list, paths_in, read_product, read_products
from gcdbench.config.baseline import Conditions, as_options, check_baseline, read_baseline
from gcdbench.config.continual import Continual
from gcdbench.config.departures import note_on_departures
from gcdbench.config.expansion import Expansion, Point, expand
from gcdbench.config.layers import FORMAT, StoredRun, as_setting, read_layers, with_line_numbers
from gcdbench.config.paths import (
    TOP_KEYS,
    Assignments,
    assignments,
    has_setting,
    kind_of,
    nest,
    owners,
    section_of,
)
from gcdbench.config.reading import parse_overrides
from gcdbench.config.search import RowSearch, Search, flat_space, row_searches
from gcdbench.config.selection import CandidateGroup, Select, candidate_groups
from gcdbench.config.spec import RunSpec, distinct
from gcdbench.config.table import TABLE_KEYS, Table, read_table_keys
from gcdbench.core.errors import InputError
from gcdbench.core.plugins import loading as plugins
from gcdbench.core.plugins.loading import Plugins
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import flatten, validated


@dataclass(frozen=True)
class GridSpec:
    """A loaded config. Its runs are every combination on each product's axes, once for each seed."""

    settings: Assignments
    """The settings that all runs share. An axis overrides them."""
    seeds: list[Any]
    products: list[Product]
    places: Mapping[str, str] = field(default_factory=dict)
    """The file and line of each setting, for error messages."""
    select: Mapping[str, Any] = field(default_factory=dict)
    inherited: frozenset[str] = frozenset()
    """The settings that came through `extends`. They may be for components that this config does not run."""
    baseline_conditions: Conditions = ()
    repeats: tuple[str, RunSpec] | None = None
    """If the config was a run's record, that run's hash and spec."""
    search: Mapping[str, Any] | None = None
    """The values under `search`, with the space by dotted path."""
    table_keys: tuple[tuple[str, Any], ...] = ()
    """The keys `table` and `published` with their values, in the order in which they were set."""

    @classmethod
    def load(
        cls,
        config: str | Path | Mapping[str, Any],
        overrides: Iterable[str] = (),
        extra_plugins: Plugins = (),
    ) -> Self:
        """Reads a config, with the configs that it extends, and loads its plugins.

        Args:
            config: A YAML file, a bundled config's name, a run's `record.json`, or the same as a mapping.
            overrides: `KEY=VALUE` texts, as `--set` takes them.
            extra_plugins: Python files or modules to load besides those that the config names.
        """
        base, *variants = layers = read_layers(config)
        parsed = parse_overrides(overrides)
        plugins.load(
            [*(source for layer in layers for source in layer.plugins), *plugins.locate(extra_plugins)]
        )

        # A record's `spec` is a config too, apart from the keys that only describe it.
        described = {"given", *RunSpec.model_computed_fields} if "given" in base.values else set()
        settings = {key: value for key, value in base.values.items() if key not in described}
        with with_line_numbers(base.places):
            grid = cls._of_stored_run(base.run) if base.run else cls._of(settings)
        for variant in variants:
            grid = replace(grid, inherited=frozenset(filter(kind_of, grid.settings)))
            values = variant.values
            with with_line_numbers(variant.places):
                # This refuses a key that is given twice, once nested and once dotted.
                assignments({key: value for key, value in values.items() if section_of(key) not in TOP_KEYS})
                # Its axes come last, so that they win over its shared settings as they do in a single file.
                grid = grid._with(
                    sorted(values.items(), key=lambda pair: section_of(pair[0]) in ("grid", "search"))
                )
        places = {key: place for layer in layers for key, place in layer.places.items()}
        for key, _ in parsed:
            places.pop(as_setting(key), None)
            # A new axis of components may leave out one for which the config has settings.
            if (kind := key.removeprefix("grid.").removesuffix(".name")) in KINDS and key.startswith("grid."):
                own = {path for path in grid.settings if kind_of(path) == kind}
                grid = replace(grid, inherited=grid.inherited | own)
        with with_line_numbers(places):
            return replace(grid._with(parsed), places=places)

    @staticmethod
    def config_of(spec: RunSpec) -> dict[str, Any]:
        """Returns a config whose only run is `spec`."""
        unused = {"seed", "validation", "selection", "given", *RunSpec.model_computed_fields}
        unused |= set() if spec.num_classes == "estimate" else {"estimator"}
        return {"format": FORMAT, **spec.model_dump(mode="json", exclude=unused), "seeds": [spec.seed]}

    def points(self) -> list[Point]:
        """Returns each choice on the axes, with its settings as the config gives them."""
        return self._expansion.points

    def runs(self) -> list[RunSpec]:
        """Returns every distinct run, validated. An axis collapses for a component that lacks its setting."""
        specs = distinct(spec for point in self._expansion.points for spec in point.runs)
        return [_as_repeat_of(self.repeats[1], spec) for spec in specs] if self.repeats else specs

    def candidate_groups(self) -> list[CandidateGroup]:
        """Returns the groups of runs from which `select` picks one winner each, or none without `select`."""
        if not self.select:
            return []
        points = self.points()
        with with_line_numbers(self.places):
            return candidate_groups(points, self._axes, self.validation)

    def searches(self) -> tuple[Search, list[RowSearch]]:
        """Returns the settings under `search`, and the search of each row."""
        points, settings = self._expansion.points, dict(self.search or {})
        space = settings.pop("space", {})
        with with_line_numbers(self.places):
            search = validated(Search, settings, "search")
            return search, row_searches(points, self._axes, space, self.validation)

    @property
    def validation(self) -> Select:
        """The settings under `select`, or their defaults."""
        return validated(Select, dict(self.select), "select")

    @property
    def _axes(self) -> set[str]:
        return {path for product in self.products for path in paths_in(product)}

    @property
    def baseline(self) -> list[str]:
        """The config's `baseline`, as the `KEY=VALUE` texts that `--baseline` takes."""
        return as_options(self.baseline_conditions)

    @property
    def table(self) -> tuple[Table, list[str]]:
        """The config's `table`, and its `published` files."""
        with with_line_numbers(self.places):
            return read_table_keys(self.table_keys)

    def notes(self, hashes: Iterable[str] | None = None) -> list[str]:
        """Returns what a plan should tell the user about this config.

        Args:
            hashes: The hashes of the planned runs. If the config was a run's record and that run is not
                among them, a note says so.
        """
        runs = ((nest(point.settings), point.runs[0]) for point in self.points())
        notes = [*self._expansion.notes, *note_on_departures(runs)]
        if self.repeats and hashes is not None and self.repeats[0] not in hashes:
            notes.append(
                f"This is not the recorded run {self.repeats[0]}: a setting, the data, the weights or the "
                "code has changed since. The new run gets its own hash."
            )
        return notes

    @cached_property
    def _expansion(self) -> Expansion:
        with with_line_numbers(self.places):
            points, notes = expand(self.settings, self.products, self.seeds, self.inherited)
            missing = check_baseline(self.baseline_conditions, [point.runs[0] for point in points])
        if (self.select or self.search is not None) and any(point.runs[0].continual for point in points):
            raise InputError(
                f"{'select' if self.search is None else 'search'}: its validation problem is static, so it "
                "cannot choose the settings of a continual run. Remove it, or `continual`."
            )
        return Expansion(points, [*notes, *missing])

    @classmethod
    def _of(cls, values: dict[str, Any]) -> Self:
        seeds, products = as_list("seeds", values.pop("seeds", 0)), read_products(values.pop("grid", None))
        options = {
            key: values.pop(key)
            for key in list(values)
            if section_of(key) in ("select", "search", "baseline", *TABLE_KEYS)
        }
        return cls(assignments(values), seeds, products)._with(options.items())

    @classmethod
    def _of_stored_run(cls, run: StoredRun) -> Self:
        spec = RunSpec.from_record(run.spec)
        values = {key: value for key, value in cls.config_of(spec).items() if key != "format"}
        return replace(cls._of(values), repeats=(run.hash, spec))

    def _with(self, overrides: Iterable[tuple[Any, Any]]) -> Self:
        def chooses_components(key: object) -> bool:
            return str(key).removesuffix(".name") in (*KINDS, "addons")

        grid = self
        # Names go first: a new component drops what the config set for the old one, not what is set here.
        for key, value in sorted(overrides, key=lambda pair: not chooses_components(pair[0])):
            grid = grid._overridden(str(key), value)
        return grid

    def _overridden(self, key: str, value: Any) -> Self:
        section, _, rest = key.partition(".")
        if key == "grid":
            return replace(self, products=read_products(value))
        if section == "grid":
            axes = read_product({rest: value})
            return replace(self, products=[{**product, **axes} for product in self.products])
        if key == "select":
            chosen = value if isinstance(value, Mapping) else {"by": value}
            return replace(self, select={} if value in (None, "none") else {"by": "validation", **chosen})
        if section == "select":
            return replace(self, select={"by": "validation", **self.select, rest: value})
        if section == "search":
            return replace(self, search=_search_with(self.search, rest, value))
        if section == "baseline":
            new = read_baseline({rest: value} if rest else value)
            kept = [pair for pair in self.baseline_conditions if rest and pair[0] not in dict(new)]
            return replace(self, baseline_conditions=(*kept, *new))
        if section in TABLE_KEYS:
            return replace(self, table_keys=(*self.table_keys, (key, value)))
        if key == "plugins":
            raise InputError("--set plugins: give each as --plugin FILE.")
        if key == "seeds":
            return replace(self._without({"seeds"}), seeds=as_list(key, value))
        assigned = assignments({key: value})
        if key == "continual" and not assigned:  # which is how it is switched off
            return self._without({f"continual.{name}" for name in Continual.model_fields})
        if key == "addons" and isinstance(value, Mapping) and value and self._addon_names() >= set(value):
            del assigned["addons"]  # the nested form of `addons.NAME.KEY`, which leaves the list as it is
        grid = self._without({*assigned, *self._made_unused_by(assigned)})
        return replace(grid, settings=grid.settings | assigned, inherited=self.inherited - assigned.keys())

    def _all_assignments(self) -> list[Assignments]:
        return [
            self.settings,
            *(own for product in self.products for axis in product.values() for own in axis),
        ]

    def _addon_names(self) -> set[str]:
        return {name for assigned in self._all_assignments() for name in assigned.get("addons", ())}

    def _made_unused_by(self, assigned: Assignments) -> Iterator[str]:
        """Yields the config's settings for components that an override replaces or removes."""
        for path in {path for own in self._all_assignments() for path in own}:
            if not (kind := kind_of(path)):
                continue
            chosen = assigned.get("addons" if kind == "addon" else f"{kind}.name")
            names: Iterable[Any] = chosen if isinstance(chosen, tuple) else [chosen]
            if chosen is not None and owners(path) and not any(has_setting(kind, n, path) for n in names):
                yield path
            if kind == "estimator" and assigned.get("num_classes", "estimate") != "estimate":
                yield path

    def _without(self, paths: set[str]) -> Self:
        def kept(assigned: Assignments) -> Assignments:
            return {path: value for path, value in assigned.items() if path not in paths}

        products: list[Product] = [
            {axis: [kept(value) for value in values] for axis, values in product.items()}
            for product in self.products
        ]
        search = self.search
        if search and (space := search.get("space")):  # with its last range, the search goes too
            search = {**search, "space": kept(space)} if kept(space) else None
        return replace(self, settings=kept(self.settings), products=products, search=search)


def _search_with(search: Mapping[str, Any] | None, key: str, value: Any) -> Mapping[str, Any] | None:
    """Sets one key under `search`. With no key, it replaces the whole search."""
    if not key:
        if value in (None, "none"):
            return None
        if not isinstance(value, Mapping):
            raise InputError(f"search: expected `space` and `samples` under it, or `none`, got {value!r}.")
        search = {}
        for own_key, own_value in value.items():
            search = _search_with(search, str(own_key), own_value)
        return search
    search, (section, _, path) = search or {}, key.partition(".")
    if section != "space":
        return {**search, key: value}
    kept = search.get("space", {}) if path else {}
    return {**search, "space": kept | dict(flat_space({path: value} if path else value))}


def _as_repeat_of(recorded: RunSpec, spec: RunSpec) -> RunSpec:
    """Restores what a config has no keys for: what `select` added, and which settings were given.

    A run that overrides have changed is not the one that validation chose, so it is not marked as a winner.
    """
    before, now = (flatten(each.model_dump()) for each in (recorded, spec))
    changed = {path for path in spec.given if path in now and before.get(path) != now[path]}
    given = tuple(sorted({*recorded.given, *changed}))
    spec = spec.model_copy(update={"validation": recorded.validation, "given": given})
    winner = spec.model_copy(update={"selection": recorded.selection})
    is_unchanged = winner.identity() | {"seed": recorded.seed} == recorded.identity()
    return winner if is_unchanged else spec

"""Reads the value of `grid`: one product of axes, or a list of such products."""

from collections.abc import Mapping
from typing import Any

from gcdbench.config.paths import Assignments, assignments, check_path, kind_of
from gcdbench.core.errors import InputError

MAX_RUNS = 100_000
"""The most runs that a grid may have, counted before duplicates are merged."""

DISTRIBUTIONS = ("uniform", "loguniform", "randint", "choice")
"""The ranges that `search` takes, under the names that Ray Tune gives them."""

Product = Mapping[str, list[Assignments]]
"""The values of each axis. A value is the settings that it assigns, which are several for a component."""


def read_products(grid: Any) -> list[Product]:
    products = grid if isinstance(grid, list) else [grid or {}]
    if not products or not all(isinstance(product, Mapping) for product in products):
        raise InputError("grid: expected axes such as `ffn.K: [4, 8]`, or a list of mappings of such axes.")
    return [read_product(product) for product in products]


def read_product(axes: Mapping[Any, Any], prefix: str = "") -> dict[str, list[Assignments]]:
    product: dict[str, list[Assignments]] = {}
    for key, values in axes.items():
        axis = f"{prefix}{key}"
        if is_range(values):
            raise InputError(
                f"grid: {axis}: a grid takes a list of values. A range goes under `search.space`."
            )
        if isinstance(values, Mapping) and not isinstance(values.get("name"), str):
            added = read_product(values, f"{axis}.")
        elif axis == "seeds":
            added = {axis: [{axis: seed} for seed in as_list(axis, values)]}
        else:
            name = axis.removesuffix(".name") if kind_of(axis) else check_path(axis)
            added = {name: [assignments({axis: value}) for value in as_list(f"grid: {axis}", values)]}
        if repeated := product.keys() & added.keys():
            raise InputError(f"grid: {min(repeated)} is given twice. Keep one.")
        product |= added
    return product


def is_range(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in DISTRIBUTIONS


def as_list(field: str, values: Any) -> list[Any]:
    """Reads a list of values, for which a single value may stand."""
    listed = list(values[: MAX_RUNS + 1]) if isinstance(values, list | tuple | range) else [values]
    if not listed:
        raise InputError(f"{field}: the list is empty. Give at least one value.")
    return listed


def paths_in(product: Product) -> list[str]:
    """Returns every setting that some value of some axis assigns."""
    return [path for values in product.values() for assigned in values for path in assigned]

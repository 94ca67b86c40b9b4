"""The config key `search`: a space of settings, which each row of the grid searches by itself."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import Field

from gcdbench.config.axes import DISTRIBUTIONS, is_range
from gcdbench.config.expansion import Point, expand
from gcdbench.config.paths import Assignments, check_path
from gcdbench.config.protocol import Protocol
from gcdbench.config.selection import Select
from gcdbench.config.spec import RunSpec, spec_key
from gcdbench.core.errors import InputError
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Seed, Settings

MOST_SAMPLES = 10_000


class Search(Settings):
    """The settings under `search`, apart from its space."""

    samples: int = Field(20, ge=1, le=MOST_SAMPLES, description="Number of trials that each row gets.")
    algorithm: Literal["random", "optuna"] = Field(
        "random", description="What proposes the next values: Tune's random search, or Optuna's TPE."
    )
    scheduler: Literal["asha", "none"] = Field(
        "none", description="`asha` stops the weaker trials after a ninth or a third of their epochs."
    )
    seed: Seed = Field(0, description="Seed of the sampled values.")


class Range(NamedTuple):
    """The values of one setting, as the name of Tune's distribution and its bounds or choices."""

    distribution: str
    values: list[Any]

    @property
    def extremes(self) -> list[Any]:
        """Values that stand for all others when the config is checked."""
        return [self.values[0], self.values[1] - 1] if self.distribution == "randint" else self.values

    def holds(self, value: Any) -> bool:
        return (
            value in self.values
            if self.distribution == "choice"
            else self.extremes[0] <= value <= self.extremes[1]
        )

    def rounded(self, value: Any) -> Any:
        """Rounds a sampled real number to three significant digits, so that a table can show it whole."""
        if self.distribution == "choice":
            return self.values[self.values.index(value)]  # as it was typed, and not as a NumPy number
        if self.distribution == "randint":
            return int(value)
        return min(max(float(f"{value:.3g}"), self.values[0]), self.values[1])


@dataclass(frozen=True)
class RowSearch:
    """One row of the grid, with the part of the space that applies to it. That part may be empty."""

    settings: Assignments
    seeds: list[int]
    space: Mapping[str, Range]
    select: Select
    ffns: Collection[str]
    """The FFNs of the whole grid, whose masks may raise this row's default number of trained blocks."""

    def runs(self, values: Assignments) -> list[RunSpec]:
        """Returns the row's runs on the whole split, with these values for the searched settings."""
        return expand(self.settings | values, [{}], self.seeds, values, self.ffns).points[0].runs

    def trial(self, values: Assignments) -> list[RunSpec]:
        """Returns the validation runs that score these values."""
        return self.select.validation_runs(self.runs(values))

    def count_distinct(self, tried: Iterable[Assignments]) -> int:
        """Counts the different runs among some trials. Values may repeat, or matter only beside others."""
        different = {repr(values): values for values in tried}.values()
        return len({spec_key(self.runs(values)[0]) for values in different})

    @property
    def example(self) -> Assignments:
        """The first value of each range."""
        return {path: each.extremes[0] for path, each in self.space.items()}

    def variations(self, path: str) -> list[Assignments]:
        """Returns the example with each extreme of one range."""
        return [self.example | {path: value} for value in self.space[path].extremes]


def flat_space(space: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each range of a nested or dotted space with its dotted path, without checking it."""
    if not isinstance(space, Mapping):
        raise InputError(
            "search.space: expected a range for each setting, such as "
            "`training.lr: {loguniform: [0.001, 0.1]}`."
        )
    for key, value in space.items():
        path = f"{prefix}{key}".replace("η", "eta")
        is_section = isinstance(value, Mapping) and any(isinstance(each, Mapping) for each in value.values())
        yield from flat_space(value, f"{path}.") if is_section else [(path, value)]


def row_searches(
    points: Sequence[Point], axes: Collection[str], space: Mapping[str, Any], select: Select
) -> list[RowSearch]:
    """Checks a space, and returns a search for each row of the grid."""
    if not space:
        raise InputError(
            "search.space: give at least one range, such as `training.lr: {loguniform: [0.001, 0.1]}`."
        )
    if select.over:
        raise InputError("select.over: under `search`, every axis of the grid keeps its rows. Remove it.")
    ranges = {path: _read_range(path, value, axes) for path, value in sorted(space.items())}

    rows: defaultdict[str, list[Point]] = defaultdict(list)
    for point in points:
        rows[spec_key(point.runs[0].model_copy(update={"seed": 0}))].append(point)
    ffns = {runs[0].ffn.name for own, runs in points if own.get("backbone.trained_blocks") not in (0, 1)}
    searches = []
    for same in rows.values():
        seeds = list(dict.fromkeys(run.seed for each in same for run in each.runs))
        whole = RowSearch(same[0].settings, seeds, ranges, select, ffns)
        searches.append(replace(whole, space={p: each for p, each in ranges.items() if _matters(whole, p)}))
    for path in ranges:
        if not any(path in search.space for search in searches):
            raise InputError(f"search.space.{path}: it changes no row of this grid. Remove it.")
    return searches


def _matters(row: RowSearch, path: str) -> bool:
    return len({spec_key(row.runs(values)[0]) for values in row.variations(path)}) > 1


def _read_range(path: str, value: Any, axes: Collection[str]) -> Range:
    key = f"search.space.{check_path(path)}"
    if path.removesuffix(".name") in (*KINDS, "addons"):
        raise InputError(f"{key}: a search tunes settings. List components under `grid`.")
    if Protocol.is_set_by(path) or path == "held_out":
        raise InputError(
            f"{key}: it is part of the problem, so its values do not compete. Put it under `grid`."
        )
    if path in axes:
        raise InputError(f"{key}: it is an axis of the grid too. Keep one.")
    if not is_range(value):
        raise InputError(
            f"{key}: expected one of {', '.join(DISTRIBUTIONS)}, as in `{{loguniform: [0.001, 0.1]}}` or "
            f"`{{choice: [4, 8]}}`, got {value!r}."
        )
    ((distribution, values),) = value.items()
    values = list(values) if isinstance(values, list | tuple) else [values]
    if distribution == "choice":
        if len(values) < 2 or not all(isinstance(each, str | int | float | None) for each in values):
            raise InputError(f"{key}: `choice` takes two or more numbers or words, got {values!r}.")
        return Range(distribution, values)
    types = (int,) if distribution == "randint" else (int, float)
    numbers = len(values) == 2 and all(type(each) in types and math.isfinite(each) for each in values)
    if not numbers or values[0] >= values[1] or (distribution == "loguniform" and values[0] <= 0):
        what = {"randint": "whole numbers", "loguniform": "numbers above 0"}.get(distribution, "numbers")
        raise InputError(f"{key}: `{distribution}` takes two {what}, the smaller first, got {values!r}.")
    # As floats, the bounds are refused by a setting that takes only whole numbers.
    return Range(distribution, values if distribution == "randint" else list(map(float, values)))

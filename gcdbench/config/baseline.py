"""Reads the config key `baseline`, which names the rows that the leaderboard compares the others with."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gcdbench.config.axes import read_product
from gcdbench.config.paths import Assignments, kind_of, owners
from gcdbench.config.reading import parse_override
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.component import NAME
from gcdbench.core.errors import InputError, did_you_mean
from gcdbench.core.settings import flatten

Conditions = tuple[tuple[str, Any], ...]
"""Dotted paths with the values that a baseline has. A path that is repeated offers a choice of values."""


def read_baseline(value: Any) -> Conditions:
    """Reads a mapping such as `{method: simgcd}`, or `{method: [simgcd, selex]}` for several baselines."""
    if value in (None, "none"):
        return ()
    if not isinstance(value, Mapping):
        raise InputError(f"baseline: expected settings such as {{method: simgcd}}, got {value!r}.")
    # The value of `addons` is one list. Any other list is a choice of values, as on an axis.
    axes = {key: [own] if key == "addons" else own for key, own in value.items()}
    try:
        options = [assigned for values in read_product(axes).values() for assigned in values]
        conditions = tuple(pair for assigned in options for pair in assigned.items())
        for path, wanted in conditions:
            if path == "addons" or path.endswith(".name"):
                for name in wanted if path == "addons" else [wanted]:
                    registry.get(kind_of(path) or "addon", name)
    except InputError as error:
        raise InputError(f"baseline: {str(error).removeprefix('grid: ')}") from None
    return conditions


def as_options(conditions: Conditions) -> list[str]:
    """Writes the conditions as the `KEY=VALUE` texts that `--baseline` takes."""

    def text(value: Any) -> str:
        is_plain = isinstance(value, str) and NAME.fullmatch(value)
        return (
            value if is_plain and parse_override(f"_={value}")[1] == value else json.dumps(value, default=str)
        )

    return [f"{path.removesuffix('.name')}={text(value)}" for path, value in conditions]


def check_baseline(conditions: Conditions, runs: Sequence[RunSpec]) -> list[str]:
    """Refuses a key that is no setting, and returns a warning for each value that no run has.

    A missing value is no error, since the output folder may hold that row from another config.
    """
    rows: list[Assignments] = [
        flatten(run.model_dump(mode="json")) | {"addons": list(run.addons)} for run in runs if conditions
    ]
    notes = []
    for (path, value), option in zip(conditions, as_options(conditions), strict=True):
        if not (owners(path) or any(path in row for row in rows)):
            hint = did_you_mean(path, {key for row in rows for key in row})
            raise InputError(f"baseline: there is no setting '{path}'.{hint}")
        wanted = json.loads(json.dumps(value, default=str))
        if not any(path in row and row[path] == wanted for row in rows):
            notes.append(
                f"baseline: no run of this config has {option}. Rows are compared with it only if the output "
                "folder already holds such a run."
            )
    return notes

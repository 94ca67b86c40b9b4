"""Merges the rows that differ only along some axes, such as the seed of the split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gcdbench.config.protocol import Protocol
from gcdbench.core.errors import InputError
from gcdbench.core.keys import key_of
from gcdbench.core.settings import varying, within
from gcdbench.results.labels import natural_order, owner_of
from gcdbench.results.rows import Row

_FINGERPRINTS = {"split": ("data", "split", "held_out"), "backbone": ("weights",)}
"""The fingerprints that change with each part of a protocol."""


def pool_rows(rows: Sequence[Row], axes: Sequence[str]) -> list[Row]:
    """Replaced rows stay as they are, and so do rows that have none of the axes."""
    merging = [row for row in rows if not row.replaced and any(axis in row.settings for axis in axes)]
    values = {
        axis: sorted({str(row.settings[axis]) for row in merging if axis in row.settings}, key=natural_order)
        for axis in axes
    }
    if constant := [axis for axis in axes if len(values[axis]) < 2]:
        raise InputError(
            f"--pool: all rows have the same {constant[0]}, so there is nothing to pool. Run a grid with "
            "several values of it first."
        )
    parts = {part for axis in axes for part in Protocol.parts_set_by(axis)}
    changing = [f"fingerprint.{name}" for part in parts for name in _FINGERPRINTS.get(part, ())]
    free = [*changing, *_free_settings(merging, axes), "selection.candidates"]

    groups: defaultdict[str, list[Row]] = defaultdict(list)
    for row in merging:
        fixed = {key: value for key, value in row.settings.items() if not within(key, [*free, *row.tuned])}
        groups[key_of([fixed, [axis in row.settings for axis in axes]])].append(row)

    pooled = []
    for key, members in groups.items():
        settings = _shared(members) | {
            axis: " ".join(values[axis]) for axis in axes if axis in members[0].settings
        }
        for name in (name for name in changing if name in members[0].settings):
            section = "backbone.weights" if name.endswith("weights") else "dataset"
            source = {
                path: value
                for path, value in settings.items()
                if within(path, [section]) and not within(path, free)
            }
            settings[name] = key_of(["pooled", source])
        pooled.append(_merged(key, settings, members, axes))

    # A row that lacks one of the splits has a mean that is not comparable with the others'.
    widest: defaultdict[Protocol, set[tuple[str, ...]]] = defaultdict(set)
    for row in pooled:
        widest[row.protocol._replace(views=())].update(row.pooled_values.values())
    return [
        replace(
            row, lacks_pooled_values=set(row.pooled_values.values()) < widest[row.protocol._replace(views=())]
        )
        for row in pooled
    ] + sorted(set(rows) - set(merging), key=lambda row: row.key)


def _free_settings(rows: Sequence[Row], axes: Sequence[str]) -> set[str]:
    """Returns the axes, and the settings that only follow from a pooled component or from its recipe."""
    components = [axis for axis in axes if axis.endswith(".name")]
    if not components:
        return set(axes)

    def group(row: Any, key: str) -> object:
        return row["method.name"], owner_of(row, key), *(row.get(axis) for axis in components)

    settings = [row.settings for row in rows]
    own_axes = set(varying(settings, group))
    sections = [axis.removesuffix(".name") for axis in components]
    sections += ["method", "evaluator", "estimator", "augmentation", "training", "backbone.trained_blocks"]
    follows = {
        key
        for row in settings
        for key in row
        if within(key, sections)
        and not key.endswith(".name")
        and key not in ("training.views", "method.imported")
    }
    return set(axes) | (follows - own_axes)


def _shared(members: Sequence[Row]) -> dict[str, Any]:
    """Keeps a setting that all members have. If its values differ, as tuned ones may, all are listed."""
    settings = {}
    for key, first in members[0].settings.items():
        if all(key in row.settings for row in members):
            seen = sorted({str(row.settings[key]) for row in members}, key=natural_order)
            settings[key] = first if len(seen) == 1 else " ".join(seen)
    return settings


def _merged(key: str, settings: dict[str, Any], members: Sequence[Row], axes: Sequence[str]) -> Row:
    values = {row: tuple(str(row.settings.get(axis)) for axis in axes) for row in members}
    if len(set(values.values())) < len(members):
        raise InputError(
            f"--pool: two rows of {settings['method.name']} have the same settings and the same "
            f"{' and '.join(axes)}, on different data. Give the folder of only one of them."
        )
    ordered = sorted(members, key=lambda row: natural_order(values[row]))
    return Row(
        key,
        settings,
        [record for row in ordered for record in row.records],
        sum(row.missing for row in members),
        baseline=ordered[0].baseline,
        pooled=axes,
        pooled_values={record.hash: values[row] for row in members for record in row.records},
    )

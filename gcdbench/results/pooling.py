"""Merges the rows that differ only along some axes, such as the seed of the split."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gcdbench.config.protocol import Protocol
from gcdbench.core.errors import InputError
from gcdbench.core.keys import key_of
from gcdbench.core.settings import varying, within
from gcdbench.results.described import is_choice
from gcdbench.results.labels import natural_order, owner_of
from gcdbench.results.rows import PRECISION, Row

_FINGERPRINTS = {"split": ("data", "split", "held_out"), "backbone": ("weights",)}
"""The fingerprints that change with each part of a protocol."""


def pool_rows(rows: Sequence[Row], axes: Sequence[str]) -> list[Row]:
    """Replaced rows stay as they are, and so do rows that have none of the axes."""
    if PRECISION in axes:
        rows, axes = _across_precisions(rows), [axis for axis in axes if axis != PRECISION]
    merging = [row for row in rows if not row.replaced and any(axis in row.settings for axis in axes)]
    seen = {axis: {str(row.settings[axis]) for row in merging if axis in row.settings} for axis in axes}
    if constant := [axis for axis in axes if len(seen[axis]) < 2]:
        raise InputError(
            f"--pool: all rows have the same {constant[0]}, so there is nothing to pool. Run a grid with "
            "several values of it first."
        )
    parts = {part for axis in axes for part in Protocol.parts_set_by(axis)}
    changing = [f"fingerprint.{name}" for part in parts for name in _FINGERPRINTS.get(part, ())]
    free = [*changing, *axes]

    pooled, widest = {}, defaultdict[str, set[tuple[str, ...]]](set)
    for members in _groups(merging, axes, free):
        finished = [row for row in members if row.records] or members
        settings, places = _shared(finished), {_place(row, axes) for row in finished}
        settings |= {axis: str(settings[axis]) for axis in axes if axis in settings}
        sources = []
        for name in (name for name in changing if name in members[0].settings):
            sections = ["backbone.weights"] if name.endswith("weights") else ["dataset", "continual"]
            own = {path: value for path, value in settings.items() if within(path, sections)}
            sources.append({path: value for path, value in own.items() if not within(path, free)})
            # A row that lacks one of the splits solves another problem, so it gets its own protocol.
            settings[name] = key_of(["pooled", sources[-1], [own.get(axis) for axis in axes]])
        row = _merged(settings, members, axes)
        rest = [value for part, value in row.protocol._asdict().items() if part not in {*parts, "views"}]
        pooled[row] = widest[key_of([rest, sources])]
        pooled[row].update(places)
    return [
        replace(row, lacks_pooled_values=set(row.pooled_values.values()) < places)
        for row, places in pooled.items()
    ] + sorted(set(rows) - set(merging), key=lambda row: row.key)


def _across_precisions(rows: Sequence[Row]) -> list[Row]:
    """Makes the runs of rows that differ only in their precision the seeds of one row.

    A seed that ran at both counts once, at float32.
    """
    groups = defaultdict(list)
    for row in rows:
        own = {
            path: value for path, value in row.settings.items() if not path.endswith((PRECISION, "held_out"))
        }
        groups[row.key if row.replaced else key_of(own)].append(row)
    joined = []
    for members in groups.values():
        members.sort(key=lambda row: row.settings.get(PRECISION) == "float32")
        by_seed = {record.identity["seed"]: (record, row) for row in members for record in row.records}
        used = list(dict.fromkeys(row for _, row in by_seed.values())) or members
        row = _merged(members[0].settings | _shared(used), members, ())
        joined.append(
            replace(
                row,
                records=[by_seed[seed][0] for seed in sorted(by_seed)],
                given=row.given - {PRECISION},
                always_given=row.always_given - {PRECISION},
                pooled_values={},
                replaced=members[0].replaced,
            )
        )
    return joined


def _groups(rows: Sequence[Row], axes: Sequence[str], free: Sequence[str]) -> Iterable[list[Row]]:
    """Groups the rows whose given settings are the same but for the axes. Defaults may follow an axis."""
    settings = [row.settings for row in rows]
    varied = set(varying(settings, lambda row, key: (owner_of(row, key), *map(row.get, axes))))
    fixed = {"dataset.name", "backbone.name", "method.name", "method.imported", "ffn.name", "addons"}
    fixed |= {key for row in settings for key in row if key.startswith(("fingerprint.", "selection."))}
    fixed -= {"fingerprint.held_out", "selection.candidates"}

    def key(row: Row, counted: Container[str]) -> str:
        paths = (path for path in row.settings if path in fixed or (is_choice(path) and path in counted))
        own = {path: row.settings[path] for path in paths if not within(path, [*free, *row.tuned])}
        return key_of([own, [axis in row.settings for axis in axes]])

    # Rows with equal values belong together, even if only one of their configs wrote out a default.
    equal = defaultdict(list)
    for row in rows:
        equal[key(row, row.settings)].append(row)
    if all(axis.startswith("dataset.") and axis != "dataset.name" for axis in axes):
        yield from equal.values()  # no default follows the draw of a split
        return
    as_given, sections = defaultdict(list), [axis.removesuffix(".name") for axis in axes]
    for same in equal.values():
        given = frozenset.intersection(*(row.always_given for row in same))
        # A pooled component's own settings go with it, unless they are an axis too.
        counted = {path for path in given if path in varied or not within(path, sections)}
        as_given[key(same[0], counted)].append(same)
    for parts in as_given.values():
        members = [row for same in parts for row in same]
        # Two rows at one place differ in a default that has changed between their runs.
        yield from [members] if len({_place(row, axes) for row in members}) == len(members) else parts


def _place(row: Row, axes: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(row.settings.get(axis)) for axis in axes)


def _shared(members: Sequence[Row]) -> dict[str, Any]:
    """Keeps a setting that all members have. If its values differ, as tuned ones may, all are listed."""
    settings = {}
    for key, first in members[0].settings.items():
        if all(key in row.settings for row in members):
            seen = sorted({str(row.settings[key]) for row in members}, key=natural_order)
            settings[key] = first if len(seen) == 1 else " ".join(seen)
    return settings


def _merged(settings: dict[str, Any], members: Sequence[Row], axes: Sequence[str]) -> Row:
    values = {row: _place(row, axes) for row in members}
    if axes and len(set(values.values())) < len(members):
        raise InputError(
            f"--pool: two rows of {settings['method.name']} have the same settings and the same "
            f"{' and '.join(axes)}, on different data. Give the folder of only one of them."
        )
    ordered = sorted(members, key=lambda row: natural_order(values[row]))
    return Row(
        key_of(sorted(row.key for row in members)),
        [record for row in ordered for record in row.records],
        frozenset.union(*(row.missing for row in members)),
        kept=sum(row.kept for row in members),
        has_earlier_code=any(row.has_earlier_code for row in members),
        baseline=ordered[0].baseline,
        settings=settings,
        given=frozenset.union(*(row.given for row in members)),
        always_given=frozenset.intersection(*(row.always_given for row in members)),
        titles=members[0].titles,
        remarks={key: words for row in members for key, words in row.remarks.items()},
        pooled=axes,
        pooled_values={record.hash: values[row] for row in members for record in row.records},
    )

"""Finds the rows that newer work has replaced: edited code, a new version, changed data or a wider search."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from gcdbench.config.protocol import STAGE_DRAWS
from gcdbench.core.settings import within
from gcdbench.results.described import Flat, tuned_settings
from gcdbench.store.migrate import RELEASE

UNPLANNED = -1


class Origin(NamedTuple):
    """What a row was made from, and when."""

    stored: Flat
    """Its dotted identity and fingerprints."""
    files: Mapping[str, str]
    """The paths of its files, by their settings."""
    configuration: str
    """The key of its settings and data. Rows that share it differ only in their code."""
    code: Mapping[str, str]
    """The digest of each module and plugin."""
    order: int
    """When it was last asked for or imported, as in `PlanRecord.order`, or else `UNPLANNED`."""

    @property
    def versions(self) -> dict[str, int]:
        """The version of each component."""
        return {
            f"{key} {self.stored.get(key.removesuffix('version') + 'name')}": int(value)
            for key, value in self.stored.items()
            if is_version(key)
        }


def is_version(key: str) -> bool:
    return key.endswith(".version")


def find_replaced(rows: Mapping[str, Origin]) -> dict[str, list[str]]:
    """Returns, by row key, the warnings that say how a row was replaced."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for key, warning in _run_again(rows):
        found[key].add(warning)
    for key in _outdated(rows, {key: dict(_data(origin)) for key, origin in rows.items()}):
        found[key].add("old-data")
    for key in _earlier_winners(rows):
        found[key].add("old-selection")
    return {key: sorted(warnings) for key, warnings in found.items()}


def find_earlier_code(rows: Mapping[str, Origin]) -> set[str]:
    """Returns the rows with a module, a plugin or a version that a later plan had in another revision."""
    return _outdated(
        rows,
        {
            key: {
                **origin.code,
                **origin.versions,
                "release": origin.code.get(RELEASE),
            }
            for key, origin in rows.items()
            if "method.imported" not in origin.stored
        },
    )


def _run_again(rows: Mapping[str, Origin]) -> Iterator[tuple[str, str]]:
    """Other code replaces only the row with the same settings, so a debugging run replaces no real one."""
    revisions = defaultdict(list)
    for key, origin in rows.items():
        revisions[origin.configuration].append(key)
    for keys in (keys for keys in revisions.values() if len(keys) > 1):
        age = {key: (rows[key].order, sum(rows[key].versions.values())) for key in keys}
        latest = [key for key in keys if age[key] == max(age.values())]
        for key in keys:
            if key not in latest:
                yield key, "old-code" if rows[key].versions == rows[latest[0]].versions else "old-version"
            elif len(latest) > 1:
                yield key, "mixed-code"


def _outdated(rows: Mapping[str, Origin], revisions: Mapping[str, Mapping[Any, Hashable]]) -> set[str]:
    """`revisions` has the revision of all that each row depends on. The latest plan's are current."""
    latest: dict[Hashable, tuple[int, set[Hashable]]] = {}
    for key in sorted(revisions, key=lambda key: -rows[key].order):
        for subject, revision in revisions[key].items():
            order, current = latest.setdefault(subject, (rows[key].order, set()))
            if order == rows[key].order:
                current.add(revision)
    return {
        key
        for key, own in revisions.items()
        if any(own[subject] not in latest[subject][1] for subject in own)
    }


def _data(origin: Origin) -> Iterator[tuple[Hashable, Hashable]]:
    """Yields each dataset and file that a row depends on, with its content."""
    stored, files = origin.stored, origin.files

    def named(*sections: str) -> str:
        own = {key: value for key, value in {**stored, **files}.items() if key.startswith(sections)}
        return repr(sorted(pair for pair in own.items() if not is_version(pair[0])))

    data = named("dataset.", "validation.", *STAGE_DRAWS)
    yield data, (stored.get("fingerprint.data"), stored.get("fingerprint.split"))
    if "fingerprint.held_out" in stored:
        yield (data, "held out"), stored["fingerprint.held_out"]
    yield named("backbone.name", "backbone.model", "backbone.weights"), stored.get("fingerprint.weights")
    yield from (((key, path), str(stored[key])) for key, path in files.items() if key in stored)


def _earlier_winners(rows: Mapping[str, Origin]) -> Iterator[str]:
    """Yields the winners of a `select` that was later run again over the same settings, or over more."""
    winners = {key: origin for key, origin in rows.items() if "selection.over" in origin.stored}
    tuned = {key: frozenset(tuned_settings(origin.stored)) for key, origin in winners.items()}
    for searched in set(tuned.values()):
        free = [
            "selection",
            "held_out",
            "fingerprint.held_out",
            *(path.removesuffix(".name") for path in searched),
        ]
        fixed = {
            key: repr(
                sorted(
                    pair
                    for pair in origin.stored.items()
                    if not (within(pair[0], free) or is_version(pair[0]))
                )
            )
            for key, origin in winners.items()
            if tuned[key] <= searched
        }
        latest: dict[str, Origin] = {}
        for key in sorted(
            (key for key in fixed if tuned[key] == searched), key=lambda key: winners[key].order
        ):
            latest[fixed[key]] = winners[key]
        for key, same in fixed.items():
            own, last = winners[key], latest.get(same, winners[key])
            if own.order < last.order and own.configuration != last.configuration:
                yield key

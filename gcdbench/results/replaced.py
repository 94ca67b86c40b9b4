"""Finds the rows that newer work has replaced: edited code, a new version, changed data or a wider search."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from gcdbench.core.settings import within
from gcdbench.results.labels import Flat, tuned_settings

UNPLANNED = -1


class Origin(NamedTuple):
    """What a row was made from, and when."""

    stored: Flat
    """Its dotted identity and fingerprints."""
    files: Mapping[str, str]
    """The paths of its files, by their settings."""
    plan: int
    """The place of the latest plan that asked for it, or `UNPLANNED`."""


def find_replaced(rows: Mapping[str, Origin]) -> dict[str, list[str]]:
    """Returns, by row key, the warnings that say how a row was replaced.

    For each component, dataset and file, the current revision is the one in the latest plan that uses it.
    """
    uses: defaultdict[tuple[str, Hashable], list[tuple[str, Hashable]]] = defaultdict(list)
    for key, origin in rows.items():
        for warning, subject, revision in _revisions(origin):
            uses[warning, subject].append((key, revision))

    found: defaultdict[str, set[str]] = defaultdict(set)
    for (warning, _), users in uses.items():
        if len({revision for _, revision in users}) == 1:
            continue
        latest = max(rows[key].plan for key, _ in users)
        current = {revision for key, revision in users if rows[key].plan == latest}
        if latest == UNPLANNED and warning == "old-version":
            current = {max(current, key=lambda version: int(str(version)))}
        elif latest == UNPLANNED and warning == "old-code":
            current, warning = set(), "mixed-code"
        for key, revision in users:
            if revision not in current:
                found[key].add(warning)
    for key in _earlier_winners(rows):
        found[key].add("old-selection")
    return {key: sorted(warnings) for key, warnings in found.items()}


def _revisions(origin: Origin) -> Iterator[tuple[str, Hashable, Hashable]]:
    """Yields each thing that a row depends on, with its revision and the warning for an old revision."""
    stored, files = origin.stored, origin.files
    for key, version in stored.items():
        if key.endswith(".version"):
            section = key.removesuffix(".version")
            component = section, stored.get(f"{section}.name")
            yield "old-version", component, version
            yield "old-code", component, stored.get(f"{section}.code")
    if "fingerprint.engine" in stored:
        yield "old-version", "engine", stored["fingerprint.engine"]

    def named(*sections: str) -> str:
        starts = tuple(sections)
        own = {key: value for key, value in {**stored, **files}.items() if key.startswith(starts)}
        return repr(sorted(pair for pair in own.items() if not pair[0].endswith((".version", ".code"))))

    data = named("dataset.", "validation.")
    yield "old-data", data, (stored.get("fingerprint.data"), stored.get("fingerprint.split"))
    if "fingerprint.held_out" in stored:
        yield "old-data", (data, "held out"), stored["fingerprint.held_out"]
    yield (
        "old-data",
        named("backbone.name", "backbone.model", "backbone.weights"),
        stored.get("fingerprint.weights"),
    )
    yield from (("old-data", (key, path), str(stored[key])) for key, path in files.items() if key in stored)


def _earlier_winners(rows: Mapping[str, Origin]) -> Iterator[str]:
    """Yields the winners of a `select` that was later run again over the same settings, or over more."""
    winners = {key: origin for key, origin in rows.items() if "selection.over" in origin.stored}
    tuned = {key: frozenset(tuned_settings(origin.stored)) for key, origin in winners.items()}
    for searched in set(tuned.values()):
        free = ["selection", *(path.removesuffix(".name") for path in searched)]
        fixed = {
            key: repr(sorted(pair for pair in origin.stored.items() if not within(pair[0], free)))
            for key, origin in winners.items()
            if tuned[key] <= searched
        }
        latest: dict[str, int] = {}
        for key in (key for key in fixed if tuned[key] == searched):
            latest[fixed[key]] = max(winners[key].plan, latest.get(fixed[key], UNPLANNED))
        yield from (key for key in fixed if winners[key].plan < latest.get(fixed[key], UNPLANNED))

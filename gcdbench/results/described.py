"""Reads from an identity and its spec what a table needs: the settings, which were given, and titles."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

from gcdbench.core.settings import flatten
from gcdbench.store import migrate

Flat = Mapping[str, Any]
"""Settings by their dotted keys."""

_FILE_CONTENTS = {"dataset": "fingerprint.data", "backbone": "fingerprint.weights"}
"""The sections whose files enter a key through a fingerprint, in place of a setting."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Described:
    """One configuration, as the user asked for it."""

    settings: dict[str, Any]
    """By dotted key, with the fingerprints, and with files under the names that the user gave them."""
    given: frozenset[str] = frozenset()
    """The settings that some config gave. The others are defaults."""
    always_given: frozenset[str] = frozenset()
    """Those that every config gave which asked for it. One config may have written out a default."""
    titles: Mapping[str, str] = field(default_factory=dict)
    """The titles of the table's components, by `KIND NAME`."""
    remarks: Mapping[str, str] = field(default_factory=dict)
    """The words that components add to their names, by `KIND NAME`."""

    @cached_property
    def tuned(self) -> set[str]:
        return tuned_settings(self.settings)

    @property
    def trains(self) -> bool:
        return "training.epochs" in self.settings

    @property
    def is_imported(self) -> bool:
        return "method.imported" in self.settings


def describe(configurations: Sequence[tuple[Flat, Sequence[Mapping[str, Any]]]]) -> list[Described]:
    """Describes all the rows of a table.

    Args:
        configurations: The dotted identity of each, with the specs that asked for it, the latest last.
    """
    flat = [(identity, flatten(specs[-1])) for identity, specs in configurations]
    names = _file_names([(identity, files_of(identity, spec)) for identity, spec in flat])
    rows = [_readable(identity, spec) | files for (identity, spec), files in zip(flat, names, strict=True)]
    asks = [[frozenset(spec["given"]) for spec in specs if "given" in spec] for _, specs in configurations]
    old = [place for place, own in enumerate(asks) if not own]
    for place, inferred in zip(old, migrate.given_settings([rows[place] for place in old]), strict=True):
        asks[place] = [frozenset(inferred)]
    titles = {
        key: title
        for _, specs in configurations
        for spec in specs
        for key, title in spec.get("titles", {}).items()
    }
    return [
        Described(
            settings=row,
            given=frozenset.union(*own),
            always_given=frozenset.intersection(*own),
            titles=titles,
            remarks=specs[-1].get("remarks", {}),
        )
        for row, own, (_, specs) in zip(rows, asks, configurations, strict=True)
    ]


def files_of(identity: Flat, spec: Flat) -> dict[str, str]:
    """The paths of the files that a run depends on, by their settings."""
    return {
        key: value
        for key, value in spec.items()
        if isinstance(value, str)
        and ("/" in value or "\\" in value)
        and (identity[key] != value if key in identity else key.partition(".")[0] in _FILE_CONTENTS)
    }


def tuned_settings(row: Flat) -> set[str]:
    """The settings that validation chose, with those of a parent run that follow them."""
    over = row.get("selection.over", ())
    return {*over, *(f"method.parent.{path}" for path in over)}


def is_choice(path: str) -> bool:
    """Whether a key can tell two rows apart. Hashes, versions and how a row was scored or chosen cannot."""
    return not (
        path.startswith(("fingerprint.", "selection."))
        or path.endswith(".version")
        or path in ("held_out", "extends")
    )


def addon_of(path: str) -> str:
    return path.split(".")[1] if path.startswith("addons.") else ""


def _readable(identity: Flat, spec: Flat) -> dict[str, Any]:
    """Orders the settings as a config has them. `addons` lists the add-ons' names."""
    row = {key: identity[key] for key in spec if key in identity} | dict(identity)
    for key, value in identity.items():
        if isinstance(value, list) and "content:" in str(value) and key in spec:  # a hash for each file
            row[key] = [PurePath(str(path)).name for path in spec[key]]
    addons = [value for key, value in identity.items() if key == f"addons.{addon_of(key)}.name"]
    return row | {"addons": " ".join(addons)} | ({"recipe": spec["recipe"]} if "recipe" in spec else {})


def _file_names(rows: Sequence[tuple[Flat, dict[str, str]]]) -> list[dict[str, str]]:
    """Gives files short names. The same content keeps one name, even if it was moved between two runs."""

    def content(identity: Flat, key: str, path: str) -> tuple[Any, ...]:
        # Two tables can label the same images differently, so a table must have kept its name.
        table = PurePath(path).name if key.startswith("dataset.") and PurePath(path).suffix else ""
        return key, identity.get(_FILE_CONTENTS.get(key.partition(".")[0], "")) or path, table

    splits = defaultdict(set)
    for identity, files in rows:
        draw = repr([pair for pair in identity.items() if pair[0].startswith(("dataset.", "validation."))])
        for key in (key for key in files if key.startswith("dataset.")):
            splits[content(identity, key, files[key]), draw].add(identity.get("fingerprint.split"))
    relabelled = {same for (same, _), found in splits.items() if len(found) > 1}

    first, paths = dict[Any, str](), defaultdict(set)
    for identity, files in rows:
        for key, path in files.items():
            if (same := content(identity, key, path)) not in relabelled:
                files[key] = first.setdefault(same, path)
            paths[key].add(files[key])
    names = {key: _short_paths(own) for key, own in paths.items()}
    return [{key: names[key][path] for key, path in files.items()} for _, files in rows]


def _short_paths(paths: set[str]) -> dict[str, str]:
    """Shortens paths to their last parts, keeping as many as are needed to tell them apart."""
    parts = {path: PurePath(path).parts for path in paths}
    longest = max(map(len, parts.values()))
    count = next((n for n in range(1, longest) if len({own[-n:] for own in parts.values()}) == len(paths)), 0)
    return {path: "/".join(own[-count:]) if count else path for path, own in parts.items()}

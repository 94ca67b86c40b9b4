"""Finds the row that each other row is compared with."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gcdbench.config.reading import parse_override
from gcdbench.core.errors import InputError, did_you_mean, suggest
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import within
from gcdbench.results.rows import PROTOCOL, SHORT_NAMES, Row

_DEFAULT = {"ffn.name": "standard"}
_FOLLOWS = {
    "backbone.name": "fingerprint.weights",
    "num_classes": "estimator",
    "ffn.name": "training.ffn_lr_scale",
}
"""What differs along with a setting, or means nothing without it."""

Items = frozenset[tuple[str, str]]


class Baseline(NamedTuple):
    row: Row
    told: str
    """Its settings that set it apart."""


def find_baselines(rows: Sequence[Row], asked: Iterable[str] = ()) -> dict[Row, Baseline]:
    """By default the same spec with the `standard` FFN.

    `KEY=VALUE` asks for the nearest row with that value, as a recipe changes other settings with it.
    """
    typed = dict(_condition(text, rows) for text in ([asked] if isinstance(asked, str) else asked))
    wanted = typed or _DEFAULT
    free = [path.removesuffix(".name") for path in wanted]
    candidates = [
        row for row in rows if all(row.settings.get(path) == value for path, value in wanted.items())
    ]
    if typed and not candidates:
        raise InputError(f"--baseline: no row has {' and '.join(_told(typed))} together. Give fewer.")

    items = {row: _items(row, free) for row in rows}
    exact: defaultdict[Items, list[Row]] = defaultdict(list)
    loose: defaultdict[Items, list[Row]] = defaultdict(list)
    followers = ["selection", *(_FOLLOWS[path] for path in wanted if path in _FOLLOWS)]
    for row in candidates:
        exact[items[row]].append(row)
        loose[_without(items[row], followers)].append(row)

    found, are_baselines = {}, set(candidates)
    for row in (row for row in rows if row not in are_baselines):
        matches = exact.get(items[row]) or loose.get(_without(items[row], followers), [])
        if typed and not matches:
            matches = [each for each in candidates if _may_compare(row, each, [*free, *followers])]
        if match := _nearest(row, matches, items):
            apart = {
                path
                for path, _ in items[match] - items[row]
                if path in row.settings and not within(path, ["fingerprint"])
            }
            found[row] = Baseline(
                match, " ".join(_told(wanted | {path: match.settings[path] for path in _telling(apart)}))
            )
    return found


def _condition(text: str, rows: Sequence[Row]) -> tuple[str, Any]:
    try:
        key, value = parse_override(text)
    except InputError:
        raise InputError(f"--baseline {text}: expected KEY=VALUE, such as method=simgcd.") from None
    key = key.replace("η", "eta")
    path = SHORT_NAMES.get(key) or (f"{key}.name" if key in KINDS else key)
    values = [row.settings[path] for row in rows if path in row.settings]
    if not values:
        known = {each.removesuffix(".name") for row in rows for each in row.settings}
        raise InputError(
            f"--baseline: no row has the setting '{key}'.{did_you_mean(key, known)} Give a column's name."
        )
    if value not in values:
        raise InputError(f"--baseline: no row has {key}={value}. {suggest(value, set(map(str, values)))}")
    return path, value


def _items(row: Row, free: Sequence[str]) -> Items:
    """Each row may have chosen its own tuned settings, from however many candidates."""
    ignored = (*free, "selection.candidates", "selection.over")
    prefixes = tuple(f"{section}." for section in ignored)
    return frozenset(
        (path, str(value))
        for path, value in row.settings.items()
        if not (path in ignored or path in row.tuned or path.startswith(prefixes))
    )


def _without(items: Items, sections: Sequence[str]) -> Items:
    starts = tuple(sections)
    return frozenset(item for item in items if not item[0].startswith(starts))


def _may_compare(row: Row, baseline: Row, free: Sequence[str]) -> bool:
    """A baseline that does not train has no views or FFN to share, and a method brings its own evaluator."""
    names = ["method.name", "ffn.name", *([] if "method" in free else ["evaluator.name"])]
    excused = [*free, *([] if baseline.trains else ["training.views", "ffn"])]
    return row.trains >= baseline.trains and all(
        row.settings.get(path) == baseline.settings.get(path)
        for path in (*PROTOCOL, *names)
        if not within(path, excused)
    )


def _nearest(row: Row, matches: Sequence[Row], items: Mapping[Row, Items]) -> Row | None:
    """None where two are equally near, since a choice between them would be arbitrary."""

    def distance(other: Row) -> tuple[bool, int]:
        return other.settings.get("evaluator.name") != row.settings.get("evaluator.name"), len(
            items[other] ^ items[row]
        )

    first, second, *_ = [*sorted(matches, key=distance), None, None]
    return None if first and second and distance(first) == distance(second) else first


def _telling(paths: set[str]) -> list[str]:
    """Another component's name stands for its settings."""
    named = tuple(path.removesuffix("name") for path in paths if path.endswith(".name"))
    return sorted(path for path in paths if path.endswith(".name") or not path.startswith(named))


def _told(settings: Mapping[str, Any]) -> list[str]:
    return [f"{path.removesuffix('.name')}={value}" for path, value in settings.items()]

"""Finds the row that each other row is compared with."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gcdbench.config.protocol import Protocol
from gcdbench.core.errors import InputError
from gcdbench.core.settings import within
from gcdbench.results.conditions import Conditions, as_text, parse_conditions, read_conditions, satisfies
from gcdbench.results.rows import Row

_FOLLOWS = {
    "backbone.name": "fingerprint.weights",
    "num_classes": "estimator",
    "ffn.name": "training.ffn_lr_scale",
    "addons": "training.adapter_lr_scale",
}
"""A setting that changes along with another, or has no effect without it."""
_FROZEN = {"method.name": ("frozen",)}

Items = frozenset[tuple[str, str]]


class Baseline(NamedTuple):
    row: Row
    conditions: str
    """The settings in which it differs from the compared row, such as `ffn=standard`."""


def find_baselines(
    rows: Sequence[Row], asked: Iterable[str] = ()
) -> tuple[dict[Row, Baseline], dict[Row, str]]:
    """Pairs each row with its baseline.

    Args:
        rows: The rows to compare, which are also the possible baselines.
        asked: `KEY=VALUE` conditions. Without them a row's config decides, and otherwise `_default_rules`.

    Returns:
        The baseline of each row that has one, and the reason for each row that should have one but does not.
    """
    typed = read_conditions(asked, rows, "--baseline")
    if typed and not any(satisfies(row, typed) for row in rows):
        raise InputError(
            f"--baseline: no row has {as_text(typed).replace(' ', ' and ')} together. Give fewer."
        )
    has_frozen = any(satisfies(row, _FROZEN) for row in rows)
    # A config's baseline may not have finished. That is reported for each row, and is no error.
    of_configs = {
        own: parse_conditions(own, rows, "baseline") for own in {tuple(row.baseline) for row in rows}
    }
    searches: dict[str, _Search] = {}
    found, unpaired = {}, dict[Row, str]()
    for row in rows:
        wanted = typed or of_configs[tuple(row.baseline)]
        if wanted and satisfies(row, wanted):
            continue
        for conditions, exact in [(wanted, False)] if wanted else _default_rules(row, has_frozen):
            if (key := repr(conditions)) not in searches:
                searches[key] = _Search(rows, conditions)
            matches = searches[key].nearest(row, exact=exact)
            if len(matches) == 1:
                found[row] = Baseline(matches[0], searches[key].describe(row, matches[0]))
                unpaired.pop(row, None)
            elif matches:
                unpaired[row] = f"{len(matches)} rows with {as_text(conditions)} tie as its baseline"
            elif row.trains or row.is_imported:  # `frozen` has no baseline among trained rows
                unpaired.setdefault(row, f"no matching row has {as_text(conditions)}")
            if matches:
                break
    return found, unpaired


def _default_rules(row: Row, has_frozen: bool) -> list[tuple[Conditions, bool]]:
    """Lists the baselines to try in turn, each with whether all other settings must be equal."""
    settings = row.settings
    base_method: list[tuple[Conditions, bool]] = (
        [({"method.name": (settings["extends"],)}, False)] if "extends" in settings else []
    )
    if settings["addons"]:
        return [({"addons": ("",)}, True), *base_method]
    if settings["ffn.name"] != "standard":
        return [({"ffn.name": ("standard",)}, True), *base_method]
    return [*base_method, (_FROZEN, False)] if has_frozen and (row.trains or row.is_imported) else base_method


class _Search:
    """Looks for a row's nearest neighbour among the rows that satisfy some conditions."""

    def __init__(self, rows: Sequence[Row], conditions: Conditions) -> None:
        self.conditions = conditions
        self.free = [path.removesuffix(".name") for path in conditions]
        self.free += ["extends"] if "method" in self.free else []
        self.followers = ("selection", *(_FOLLOWS[path] for path in conditions if path in _FOLLOWS))
        self.candidates = [
            row
            for row in rows
            if satisfies(row, conditions) and (not row.is_imported or _is_alone(row, rows))
        ]
        self._items: dict[Row, Items] = {}
        self._equal: defaultdict[Items, list[Row]] = defaultdict(list)
        self._similar: defaultdict[Items, list[Row]] = defaultdict(list)
        for row in self.candidates:
            self._equal[self.items(row)].append(row)
            self._similar[self._without_followers(row)].append(row)

    def items(self, row: Row) -> Items:
        """The settings that should be equal. Each row may have chosen its own values in validation."""
        if row not in self._items:
            ignored = {*self.free, *row.tuned, "selection.candidates", "selection.over"}
            prefixes = tuple(f"{section}." for section in self.free)
            self._items[row] = frozenset(
                (path, str(value))
                for path, value in row.settings.items()
                if not (path in ignored or path.startswith(prefixes))
            )
        return self._items[row]

    def nearest(self, row: Row, *, exact: bool) -> list[Row]:
        """Returns the one nearest candidate, or none, or several if nothing decides between them."""
        matches = self._own(row, self._equal.get(self.items(row), []))
        matches = matches or self._own(row, self._similar.get(self._without_followers(row), []))
        if not (matches or exact):
            matches = self._own(row, [each for each in self.candidates if self._is_comparable(row, each)])
        if len(matches) < 2 or any(
            len({str(each.settings[path]) for each in matches}) > 1 for path in self.conditions
        ):
            return matches  # how many settings two methods happen to share must not choose between them

        def distance(other: Row) -> tuple[bool, int, int]:
            return (
                other.settings.get("evaluator.name") != row.settings.get("evaluator.name"),
                len(self.items(other) ^ self.items(row)),
                len(set(_differing(row, other)) - row.tuned - other.tuned),
            )

        distances = list(map(distance, matches))
        least = min(distances)
        return [each for each, own in zip(matches, distances, strict=True) if own == least]

    def describe(self, row: Row, baseline: Row) -> str:
        """Gives the conditions, and any other settings in which the baseline differs."""
        apart = {path for path, _ in self.items(baseline) - self.items(row) if path in row.settings}
        if baseline.settings["method.name"] == row.settings.get("extends"):
            apart |= {path for path in _differing(row, baseline) if path.startswith("method.")} - {
                "method.name"
            }
        apart -= set() if baseline.trains else {"backbone.trained_blocks", "ffn.name", "addons"}
        # Another component's name stands for its settings.
        named = tuple(path.removesuffix("name") for path in apart if path.endswith(".name"))
        shown = [
            path
            for path in sorted(apart - row.tuned - baseline.tuned)
            if path.endswith(".name")
            or not (path.startswith(("fingerprint.", *named)) or path.endswith((".code", ".version")))
        ]
        return as_text({path: (baseline.settings[path],) for path in [*self.conditions, *shown]})

    def _own(self, row: Row, matches: list[Row]) -> list[Row]:
        """Where a key has several allowed values, keeps the candidates with the one that fits the row."""
        for path, values in self.conditions.items():
            if len(values) == 1:
                continue
            bases = [base for record in row.records[:1] for base in record.extends if path == "method.name"]
            own = [value for value in (row.settings.get(path), *bases) if value in values]
            if own or bases:
                matches = [each for each in matches if each.settings[path] in own[:1]]
        return matches

    def _without_followers(self, row: Row) -> Items:
        return frozenset(item for item in self.items(row) if not item[0].startswith(self.followers))

    def _is_comparable(self, row: Row, baseline: Row) -> bool:
        """A baseline that does not train has no FFN or add-ons, and a method brings its own evaluator."""
        names = ["dataset.name", "method.name", *(["ffn.name", "addons"] if baseline.trains else [])]
        names += [] if "method" in self.free else ["evaluator.name"]
        free_parts = {part for path in self.conditions for part in Protocol.parts_set_by(path)}
        return (
            (row.trains or row.is_imported or not baseline.trains)
            and free_parts.issuperset(row.protocol.differences(baseline.protocol))
            and all(
                row.settings.get(path) == baseline.settings.get(path)
                for path in names
                if not within(path, self.free)
            )
        )


def _differing(row: Row, other: Row) -> list[str]:
    return [path for path, value in row.settings.items() if other.settings.get(path, value) != value]


def _is_alone(imported: Row, rows: Sequence[Row]) -> bool:
    """If an imported row shares its name with one of our own methods, that name means ours."""
    name = imported.settings["method.name"]
    return all(row.is_imported for row in rows if row.settings["method.name"] == name)

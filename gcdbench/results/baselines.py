"""Finds the row that each other row is compared with."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from gcdbench.config.protocol import Protocol
from gcdbench.core.errors import InputError
from gcdbench.core.settings import within
from gcdbench.results.conditions import Conditions, as_text, parse_conditions, read_conditions, satisfies
from gcdbench.results.described import is_choice
from gcdbench.results.rows import Row

_FROZEN = {"method.name": ("frozen",)}
_PLAINEST_EVALUATOR = "kmeans"
"""It serves a row whose own evaluator no baseline has, such as a classifier's."""


class Baseline(NamedTuple):
    row: Row
    keys: tuple[str, ...]
    """The settings that make it the baseline, such as `ffn.name`."""
    conditions: str
    """Those with their values, and any other settings in which it differs from the compared row."""


class Unpaired(NamedTuple):
    """Why a row has no baseline, although it should."""

    reason: str
    tied: int = 0
    """The number of rows that fit equally well."""


def find_baselines(
    rows: Sequence[Row], asked: Iterable[str] = ()
) -> tuple[dict[Row, Baseline], dict[Row, Unpaired]]:
    """Pairs each row with its baseline, by look-up.

    Args:
        rows: The rows to compare, which are also the possible baselines.
        asked: `KEY=VALUE` conditions. Without them a row's config decides, and otherwise `_default_rules`.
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
    # If an imported row shares its name with one of our own methods, that name means ours.
    ours = {row.settings["method.name"] for row in rows if not row.is_imported}
    eligible = [row for row in rows if not (row.is_imported and row.settings["method.name"] in ours)]
    searches: dict[str, _Search] = {}
    found, unpaired = {}, dict[Row, Unpaired]()
    for row in rows:
        wanted = typed or of_configs[tuple(row.baseline)]
        if wanted and satisfies(row, wanted):
            continue
        for conditions, exact in [(wanted, False)] if wanted else _default_rules(row, has_frozen):
            if (key := repr(conditions)) not in searches:
                searches[key] = _Search(eligible, conditions)
            matches, text = searches[key].matches(row, exact=exact), as_text(conditions)
            if len(matches) == 1:
                found[row] = Baseline(matches[0], tuple(conditions), searches[key].describe(row, matches[0]))
                unpaired.pop(row, None)
            elif matches:
                unpaired[row] = Unpaired(f"{len(matches)} rows with {text} tie as its baseline", len(matches))
            elif row.trains or row.is_imported:  # `frozen` has no baseline among trained rows
                unpaired.setdefault(row, Unpaired(f"no matching row has {text}"))
            if matches:
                break
    return found, unpaired


def _default_rules(row: Row, has_frozen: bool) -> list[tuple[Conditions, bool]]:
    """Lists the baselines to try in turn, each with whether all other given settings must be equal."""
    settings = row.settings
    base_method: list[tuple[Conditions, bool]] = (
        [({"method.name": (settings["extends"],)}, False)] if "extends" in settings else []
    )
    if settings["addons"]:
        return [({"addons": ("",)}, True), *base_method]
    if settings["ffn.name"] != "standard":
        return [({"ffn.name": ("standard",)}, True), *base_method]
    return [*base_method, (_FROZEN, False)] if has_frozen and (row.trains or row.is_imported) else base_method


class _Rivals:
    """The possible baselines of some rows, indexed by the settings in which they differ from each other."""

    def __init__(self, rows: Sequence[Row], ignored: set[str]) -> None:
        self.rows, ignored = rows, ignored.union(*(row.tuned for row in rows))
        keys = {key for row in rows for key in row.settings if _is_compared(key)} - ignored
        self._axes = sorted(key for key in keys if len({repr(row.settings.get(key)) for row in rows}) > 1)
        self._by_given, self._by_value = defaultdict(list), defaultdict(list)
        for row in rows:
            self._by_given[self._key(row, row.always_given)].append(row)
            self._by_value[self._key(row, row.settings)].append(row)

    def with_given_settings_of(self, row: Row) -> list[Row]:
        return self._by_given.get(self._key(row, row.always_given), [])

    def with_values_of(self, row: Row) -> list[Row]:
        """Finds a row too whose config wrote out what is a default in the other."""
        return self._by_value.get(self._key(row, row.settings), [])

    def _key(self, row: Row, paths: Any) -> str:
        return repr([(key, row.settings[key]) for key in self._axes if key in paths and key in row.settings])


class _Search:
    """Looks up baselines among the rows that satisfy some conditions."""

    def __init__(self, rows: Sequence[Row], conditions: Conditions) -> None:
        self.conditions = conditions
        self._free = [path.removesuffix(".name") for path in conditions]
        self._free_parts = {part for path in conditions for part in Protocol.parts_set_by(path)}
        self._candidates: defaultdict[Hashable, list[Row]] = defaultdict(list)
        for row in rows:
            if satisfies(row, conditions):
                self._candidates[self._problem(row)].append(row)
        self._rivals: dict[Hashable, _Rivals] = {}

    def matches(self, row: Row, *, exact: bool) -> Sequence[Row]:
        """Returns the baseline, or none, or several if nothing decides between them."""
        rivals = self._rivals_of(row)
        found = [rivals.with_values_of(row), rivals.with_given_settings_of(row)]
        # Two methods' recipes agree on a value only by chance, so what was given counts first.
        for matches in reversed(found) if "method" in self._free else found:
            if len(matches) == 1 and not (exact and self._differ_as_given(row, matches[0])):
                return matches
        tied = [matches for matches in found if len(matches) > 1]
        return min(tied, key=len) if tied else [] if exact else rivals.rows

    def describe(self, row: Row, baseline: Row) -> str:
        """Gives the conditions, and any other settings in which the baseline differs."""
        is_base = baseline.settings["method.name"] == row.settings.get("extends")
        apart = {
            path
            for path in _differing(row, baseline)
            if not within(path, self._free)
            or (is_base and path != "method.name" and within(path, ["method"]))
        }
        apart -= set() if baseline.trains else {"backbone.trained_blocks", "ffn.name", "addons"}
        # Another component's name stands for its settings.
        named = tuple(path.removesuffix("name") for path in apart if path.endswith(".name"))
        shown = [path for path in sorted(apart) if path.endswith(".name") or not path.startswith(named)]
        return as_text({path: (baseline.settings[path],) for path in [*self.conditions, *shown]})

    def _differ_as_given(self, row: Row, other: Row) -> bool:
        given = row.always_given | other.always_given
        return any(path in given and not within(path, self._free) for path in _differing(row, other))

    def _problem(self, row: Row) -> Hashable:
        """What a row shares with every baseline, whether that trains or not."""
        fixed = (name for name in Protocol._fields if name != "views" and name not in self._free_parts)
        names = (path for path in ("dataset.name", "method.name") if path not in self.conditions)
        return *(getattr(row.protocol, name) for name in fixed), *(row.settings[path] for path in names)

    def _rivals_of(self, row: Row) -> _Rivals:
        """Rows with the same problem and components share their rivals, which keeps pairing linear."""
        own = self._own_values(row)
        components = (row.settings[path] for path in ("ffn.name", "addons", "evaluator.name"))
        key = (
            self._problem(row),
            row.protocol.views,
            row.is_imported,
            *components,
            *sorted(row.tuned),
            repr(own),
        )
        if key not in self._rivals:
            rows = [
                each
                for each in self._candidates.get(self._problem(row), ())
                if satisfies(each, own) and self._is_comparable(row, each)
            ]
            for evaluator in (row.settings["evaluator.name"], _PLAINEST_EVALUATOR):
                rows = [each for each in rows if each.settings["evaluator.name"] == evaluator] or rows
            rows = [each for each in rows if bool(each.tuned) == bool(row.tuned)] or rows
            # How many settings two methods happen to share must not choose between them.
            is_open = any(len({str(each.settings[path]) for each in rows}) > 1 for path in self.conditions)
            ignored = {key for each in rows for key in each.settings} if is_open else set(self.conditions)
            self._rivals[key] = _Rivals(rows, ignored | row.tuned)
        return self._rivals[key]

    def _own_values(self, row: Row) -> Conditions:
        """Where a key has several allowed values, picks the one that fits the row."""
        own = {}
        for path, values in self.conditions.items():
            bases = [base for record in row.records[:1] for base in record.extends if path == "method.name"]
            fitting = [value for value in (row.settings.get(path), *bases) if value in values]
            if len(values) > 1 and (fitting or bases):
                own[path] = tuple(fitting[:1])
        return own

    def _is_comparable(self, row: Row, baseline: Row) -> bool:
        """A baseline that does not train has no FFN or add-ons, and a method brings its own evaluator."""
        names = ["ffn.name", "addons"] if baseline.trains else []
        names += [] if "method" in self._free else ["evaluator.name"]
        return (
            (row.trains or row.is_imported or not baseline.trains)
            and self._free_parts.issuperset(row.protocol.differences(baseline.protocol))
            and all(
                row.settings[path] == baseline.settings[path] for path in names if path not in self.conditions
            )
        )


def _is_compared(path: str) -> bool:
    """Files are compared by their content, which is part of the protocol."""
    return is_choice(path) and path not in ("dataset.root", "dataset.image_folder", "backbone.weights")


def _differing(row: Row, other: Row) -> list[str]:
    """The settings that both rows have, with different values that validation did not choose."""
    apart = (path for path, value in row.settings.items() if other.settings.get(path, value) != value)
    return [path for path in apart if _is_compared(path) and path not in row.tuned | other.tuned]

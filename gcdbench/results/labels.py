"""Names runs and rows, in every format, by their components and the given settings that vary."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gcdbench.core.settings import flatten, varying
from gcdbench.results.described import Described, Flat, addon_of, describe, is_choice

_Key = TypeVar("_Key", bound=Hashable)

_SYMBOLS = {
    "ffn.eta": "η",
    "ffn.beside_width": "unit width",
    "ffn.rank": "ranking",
    "num_classes": "classes",
    "continual.epochs": "later epochs",
}
ADAPTER_RATE = "training.adapter_lr_scale"
"""Only add-ons have adapters, so a label writes it after them."""
_IN_EVERY_LABEL = ("method.name", "method.imported", "ffn.name", "addons")


@dataclass(frozen=True)
class Label:
    """A run's components, and the settings that tell it from the other runs."""

    method: str
    ffn: str
    """Empty for a run that does not train here."""
    addons: tuple[str, ...]
    settings: tuple[tuple[str, str], ...]
    """Pairs of a dotted key and its value as text."""
    extends: str = ""
    """The method that a plugin is named after, as `simgcd-ours` is after `simgcd`."""
    note: str = ""
    """Tells apart runs that have the same settings."""
    remarks: tuple[tuple[str, str], ...] = ()
    """Pairs of a component's `KIND NAME` and the words that it adds to its name."""
    titles: Mapping[str, str] = field(default_factory=dict, compare=False)
    in_full: bool = False
    """Whether it has registered names and whole keys, as short ones would give another row's words."""

    def __str__(self) -> str:
        return self.text()

    def text(self, *, brief: bool = False) -> str:
        """The label in the words of a config, such as `simgcd consensus K=4 + lora rank=8 seed=0`.

        A `brief` label is a row's name. It has `kmeans` for `evaluator=kmeans`, and the components' remarks.
        """
        remark = self._remark if brief else lambda kind, name: ""
        words = [self.method, remark("method", self.method), self.ffn, remark("ffn", self.ffn)]
        words += self._words("", brief=brief)
        for addon in self.addons:
            words += ["+", addon, remark("addon", addon), *self._words(addon, brief=brief)]
        seed = [f"seed={value}" for path, value in self.settings if path == "seed"]
        return " ".join(filter(None, [*words, *seed, self.note]))

    def addition(self) -> str:
        """The add-ons alone, such as `+ LoRA rank=8`, for a row that stands under the one without them."""
        words = []
        for addon in self.addons:
            words += ["+", self.added("addon", addon), self._remark("addon", addon), *self._words(addon)]
        return " ".join(filter(None, [*words, self.note])) if words else ""

    def parts(self) -> tuple[str, ...]:
        """The label for a paper: the base method and each addition, such as `("SimGCD", "ConGCD (K=4)")`."""
        names = {"": self.title("method", self.extends or self.method)}
        if self.extends:
            names["method"] = self.added("method", self.method[len(self.extends) + 1 :])
        if self.ffn not in ("", "standard"):
            names["ffn"] = self.added("ffn", self.ffn)
        names |= {f"addons.{addon}": self.added("addon", addon) for addon in self.addons}
        keys = {"method" if self.extends else "": f"method {self.method}", "ffn": f"ffn {self.ffn}"}
        keys |= {f"addons.{addon}": f"addon {addon}" for addon in self.addons}
        settings = {
            section: [words for key, words in self.remarks if key == keys.get(section)] for section in names
        }
        for (path, value), key in zip(self.settings, self._keys(), strict=True):
            owned = f"addons.{addon}." if (addon := self._addon_before(path)) else path
            section = next((each for each in names if each and owned.startswith(f"{each}.")), "")
            is_name = path.endswith(".name")
            settings[section].append(self.title(key, value) if is_name else f"{symbol(path, key)}={value}")
        settings[""] += [self.note.strip("()")] if self.note else []
        return tuple(
            f"{name} ({', '.join(settings[section])})" if settings[section] else name
            for section, name in names.items()
        )

    def title(self, kind: str, name: str) -> str:
        """A component's name in a paper, such as SimGCD. Without a title it is the registered name."""
        return name if self.in_full else self.titles.get(f"{kind} {name}", name)

    def added(self, kind: str, name: str) -> str:
        """The title that follows a plus sign, which is Ours for `ours`."""
        is_plain = name.islower() and not self.in_full and f"{kind} {name}" not in self.titles
        return name.capitalize() if is_plain else self.title(kind, name)

    def without(self, is_dropped: Callable[[str], bool]) -> "Label":
        """Leaves out some settings, such as the one on a figure's axis."""
        return replace(self, settings=tuple(pair for pair in self.settings if not is_dropped(pair[0])))

    def _remark(self, kind: str, name: str) -> str:
        return "".join(f"({words})" for key, words in self.remarks if key == f"{kind} {name}")

    def _words(self, addon: str, *, brief: bool = True) -> list[str]:
        """The settings that stand after an add-on's name, or else before all add-ons."""
        return [
            value if brief and path.endswith(".name") else f"{key}={value}"
            for (path, value), key in zip(self.settings, self._keys(), strict=True)
            if path != "seed" and self._addon_before(path) == addon
        ]

    def _addon_before(self, path: str) -> str:
        """The add-on after whose name a setting stands, if any."""
        return self.addons[-1] if path == ADAPTER_RATE and self.addons else addon_of(path)

    def _keys(self) -> list[str]:
        keys = [path.split(".", 2)[2] if addon_of(path) else short_name(path) for path, _ in self.settings]
        uses = Counter(key for key, (path, _) in zip(keys, self.settings, strict=True) if not addon_of(path))
        return [
            path if (uses[key] > 1 or self.in_full) and not addon_of(path) else key
            for key, (path, _) in zip(keys, self.settings, strict=True)
        ]


def label_runs(runs: Mapping[_Key, tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[_Key, str]:
    """Gives each run a unique label as text, from its identity and its spec as JSON."""
    rows = describe([(flatten(identity), [spec]) for identity, spec in runs.values()])
    return dict(zip(runs, map(str, label_rows(rows, always=["seed"])), strict=True))


def label_rows(
    rows: Sequence[Described], groups: Sequence[Hashable] | None = None, always: Iterable[str] = ()
) -> list[Label]:
    """Labels each row with its components, and with those of its given settings that vary in the table.

    Labels are unique within each of `groups`, which has an entry for every row. A setting that differs only
    from one group to the next is left out. The settings in `always` count as given.
    """
    groups, always = groups or [None] * len(rows), frozenset(always)
    values = defaultdict(set)
    asked = always.union(*(row.given for row in rows))
    for row, group in zip(rows, groups, strict=True):
        for key in filter(is_choice, (asked & row.settings.keys()) - row.tuned):
            values[key, owner_of(row.settings, key), group].add(repr(row.settings[key]))
    varied = {(key, owner) for (key, owner, _), seen in values.items() if len(seen) > 1}
    paths = [
        {key for key in (row.given | always) - row.tuned if (key, owner_of(row.settings, key)) in varied}
        for row in rows
    ]
    labels = list(map(_label, rows, paths))

    def twins() -> list[list[int]]:
        places = defaultdict(list)
        for place, each in enumerate(labels):
            places[groups[place], _as_if_trained(each)].append(place)
        return [each for each in places.values() if len(each) > 1]

    for places in twins():
        # Rows that were asked for in the same words can differ in a default that has changed since.
        plain = [place for place in places if not _origin(rows[place])]
        apart = set(filter(is_choice, varying(rows[place].settings for place in plain)))
        apart -= {f"method.parent.{key}" for key in apart}
        for place in places:
            note = _origin(rows[place])
            labels[place] = replace(_label(rows[place], paths[place] | (set() if note else apart)), note=note)
    for places in twins():
        for number, place in enumerate(places[1:], 2):
            labels[place] = replace(labels[place], note=f"{labels[place].note} #{number}".strip())
    # Two components can have one title, and two settings one short name.
    wordings = defaultdict(set)
    for label in set(map(_as_if_trained, labels)):
        wordings[label.parts()].add(label)
    alike = {label for same in wordings.values() if len(same) > 1 for label in same}
    return [replace(own, extends="", in_full=True) if _as_if_trained(own) in alike else own for own in labels]


def _as_if_trained(label: Label) -> Label:
    """An imported row has no FFN, and reads like a trained one with the standard FFN."""
    return label if label.ffn else replace(label, ffn="standard")


def owner_of(row: Flat, key: str) -> object:
    """Identifies the component that a setting belongs to: two may have different settings of one name."""
    section = key.partition(".")[0]
    if section == "training" or key == "backbone.trained_blocks":
        return "training.epochs" in row
    if key == "seed":
        return row.get("method.name")
    name = f"addons.{addon_of(key)}.name" if section == "addons" else f"{section}.name"
    return None if key == name else row.get(name)


def short_name(path: str) -> str:
    """Drops the section from a dotted key, for labels and headings."""
    section, _, rest = path.partition(".")
    return section if rest in ("", "name") else rest


def symbol(path: str, key: str = "") -> str:
    """A setting's name in a paper, such as η for `ffn.eta`. `key` is its name in a label, if it has one."""
    return _SYMBOLS.get(path) or re.sub(r"[._]", " ", key or short_name(path))


def natural_order(value: object) -> list[Any]:
    """A sort key under which the numbers within a text sort as numbers, so that K=4 comes before K=12."""
    pieces = re.split(r"((?:(?<![^ =(])-)?\d+(?:\.\d+)?(?:e[-+]\d+)?)", str(value))
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _label(row: Described, paths: set[str]) -> Label:
    settings, method, base = row.settings, row.settings["method.name"], row.settings.get("extends", "")
    is_named_after = f"method {method}" not in row.titles and re.fullmatch(
        rf"{re.escape(base)}[-_+].+", method
    )
    return Label(
        method,
        settings["ffn.name"] if row.trains else "",
        tuple(settings["addons"].split()),
        tuple((key, str(settings[key])) for key in settings if key in paths and key not in _IN_EVERY_LABEL),
        base if is_named_after else "",
        remarks=tuple(row.remarks.items()),
        titles=row.titles,
    )


def _origin(row: Described) -> str:
    return "(tuned)" if "selection.over" in row.settings else "(imported)" if row.is_imported else ""

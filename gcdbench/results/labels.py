"""Names runs and leaderboard rows by the settings that tell them apart. Every format uses these labels."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, TypeVar

from gcdbench.core.settings import flatten, varying, within

Flat = Mapping[str, Any]
"""Settings by their dotted keys."""
_Key = TypeVar("_Key", bound=Hashable)

_DISPLAY_NAMES = {
    "frozen": "Frozen",
    "gcd": "GCD",
    "simgcd": "SimGCD",
    "legogcd": "LegoGCD",
    "sptnet": "SPTNet",
    "selex": "SelEx",
    "cms": "CMS",
    "hyp-gcd": "Hyp-GCD",
    "hyp-simgcd": "Hyp-SimGCD",
    "hyp-selex": "Hyp-SelEx",
    "debgcd": "DebGCD",
    "protogcd": "ProtoGCD",
    "eagc": "EAGC",
    "bia": "BIA",
    "moe": "MoE",
    "consensus": "ConGCD",
    "consensus-no-dominant": "ConGCD w/o dominant",
    "consensus-no-contextual": "ConGCD w/o contextual",
    "consensus-no-scheduler": "ConGCD w/o scheduler",
    "lora": "LoRA",
    "cub": "CUB",
    "cars": "Stanford Cars",
    "aircraft": "FGVC-Aircraft",
    "herbarium19": "Herbarium19",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "imagenet100": "ImageNet-100",
    "dino-vitb16": "DINO ViT-B/16",
    "dinov2-vits14": "DINOv2 ViT-S/14",
    "dinov2-vitb14": "DINOv2 ViT-B/14",
}
_SYMBOLS = {
    "ffn.eta": "η",
    "ffn.beside_width": "unit width",
    "ffn.rank": "ranking",
    "num_classes": "classes",
}
_SET_BY_INIT = tuple(
    f"ffn.{name}"
    for name in (
        *("rank", "schedule", "gate_limit", "beside_width", "fit"),
        *("unit_lr_scale", "gate_lr_scale", "lr_reference_units"),
    )
)
"""`ffn.init` sets their defaults, so a label names them only where they differ under one `init`."""
_ADAPTER_RATE = "training.adapter_lr_scale"
"""Its default and its effect depend on the add-ons, so a label treats it as one of their settings."""
_IN_EVERY_LABEL = ("method.name", "method.imported", "ffn.name", "addons", "extends")
_FILE_CONTENTS = {"dataset": ("fingerprint.data", "fingerprint.split"), "backbone": ("fingerprint.weights",)}
"""The sections whose files enter a key through a fingerprint, in place of a setting."""


@dataclass(frozen=True)
class Label:
    """A run's components, and the settings in which it differs from the other runs of its method."""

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

    def __str__(self) -> str:
        return self.text()

    def text(self, *, brief: bool = False) -> str:
        """The label in the words of a config, such as `simgcd consensus K=4 + lora rank=8 seed=0`.

        A `brief` label names a component without its kind: `kmeans` for `evaluator=kmeans`.
        """
        words = {"": [self.method, self.ffn]} | {addon: ["+", addon] for addon in self.addons}
        last: list[str] = []
        for (path, value), key in zip(self.settings, self._keys(), strict=True):
            (last if path == "seed" else words[self._addon_before(path)]).append(
                value if brief and path.endswith(".name") else f"{key}={value}"
            )
        return " ".join(filter(None, [*itertools.chain(*words.values()), *last, self.note]))

    def parts(self) -> tuple[str, ...]:
        """The label for a paper: the base method and each addition, such as `("SimGCD", "ConGCD (K=4)")`."""
        names = {"": display_name(self.extends or self.method)}
        if self.extends:
            names["method"] = addition_name(self.method[len(self.extends) + 1 :])
        if self.ffn not in ("", "standard"):
            names["ffn"] = addition_name(self.ffn)
        names |= {f"addons.{addon}": addition_name(addon) for addon in self.addons}
        settings: dict[str, list[str]] = {section: [] for section in names}
        for (path, value), key in zip(self.settings, self._keys(), strict=True):
            owned = f"addons.{addon}." if (addon := self._addon_before(path)) else path
            section = next((each for each in names if each and owned.startswith(f"{each}.")), "")
            is_name = path.endswith(".name")
            settings[section].append(display_name(value) if is_name else f"{symbol(path, key)}={value}")
        settings[""] += [self.note.strip("()")] if self.note else []
        return tuple(
            f"{name} ({', '.join(settings[section])})" if settings[section] else name
            for section, name in names.items()
        )

    def without(self, is_dropped: Callable[[str], bool]) -> "Label":
        """Leaves out some settings, such as the one on a figure's axis."""
        return replace(self, settings=tuple(pair for pair in self.settings if not is_dropped(pair[0])))

    def _addon_before(self, path: str) -> str:
        """The add-on after whose name a setting stands, if any."""
        return self.addons[-1] if path == _ADAPTER_RATE and self.addons else _addon_of(path)

    def _keys(self) -> list[str]:
        keys = [path.split(".", 2)[2] if _addon_of(path) else short_name(path) for path, _ in self.settings]
        uses = Counter(key for key, (path, _) in zip(keys, self.settings, strict=True) if not _addon_of(path))
        return [
            path if uses[key] > 1 and not _addon_of(path) else key
            for key, (path, _) in zip(keys, self.settings, strict=True)
        ]


def label_runs(runs: Mapping[_Key, tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[_Key, str]:
    """Gives each run a unique label as text, from its identity and its spec as JSON."""
    rows = readable_settings([(flatten(identity), flatten(spec)) for identity, spec in runs.values()])
    return dict(zip(runs, map(str, label_rows(rows)), strict=True))


def label_rows(
    rows: Sequence[Flat], groups: Sequence[Hashable] | None = None, always: Iterable[str] = ()
) -> list[Label]:
    """Labels the result of `readable_settings`.

    Labels are unique within each of `groups`, which has an entry for every row. A setting that differs only
    from one group to the next is left out. The settings in `always` are shown wherever a row has them.
    """
    groups = groups or [None] * len(rows)
    shown = [_shown(row) for row in rows]
    families = [_named_after(row) or row["method.name"] for row in rows]
    rivals: defaultdict[tuple[str, Hashable], list[Flat]] = defaultdict(list)
    by_group: defaultdict[Hashable, list[Flat]] = defaultdict(list)
    for row, family, group in zip(shown, families, groups, strict=True):
        rivals[family, group].append(row)
        by_group[group].append(row)
    telling: defaultdict[str, set[str]] = defaultdict(set)
    for (family, _), members in rivals.items():
        telling[family].update(varying(members, owner_of), _added_later(members))

    def label(place: int, paths: set[str]) -> Label:
        row = rows[place]
        return Label(
            row["method.name"],
            row["ffn.name"] if "training.epochs" in row else "",
            tuple(row["addons"].split()),
            tuple((key, str(value)) for key, value in shown[place].items() if key in paths),
            _named_after(row),
        )

    def twins() -> list[list[int]]:
        places = defaultdict(list)
        for place, each in enumerate(labels):
            places[groups[place], each].append(place)
        return [each for each in places.values() if len(each) > 1]

    # A method's recipe does not set the FFN's or an add-on's settings, so those count across methods too.
    extra = {*always, *({"ffn.init"} & set(varying(rows)))}
    for members in by_group.values():
        added = [{key: row[key] for key in row if key.startswith(("ffn.", "addons."))} for row in members]
        extra |= set(varying(added, owner_of)) - {"ffn.blocks"}
    paths = [(telling[family] | extra) - set(_IN_EVERY_LABEL) for family in families]
    labels = [label(place, own) for place, own in enumerate(paths)]
    for places in twins():
        # Some of them have a setting that the others lack, or chose their settings in validation.
        common = set.intersection(*(set(shown[place]) for place in places))
        for place in places:
            if "selection.over" in rows[place]:
                labels[place] = replace(labels[place], note="(tuned)")
            elif rows[place].get("method.imported"):
                labels[place] = replace(labels[place], note="(imported)")
            elif not any(
                "selection.over" in rows[each] or "method.imported" in rows[each] for each in places
            ):
                labels[place] = label(place, paths[place] | (set(shown[place]) - common))
    for places in twins():
        for number, place in enumerate(places[1:], 2):
            labels[place] = replace(labels[place], note=f"{labels[place].note} #{number}".strip())
    return labels


def readable_settings(runs: Sequence[tuple[Flat, Flat]]) -> list[dict[str, Any]]:
    """Completes identities with what a reader needs from their specs. Both are given with dotted keys.

    A file gets the name that the user gave it, where an identity has a hash or nothing. A setting that keys
    leave out at its old value gets that value, if another run changes it. `addons` lists the add-ons' names.
    """
    stored: defaultdict[tuple[str, object], set[str]] = defaultdict(set)
    for identity, _ in runs:
        for key, value in identity.items():
            stored[key, owner_of(identity, key)].add(repr(value))
    keys = {key for key, _ in stored}
    old_values = {
        (key, owner): spec[key]
        for identity, spec in runs
        for key in (keys & spec.keys()) - identity.keys()
        if (seen := stored.get((key, owner := owner_of(identity, key))))
        and repr(spec[key]) not in seen
        and key != "training.bank_seed"
        and not key.startswith("selection.")
    }

    rows, first_paths = [], dict[Any, str]()
    for identity, spec in runs:
        files = files_of(identity, spec)
        for key, path in files.items():
            # The same content keeps one name, even if it was moved between two runs.
            content = [identity.get(each) for each in _FILE_CONTENTS.get(key.partition(".")[0], ())]
            if any(content):
                files[key] = first_paths.setdefault((key, *content), path)
        added = {
            key: value
            for (key, owner), value in old_values.items()
            if key not in identity and owner == owner_of(identity, key)
        }
        # A list of files has a hash for each.
        added |= {
            key: [PurePath(str(path)).name for path in spec[key]]
            for key, value in identity.items()
            if isinstance(value, list) and "content:" in str(value) and key in spec
        }
        addons = [value for key, value in identity.items() if _addon_of(key) and key.endswith(".name")]
        rows.append(({**identity, **added, "addons": " ".join(addons)}, files))
    names = {
        key: _short_paths({files[key] for _, files in rows if key in files})
        for key in {key for _, files in rows for key in files}
    }
    return [row | {key: names[key][path] for key, path in files.items()} for row, files in rows]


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


def owner_of(row: Flat, key: str) -> object:
    """Identifies the component that a setting belongs to: two may have different settings of one name."""
    section = key.partition(".")[0]
    if key == _ADAPTER_RATE:
        return "training.epochs" in row, frozenset(map(_addon_of, row))
    if section == "training":
        return "training.epochs" in row
    if section == "ffn" and within(key, _SET_BY_INIT):
        return row.get("ffn.name"), row.get("ffn.init")
    name = f"addons.{_addon_of(key)}.name" if section == "addons" else f"{section}.name"
    return None if key == name else row.get(name)


def short_name(path: str) -> str:
    """Drops the section from a dotted key, for labels and headings."""
    section, _, rest = path.partition(".")
    return section if rest in ("", "name") else path if rest in ("version", "code") else rest


def symbol(path: str, key: str = "") -> str:
    """A setting's name in a paper, such as η for `ffn.eta`. `key` is its name in a label, if it has one."""
    return _SYMBOLS.get(path) or re.sub(r"[._]", " ", key or short_name(path))


def display_name(name: str) -> str:
    """A built-in component's name in a paper, such as SimGCD. Any other name stays as the user gave it."""
    return _DISPLAY_NAMES.get(name, name)


def addition_name(name: str) -> str:
    """The name that follows a plus sign, such as Ours for `ours`."""
    return _DISPLAY_NAMES.get(name) or (name.capitalize() if name.islower() else name)


def natural_order(value: object) -> list[Any]:
    """A sort key under which the numbers within a text sort as numbers, so that K=4 comes before K=12."""
    pieces = re.split(r"((?:(?<![^ =(])-)?\d+(?:\.\d+)?(?:e[-+]\d+)?)", str(value))
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _addon_of(path: str) -> str:
    return path.split(".")[1] if path.startswith("addons.") else ""


def _added_later(rows: Sequence[Flat]) -> set[str]:
    """The settings that only some rows of one component have. The others are from before it was added."""
    keys = {key for row in rows for key in row if key.startswith(("ffn.", "training."))}
    owners = {(key, owner_of(row, key)) for row in rows for key in keys & row.keys()}
    lacking = {(key, owner_of(row, key)) for row in rows for key in keys - row.keys()}
    return {key for key, _ in owners & lacking} - {"training.bank_seed"}


def _named_after(row: Flat) -> str:
    base = row.get("extends")
    return base if base and re.fullmatch(rf"{re.escape(base)}[-_+].+", row["method.name"]) else ""


def _shown(row: Flat) -> Flat:
    """Leaves out hashes and versions, and the values that validation chose."""
    tuned = tuned_settings(row)
    return {
        key: value
        for key, value in row.items()
        if not (
            key in tuned
            or key.startswith(("fingerprint.", "selection."))
            or key.endswith((".code", ".version"))
        )
    }


def _short_paths(paths: set[str]) -> dict[str, str]:
    """Shortens paths to their last parts, keeping as many as are needed to tell them apart."""
    parts = {path: PurePath(path).parts for path in paths}
    longest = max(map(len, parts.values()))
    count = next((n for n in range(1, longest) if len({own[-n:] for own in parts.values()}) == len(paths)), 0)
    return {path: "/".join(own[-count:]) if count else path for path, own in parts.items()}

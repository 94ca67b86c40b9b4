"""Scores from papers and their authors' repositories, to set beside measured ones."""

import csv
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from gcdbench.config.protocol import Protocol, departures_from_the_papers
from gcdbench.config.recipes import unknown_in_papers
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.settings import flatten, within
from gcdbench.results.labels import owner_of
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS

_COMPARED = (
    *("backbone.trained_blocks", "method", "addons", "evaluator", "augmentation", "training"),
    *("ffn.K", "ffn.blocks", "ffn.init"),
)
"""The ConGCD paper states no other setting of its FFN."""


@dataclass(frozen=True)
class Published:
    backbone: str
    scores: dict[str, float]
    source: str
    note: str
    """The source's own caveat, and how the measured row's protocol differs from the source's."""
    gap: float | None
    """The measured All minus the published one."""


def published_for(row: Row) -> list[Published]:
    """Returns the published scores of a row's dataset and components.

    They are those on its backbone, or else on its backbone's family, or else all.
    """
    settings, mean = row.settings, row.mean("all")
    if (
        row.replaced
        or "validation.split_seed" in settings
        or settings.get("dataset.imbalance") not in (None, 1)
    ):
        return []
    entries = _entries()[
        settings["dataset.name"], settings["method.name"], settings["ffn.name"], settings["addons"]
    ]
    if not entries:
        return []
    backbone = _standard_backbone(settings)
    own = [entry for entry in entries if entry["backbone"] == backbone]
    related = [entry for entry in entries if entry["backbone"].split("-")[0] == backbone.split("-")[0]]
    return [
        Published(
            entry["backbone"],
            {subset: float(entry[subset]) for subset in SUBSETS},
            entry["source"],
            "; ".join(filter(None, [entry["note"], _departures(row, entry)])),
            None if mean is None else round(mean - float(entry["all"]), 2),
        )
        for entry in own or related or entries
    ]


def main_published(row: Row) -> Published | None:
    """Returns the one published score to show beside a row. The bundled list has the usual figure first."""
    return next(iter(published_for(row)), None)


@cache
def _entries() -> defaultdict[tuple[str, ...], list[dict[str, str]]]:
    entries: defaultdict[tuple[str, ...], list[dict[str, str]]] = defaultdict(list)
    for entry in csv.DictReader(
        files("gcdbench.results").joinpath("published.csv").read_text("utf-8").splitlines()
    ):
        entries[entry["dataset"], entry["method"], entry["ffn"], entry["addons"]].append(entry)
    return entries


def _standard_backbone(settings: Mapping[str, Any]) -> str:
    if (name := settings["backbone.name"]) != "timm":
        return name
    backbone = registry.get("backbone", name)
    return backbone.standard_name(backbone.Params(name=name, model=settings["backbone.model"]))


def _departures(row: Row, entry: Mapping[str, str]) -> str:
    parts = ["backbone"] * (_standard_backbone(row.settings) != entry["backbone"])
    pinned = registry.get("backbone", entry["backbone"]).published.sha256
    if not parts and row.settings.get("backbone.weights") and row.settings["fingerprint.weights"] != pinned:
        parts.append("backbone weights")
    parts += ["split"] * ("non-reference" in row.warnings) + departures_from_the_papers(row.settings)
    named = [part.replace("_", " ") for part in dict.fromkeys(parts)]
    notes = []
    if not row.settings.get("method.imported"):
        recipe = _recipe_of(entry)
        named += _other_settings(row.settings, flatten(recipe))
        notes += [
            *(f"the measured row is {words}" for words in row.remarks.values()),
            *unknown_in_papers(recipe, ()),
        ]
    if named:
        notes.insert(0, f"not comparable, as the measured row differs in {', '.join(named)}")
    return "; ".join(notes)


def _recipe_of(entry: Mapping[str, str]) -> dict[str, Any]:
    """The published settings, with gcdbench's defaults for any that are unknown."""
    values = {
        "dataset": {"name": entry["dataset"], "root": "."},
        **{kind: entry[kind] for kind in ("backbone", "method", "ffn")},
        "addons": entry["addons"].split(),
        "recipe": "closest",
    }
    return RunSpec.parse(values).model_dump(mode="json")


def _other_settings(measured: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    """Describes each setting outside the protocol that differs, as in `training.epochs (20, not 200)`."""
    return [
        f"{path.removesuffix('.name')} ({measured[path]}, not {value})"
        for path, value in recipe.items()
        if measured.get(path, value) != value
        and within(path, _COMPARED)
        and not Protocol.is_set_by(path)
        and path != "training.ffn_lr_scale"
        and (path.endswith(".name") or owner_of(measured, path) == owner_of(recipe, path))
    ]

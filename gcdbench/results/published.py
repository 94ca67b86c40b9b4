"""Finds the published scores that belong to a measured row, and how the row departs from their recipe."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from gcdbench.config.protocol import Protocol, departures_from_the_papers
from gcdbench.config.recipes import unknown_in_papers
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.papers import BENCHMARKS
from gcdbench.core.settings import flatten, within
from gcdbench.results.continual import is_continual, published_entries
from gcdbench.results.labels import owner_of
from gcdbench.results.published_lists import bundled_scores, users_scores
from gcdbench.results.rows import Row
from gcdbench.store.records import QuotedScore, TableLayout

_COMPARED = (
    *("backbone.trained_blocks", "method", "addons", "evaluator", "augmentation", "training"),
    *("ffn.K", "ffn.blocks", "ffn.init", "continual"),
)
"""The ConGCD paper states no other setting of its FFN."""


class Comparison(NamedTuple):
    """A published score beside a measured row."""

    score: QuotedScore
    departures: dict[str, str]
    """The settings, and the parts of the protocol, in which the row differs from the source, with words."""
    note: str
    """The source's own caveat, and those differences."""
    gap: float | None
    """The measured All minus the published one."""
    more: Mapping[str, float]
    """The further scores of a continual run, by their column in the leaderboard."""


class PublishedScores:
    """All published scores, the preferred ones first, with their components under the registered names.

    The sources that `table.sources` names come first, then the user's lists, and then the bundled one. That
    has a corrected score before one with a label leak, and otherwise the one that papers usually quote.
    """

    def __init__(self, layout: TableLayout) -> None:
        def preference(score: QuotedScore) -> list[bool]:
            return [words.casefold() not in score.source.casefold() for words in layout.sources]

        own = list(map(_with_registered_names, users_scores(layout)))
        self.citations = {components_of(score): score.cite for score in reversed(own) if score.cite}
        self.own = [score for score in own if score.all is not None]
        self.scores = sorted([*self.own, *bundled_scores()], key=preference)

    def beside(self, row: Row) -> list[Comparison]:
        """Returns the scores of a row's dataset and components, on the nearest backbone that has any."""
        own: list[tuple[QuotedScore, Mapping[str, Any]]]
        if is_continual(row.settings):
            own = [(QuotedScore.model_validate(each), each) for each in published_entries(row.settings)]
        else:
            wanted = row.settings["dataset.name"], components_of(row)
            own = [(score, {}) for score in self.scores if (score.dataset, components_of(score)) == wanted]
        nearest = nearest_backbones(row, {score.backbone for score, _ in own}) if is_quotable(row) else ()
        return [_compared(row, score, extras) for score, extras in own if score.backbone in nearest]


def folded(name: object) -> str:
    """Makes the spellings of a name equal, such as CIFAR-10 and cifar10."""
    return re.sub(r"[-_/. ]", "", unicodedata.normalize("NFKC", str(name)).casefold()).replace("μ", "mu")


def components_of(own: Row | QuotedScore) -> tuple[str, ...]:
    """The method, the FFN and the add-ons, in a form that can be compared."""
    if isinstance(own, QuotedScore):
        return folded(own.method), folded(own.ffn), folded(own.addons)
    return tuple(folded(own.settings[path]) for path in ("method.name", "ffn.name", "addons"))


def title_of(kind: str, name: str) -> str:
    return (name in registry.names(kind) and vars(registry.get(kind, name)).get("title")) or name


def is_quotable(row: Row) -> bool:
    """Whether a published score can belong to a row. None is for validation or for long-tailed data."""
    is_balanced = row.settings.get("dataset.imbalance") in (None, 1)
    return is_balanced and not row.replaced and "validation.split_seed" not in row.settings


def nearest_backbones(row: Row, backbones: set[str]) -> set[str]:
    """Of some backbones, returns the row's own, or else those of its family, or else all."""
    own = _standard_backbone(row.settings)
    family = {name for name in backbones if name.split("-")[0] == own.split("-")[0]}
    return backbones & {own} or family or backbones


def protocol_departures(row: Row, backbone: str) -> list[str]:
    """Names the parts of a row's protocol that differ from those of the papers that used `backbone`."""
    settings, parts = row.settings, []
    if _standard_backbone(settings) != backbone:
        parts.append("backbone")
    elif settings.get("backbone.weights"):
        weights = backbone in registry.names("backbone") and registry.get("backbone", backbone)
        pinned = getattr(getattr(weights, "published", None), "sha256", None)
        parts += ["backbone weights"] * (settings["fingerprint.weights"] != pinned)
    parts += ["split"] * ("non-reference" in row.warnings) + departures_from_the_papers(settings)
    has_standard_split = settings["dataset.name"] in BENCHMARKS
    return [part.replace("_", " ") for part in dict.fromkeys(parts) if has_standard_split or part != "split"]


def _with_registered_names(score: QuotedScore) -> QuotedScore:
    names = {
        kind: _registered(kind, getattr(score, kind)) for kind in ("method", "ffn", "backbone", "dataset")
    }
    addons = sorted(_registered("addon", name) for name in re.findall(r"[^\s,;+]+", score.addons))
    return score.model_copy(update=names | {"addons": " ".join(addons)})


@cache
def _registered(kind: str, text: str) -> str:
    """The name of the component that a text spells, by its name or its title. Any other text stays."""
    for spelling in (lambda name: name, lambda name: title_of(kind, name)):
        for name in registry.names(kind):
            if folded(spelling(name)) == folded(text):
                return name
    return text


def _standard_backbone(settings: Mapping[str, Any]) -> str:
    if (name := settings["backbone.name"]) != "timm":
        return name
    backbone = registry.get("backbone", name)
    return backbone.standard_name(backbone.Params(name=name, model=settings["backbone.model"]))


def _compared(row: Row, score: QuotedScore, extras: Mapping[str, Any]) -> Comparison:
    """`extras` has the `settings` and `more` of a continual score."""
    departures, notes = {part: part for part in protocol_departures(row, score.backbone)}, []
    if not row.is_imported:
        notes += [f"the measured row is {words}" for words in row.remarks.values()]
        with suppress(InputError):  # a user's list may name a component whose recipe is not known here
            recipe = _recipe_of(score, extras.get("settings", {}))
            departures |= _other_settings(row.settings, flatten(recipe))
            notes += unknown_in_papers(recipe, ())
    if departures:
        notes.insert(0, f"not comparable, as the measured row differs in {', '.join(departures.values())}")
    mean = row.mean("all")
    gap = None if mean is None or score.all is None else round(mean - score.all, 2)
    return Comparison(
        score, departures, "; ".join(filter(None, [score.note, *notes])), gap, extras.get("more", {})
    )


def _recipe_of(score: QuotedScore, changed: Mapping[str, Any]) -> dict[str, Any]:
    """The published settings, with gcdbench's defaults for any that are unknown."""
    values = {
        "dataset": {"name": score.dataset, "root": "."},
        **{kind: getattr(score, kind) for kind in ("backbone", "method", "ffn")},
        "addons": score.addons.split(),
        "recipe": "closest",
        "training": {"backbone_lr_scale": 1.0},  # `closest` would give a gentler one on another backbone
        **changed,
    }
    return RunSpec.parse(values).model_dump(mode="json")


def _other_settings(measured: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, str]:
    """Describes each setting outside the protocol that differs, as in `training.epochs (20, not 200)`."""
    return {
        path: f"{path.removesuffix('.name')} ({measured[path]}, not {value})"
        for path, value in recipe.items()
        if measured.get(path, value) != value
        and within(path, _COMPARED)
        and not Protocol.is_set_by(path)
        and path != "training.ffn_lr_scale"
        and (path.endswith(".name") or owner_of(measured, path) == owner_of(recipe, path))
    }

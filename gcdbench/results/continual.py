"""What a leaderboard says of continual runs: their stages, their protocol and their published scores."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from gcdbench.config.continual import Continual
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS, RunRecord

PARTS = ("all", "old", "new", "initial")
FORGETTING = "forgetting"
_ABLATED = {
    "entropy": "group_entropy_weight",
    "start": "kmeans_start",
    "replay": "replay_weight",
    "distillation": "feature_distillation_weight",
}
"""The settings that switch off each part of Happy, by the word that the published list has for it."""


def is_continual(settings: Mapping[str, Any]) -> bool:
    return "continual.stages" in settings


def subset_titles(rows: Iterable[bool]) -> dict[str, str]:
    """Names the three scores, given whether each row of a table is continual."""
    kinds = set(rows)
    others = ("Known / Old", "Novel / New") if len(kinds) > 1 else ("Old", "New") if True in kinds else None
    return dict(zip(SUBSETS, ("All", *(others or ("Known", "Novel"))), strict=True))


def stage_column(stage: int, part: str) -> str:
    return f"stage_{stage}_{part}"


def stage_measures(rows: Iterable[Row]) -> dict[str, Callable[[RunRecord, str], float | None]]:
    """Gives a column for each score of each stage that some row has."""

    def measure(stage: int, part: str) -> Callable[[RunRecord, str], float | None]:
        return lambda record, _: getattr(record.stages[stage], part) if stage < len(record.stages) else None

    count = max((len(record.stages) for row in rows for record in row.records), default=0)
    return {
        stage_column(stage, part): measure(stage, part)
        for stage in range(count)
        for part in (PARTS if stage else PARTS[:1])
    }


def protocol_details(settings: Mapping[str, Any]) -> list[str]:
    """Describes a row's stages for its heading, by their number and whatever is not the default."""
    if not is_continual(settings):
        return []
    changed = [
        f"{name}={settings[key]}"
        for name, default in Continual().draw().items()
        if name != "stages" and settings.get(key := f"continual.{name}", default) != default
    ]
    return [
        f"continual in {settings['continual.stages']} stage{'s' * (settings['continual.stages'] != 1)}",
        *changed,
    ]


def published_entries(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the published means of a row's method, dataset and stages, in the static list's form.

    Each also has `settings`, with what its run changed, and `more`, with its further scores by column.
    """
    if settings["ffn.name"] != "standard" or settings["addons"]:
        return
    method = settings["method.name"]
    off = {word: own for word, own in _ABLATED.items() if method == "happy" and not settings[f"method.{own}"]}
    name = "kmeans" if method == "frozen" else "-no-".join([method, *off])
    lines = _lines()[name, settings["dataset.name"], str(settings["continual.stages"])]
    for mean in (line for line in lines if line["stage"] == "mean" and "estimated" not in line["note"]):
        if not all(mean[part] for part in PARTS[:3]):
            continue
        more = {FORGETTING: mean[FORGETTING]} | {
            stage_column(int(line["stage"]), part): line[part]
            for line in lines
            if line["stage"].isdecimal()
            for part in PARTS[:3]
        }
        chosen = f"each stage's epoch was chosen by {by}" if (by := mean["epoch_chosen_by"]) else ""
        notes = [note for note in mean["note"].split("; ") if "keeps the epoch" not in note]
        yield {
            **mean,
            **{"method": method, "ffn": "standard", "addons": "", "known": mean["old"], "novel": mean["new"]},
            "note": "; ".join(filter(None, [*notes, chosen])),
            "settings": {
                "continual": {"stages": int(mean["stages"])},
                "method": {"name": method} | {own: settings[f"method.{own}"] for own in off.values()},
            },
            "more": {column: float(score) for column, score in more.items() if score},
        }


@cache
def _lines() -> defaultdict[tuple[str, ...], list[dict[str, str]]]:
    lines: defaultdict[tuple[str, ...], list[dict[str, str]]] = defaultdict(list)
    text = files("gcdbench.results").joinpath("published-continual.csv").read_text("utf-8")
    for line in csv.DictReader(text.splitlines()):
        lines[line["method"], line["dataset"], line["stages"]].append(line)
    return lines

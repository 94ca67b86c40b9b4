"""Describes each protocol of a leaderboard: its data, its backbone and the images that were scored."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from gcdbench.config.protocol import Protocol
from gcdbench.core.settings import varying
from gcdbench.results.continual import is_continual, protocol_details
from gcdbench.results.labels import natural_order, owner_of, short_name
from gcdbench.results.rows import Row

_GENERIC_DATASETS = ("folder", "table")
"""These names say how files are read. The files' own name says more."""
_ALWAYS_SHOWN = {"dataset.max_classes": (None,), "dataset.imbalance": (None, 1)}


class Heading(NamedTuple):
    """A protocol in words. As text it has the names of a config. The titles have those of a paper."""

    dataset: str
    dataset_details: tuple[str, ...]
    backbone: str
    details: tuple[str, ...]
    scored: str
    """Which images were scored, and how many."""
    dataset_title: str
    backbone_title: str

    def __str__(self) -> str:
        return ", ".join([self.dataset + self.brackets(), self.backbone, *self.details])

    def data_title(self) -> str:
        return self.dataset_title + self.brackets()

    def model_title(self) -> str:
        return ", ".join([self.backbone_title, *self.details])

    def brackets(self) -> str:
        return f" ({', '.join(self.dataset_details)})" if self.dataset_details else ""


def headings_of(groups: dict[Protocol, list[Row]]) -> dict[Protocol, Heading]:
    """Gives each protocol a different heading, and returns them in their natural order."""
    first = {protocol: rows[0].settings for protocol, rows in groups.items()}
    telling = set(varying(first.values(), owner_of))
    splits: defaultdict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for protocol, rows in groups.items():
        splits[protocol.split] += rows
    data = _numbered({split: _data_name(rows, telling) for split, rows in sorted(splits.items())})
    backbones = _numbered(
        {protocol.backbone: _backbone_name(groups[protocol]) for protocol in sorted(groups, key=repr)}
    )

    headings = {}
    for protocol, settings in first.items():
        (dataset, *dataset_details), (backbone, *details) = data[protocol.split], backbones[protocol.backbone]
        details.append(f"{settings['backbone.image_size']} px")
        details += [
            f"{views} views" if views == "live" else f"{views} stored views" for views in protocol.views
        ]
        if (count := settings["num_classes"]) != "given":
            estimated = f"class count estimated by {settings.get('estimator.name')}"
            details.append(estimated if count == "estimate" else f"{count} classes assumed")
        scored = _scored(splits[protocol.split])
        titles = groups[protocol][0].titles
        named = titles.get(f"dataset {dataset}", dataset), titles.get(f"backbone {backbone}", backbone)
        headings[protocol] = Heading(
            dataset, tuple(dataset_details), backbone, tuple(details), scored, *named
        )
    return dict(sorted(headings.items(), key=lambda pair: natural_order(pair[1])))


def _data_name(rows: Sequence[Row], telling: set[str]) -> tuple[str, ...]:
    settings = rows[0].settings
    shown = {
        key: value
        for key, value in settings.items()
        if key.startswith(("dataset.", "validation."))
        and not key.endswith((".name", ".version"))
        and (key in telling or key in rows[0].pooled or value not in _ALWAYS_SHOWN.get(key, [value]))
    }
    name = settings["dataset.name"]
    if name in _GENERIC_DATASETS and "dataset.root" in settings:
        name = shown.pop("dataset.root", settings["dataset.root"])
    details = [f"{short_name(key)}={value}" for key, value in shown.items() if value is not None]
    details += protocol_details(settings)
    details += ["validation"] * ("validation.split_seed" in settings)
    return name, *details, *["old data"] * all("old-data" in row.replaced for row in rows)


def _backbone_name(rows: Sequence[Row]) -> tuple[str, ...]:
    settings = rows[0].settings
    weights = [f"weights {settings['backbone.weights']}"] if settings.get("backbone.weights") else []
    return settings.get("backbone.model") or settings["backbone.name"], *weights


def _numbered(names: dict[tuple[Any, ...], tuple[str, ...]]) -> dict[tuple[Any, ...], tuple[str, ...]]:
    """Numbers the copies of a dataset, or of weights, that differ in their content alone."""
    total, seen = Counter(names.values()), Counter[tuple[str, ...]]()
    numbered = {}
    for key, name in names.items():
        seen[name] += 1
        numbered[key] = (*name, f"copy {seen[name]}") if total[name] > 1 else name
    return numbered


def _scored(rows: Sequence[Row]) -> str:
    def count(name: str) -> str:
        sizes = sorted({size for row in rows for record in row.records if (size := record.counts.get(name))})
        return f"{sizes[0]:,} to {sizes[-1]:,}" if len(sizes) > 1 else f"{sizes[0]:,}" if sizes else ""

    if any(row.records for row in rows) and not any(row.scores("all") for row in rows):
        return "no images, as the unlabelled ones have no true class"
    if is_continual(rows[0].settings):
        return "the test images of the classes so far, averaged over the stages after stage 0"
    is_validation = "validation.split_seed" in rows[0].settings
    images = "labelled images whose labels were hidden" if is_validation else "unlabelled training images"
    held_out = f" (held-out scores: {count('held_out')} test images)" if count("held_out") else ""
    return f"{count('scored') or count('unlabelled') or 'the'} {images}{held_out}"

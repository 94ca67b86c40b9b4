"""Splits the labels of an ablation into components, which get a column of ticks each, and the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gcdbench.results.labels import Label, natural_order, symbol

TICK, CROSS = "✓", "\N{MULTIPLICATION SIGN}"
_CONGCD_PARTS = ("Dominant", "Contextual", "Scheduler")
PARTS_OF = {"consensus": _CONGCD_PARTS} | {
    f"consensus-no-{absent.lower()}": tuple(part for part in _CONGCD_PARTS if part != absent)
    for absent in _CONGCD_PARTS
}


def switches_in(labels: Iterable[Label]) -> dict[str, str]:
    """The true-or-false settings that some label names, each with a heading of its own."""
    paths = {path for label in labels for path, value in label.settings if value in ("True", "False")}
    short = {path: symbol(path, path.rpartition(".")[2]) for path in paths}
    return {path: symbol(path) if [*short.values()].count(name) > 1 else name for path, name in short.items()}


def ticked(label: Label, settings: Mapping[str, Any], switches: Mapping[str, str]) -> list[str]:
    """Names a row's components. A switch is read from `settings`, as a label leaves out a default."""
    names = [label.added("method", label.method[len(label.extends) + 1 :])] if label.extends else []
    names += PARTS_OF.get(label.ffn, [] if label.ffn in ("", "standard") else [label.added("ffn", label.ffn)])
    names += (label.added("addon", name) for name in label.addons)
    return names + [name for path, name in switches.items() if settings.get(path) is True]


def remainder(label: Label, switches: Mapping[str, str]) -> str:
    """Names what the ticks do not show: the base method, and the settings of it and of its components."""
    method = label.extends or label.method
    remarks = tuple((f"method {method}", words) for _, words in label.remarks)
    rest = label.without(switches.__contains__)
    return replace(rest, method=method, extends="", ffn="", addons=(), remarks=remarks).parts()[0]


def in_column_order(names: Iterable[str], switches: Mapping[str, str]) -> list[str]:
    first = ("MoE", *_CONGCD_PARTS)
    return sorted(
        {*names, *switches.values()},
        key=lambda name: (name in switches.values(), (*first, name).index(name), natural_order(name)),
    )

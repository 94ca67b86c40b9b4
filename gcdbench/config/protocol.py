"""Defines which runs are comparable. Ranks, pairs, `select` and published scores all use this definition."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gcdbench.config.continual import Continual
from gcdbench.core.settings import within


class _Part(NamedTuple):
    config_keys: tuple[str, ...]
    """The config keys and sections that set this part of a protocol."""
    stored_keys: tuple[str, ...]
    """The settings and fingerprints of a record that identify it. Files are identified by their content."""


STAGE_DRAWS = [f"continual.{name}" for name in Continual().draw()]
_PARTS = {
    "split": _Part(("dataset", *STAGE_DRAWS), ("dataset.name", "fingerprint.data", "fingerprint.split")),
    "backbone": _Part(
        ("backbone.name", "backbone.model", "backbone.weights"), ("backbone.name", "fingerprint.weights")
    ),
    "image_size": _Part(("backbone.image_size",), ("backbone.image_size",)),
    "class_count": _Part(("num_classes", "estimator.name"), ("num_classes", "estimator.name")),
    "views": _Part(("training.views",), ("training.views",)),
}
_OF_THE_PAPERS: Mapping[str, Mapping[str, Any]] = {
    "split": {
        "dataset.known_classes": None,
        "dataset.labelled_fraction": 0.5,
        "dataset.split_seed": 0,
        "dataset.max_classes": None,
        **{f"continual.{name}": value for name, value in Continual().draw().items() if name != "stages"},
    },
    "image_size": {"backbone.image_size": 224},
    "views": {"training.views": "live"},
    "class_count": {"num_classes": "given"},
}


class Protocol(NamedTuple):
    """The problem that a run solves. Scores are comparable only within one protocol."""

    split: tuple[Any, ...]
    backbone: tuple[Any, ...]
    image_size: tuple[Any, ...]
    class_count: tuple[Any, ...]
    views: tuple[Any, ...]
    """Empty for a run that does not train here. Such a run is comparable under any number of views."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Reads the protocol from a row's dotted settings and fingerprints."""
        return cls(
            *(tuple(settings[key] for key in part.stored_keys if key in settings) for part in _PARTS.values())
        )

    @staticmethod
    def is_set_by(path: str) -> bool:
        """Tells whether a dotted config key changes the protocol, so that its values must not compete."""
        return any(within(path, part.config_keys) for part in _PARTS.values())

    @classmethod
    def parts_set_by(cls, path: str) -> list[str]:
        """Names the parts that change with a dotted config key, or with any key below it."""
        return [
            name
            for name, part in _PARTS.items()
            if any(within(path, [key]) or within(key, [path]) for key in part.config_keys + part.stored_keys)
        ]

    def differences(self, other: "Protocol") -> list[str]:
        """Names the parts in which two protocols differ. Their rows are comparable if there is none."""
        parts = zip(self._fields, self, other, strict=True)
        return [name for name, own, theirs in parts if own and theirs and own != theirs]


def departures_from_the_papers(settings: Mapping[str, Any]) -> list[str]:
    """Names the parts of a row's protocol that are not the standard ones of GCD papers."""
    parts = [
        name
        for name, standard in _OF_THE_PAPERS.items()
        if any(settings.get(key, value) != value for key, value in standard.items())
    ]
    long_tailed = settings.get("dataset.imbalance") not in (None, 1)
    return list(dict.fromkeys(["split"] * long_tailed + parts))

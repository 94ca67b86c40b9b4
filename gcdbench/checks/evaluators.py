"""The contracts of evaluators and class-count estimators."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.checks.contract import Check, Subject, describe, in_another_process, require
from gcdbench.components.clustering.matching import matched

_CLASSES, _KNOWN, _ROWS, _MOST = 6, 3, 120, 12
_SEEDS = range(3)
"""An order passes if one of them does, since a clusterer may miss plain classes by bad luck."""

Read = Callable[[Subject, Tensor, Tensor, int], Any]


def _problem(spread: float) -> tuple[Tensor, Tensor]:
    """Rows that do as features and as logits, with labelled and unlabelled ones interleaved."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(_ROWS).remainder(_CLASSES)[torch.randperm(_ROWS, generator=generator)]
    rows = torch.eye(_CLASSES)[truth] + spread * torch.randn(_ROWS, _CLASSES, generator=generator)
    return rows, torch.where((truth < _KNOWN) & (torch.arange(_ROWS) % 2 == 0), truth, -1)


def _assign(subject: Subject, rows: Tensor, labels: Tensor, seed: int = 0) -> Any:
    return subject.build().assign(rows.clone(), labels.clone(), _CLASSES, np.random.default_rng(seed))


def _scores(subject: Subject, rows: Tensor, labels: Tensor, seed: int = 0) -> Any:
    return subject.build().scores(rows.clone(), labels.clone(), _KNOWN, _MOST, np.random.default_rng(seed))


def _require_clusters(found: object, rows: int, function: str) -> None:
    require(
        isinstance(found, Tensor) and found.shape == (rows,) and found.dtype == torch.long,
        f"{function} gave {describe(found)} for {rows} rows. Give a torch.long tensor with a cluster for "
        "each, labelled ones too.",
    )
    assert isinstance(found, Tensor)
    require(found.min() >= 0, f"{function} gave a cluster below 0. Put every row in one.")


def cluster_shapes(subject: Subject) -> None:
    (rows, labels), evaluator = _problem(0.05), subject.build()
    given = rows.clone()
    found = evaluator.assign(given, labels, _CLASSES, np.random.default_rng(0))
    _require_clusters(found, _ROWS, "assign()")
    require(found.max() < _CLASSES, f"assign() gave cluster {found.max()} of {_CLASSES}. Number them from 0.")
    require(torch.equal(given, rows), "assign() changes its rows, which others read too. Work on a copy.")
    _require_clusters(subject.build().assign_new(rows[:7], rows, found), 7, "assign_new()")


def score_shapes(subject: Subject) -> None:
    _require_scores(_scores(subject, *_problem(0.05)))


def _require_scores(scores: object) -> None:
    require(isinstance(scores, dict) and scores, f"scores() gave {describe(scores)}. Give {{count: score}}.")
    assert isinstance(scores, dict)
    for count, score in scores.items():
        within = isinstance(count, Integral) and _KNOWN <= int(count) <= _MOST
        require(within, f"scores() tried {count!r}. Try only whole numbers from `fewest` to `most`.")
        require(math.isfinite(score), f"The score of {count} is {score}. Give finite ones.")


def _repeatability(read: Read) -> Callable[[Subject], None]:
    def check(subject: Subject) -> None:
        results = set()
        for process in (1, 2, 3):
            with in_another_process(process):
                found = read(subject, *_problem(1.0), 0)
            results.add(repr(found.tolist() if isinstance(found, Tensor) else sorted(found.items())))
        require(
            len(results) == 1,
            "Two calls with one seed differ. Draw from the `random` argument alone, and seed a library "
            "from it, as random_state=int(random.integers(2**32)).",
        )

    return check


def _without_one_class() -> tuple[Tensor, Tensor]:
    rows, labels = _problem(0.05)
    return rows, labels.where(labels != 1, -1)


def clusters_without_labels(subject: Subject) -> None:
    _require_clusters(_assign(subject, *_without_one_class()), _ROWS, "assign()")


def scores_without_labels(subject: Subject) -> None:
    _require_scores(_scores(subject, *_without_one_class()))


def _orders(rows: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {
        "the labelled rows come first": (labels < 0).argsort(stable=True),
        "the rows are sorted by their hidden class": rows.argmax(dim=1).argsort(stable=True),
    }


def cluster_order(subject: Subject) -> None:
    rows, labels = _problem(0.02)
    for said, order in _orders(rows, labels).items():
        pairs = (
            (_assign(subject, rows, labels, seed), _assign(subject, rows[order], labels[order], seed))
            for seed in _SEEDS
        )
        require(
            any(matched(first[order].numpy(), second.numpy()).mean() > 0.9 for first, second in pairs),
            f"Plain classes are clustered otherwise when {said}. Give the clusters in the order of the rows, "
            "not the labelled ones first, and read nothing from a row's place.",
        )


def known_numbers(subject: Subject) -> None:
    rows, labels = _problem(0.02)
    agreement = (_assign(subject, rows, labels) == labels)[labels >= 0].float().mean()
    require(
        agreement > 0.9 or not subject.component.names_known_classes,
        "Labelled rows are not in the cluster of their class's number. Set `names_known_classes = False`.",
    )


def score_order(subject: Subject) -> None:
    def agree(order: Tensor, seed: int) -> bool:
        """On the best of the counts that both tried. A search may wander elsewhere by chance."""
        usual, other = (
            _scores(subject, rows, labels, seed),
            _scores(subject, rows[order], labels[order], seed),
        )
        count = max(
            sorted(usual.keys() & other.keys()), key=lambda each: usual[each] + other[each], default=0
        )
        return count > 0 and math.isclose(usual[count], other[count], rel_tol=0.05)

    rows, labels = _problem(0.02)
    for said, order in _orders(rows, labels).items():
        require(
            any(agree(order, seed) for seed in _SEEDS),
            f"The scores change when {said}. Find labelled rows by `labels >= 0`, not by their place.",
        )


_ALLOW = "Allow for a known class that has no labelled row."
EVALUATOR = [
    Check("shapes", cluster_shapes, blocks=True),
    Check("repeatability", _repeatability(_assign)),
    Check("a class with no label", clusters_without_labels, _ALLOW),
    Check("row order and hidden labels", cluster_order, blocks=True),
    Check("numbers of known classes", known_numbers),
]
ESTIMATOR = [
    Check("shapes", score_shapes, blocks=True),
    Check("repeatability", _repeatability(_scores)),
    Check("a class with no label", scores_without_labels, _ALLOW),
    Check("row order and hidden labels", score_order),
]

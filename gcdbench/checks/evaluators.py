"""The contracts of evaluators and class-count estimators."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.checks.contract import Check, Subject, describe, gpu_check, in_another_process, require
from gcdbench.components.clustering.matching import matched
from gcdbench.engine import hardware

_CLASSES, _KNOWN, _ROWS, _MOST = 6, 3, 120, 12
_SEEDS = range(3)
"""One seed that passes is enough, since a clusterer may miss well-separated classes by bad luck."""

_Call = Callable[[Subject, Tensor, Tensor, int], Any]


def _problem(spread: float) -> tuple[Tensor, Tensor]:
    """Returns rows that can serve as features or as logits, and their labels, on the current device."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(_ROWS).remainder(_CLASSES)[torch.randperm(_ROWS, generator=generator)]
    rows = torch.eye(_CLASSES)[truth] + spread * torch.randn(_ROWS, _CLASSES, generator=generator)
    labels = torch.where((truth < _KNOWN) & (torch.arange(_ROWS) % 2 == 0), truth, -1)
    return rows.to(hardware.device()), labels.to(hardware.device())


def _assign(subject: Subject, rows: Tensor, labels: Tensor, seed: int = 0) -> Any:
    return subject.build().assign(rows.clone(), labels.clone(), _CLASSES, np.random.default_rng(seed))


def _scores(subject: Subject, rows: Tensor, labels: Tensor, seed: int = 0) -> Any:
    return subject.build().scores(rows.clone(), labels.clone(), _KNOWN, _MOST, np.random.default_rng(seed))


def _require_clusters(found: object, rows: int, function: str) -> None:
    require(
        isinstance(found, Tensor) and found.shape == (rows,) and found.dtype == torch.long,
        f"{function} returned {describe(found)} for {rows} rows. Return a torch.long tensor with a cluster "
        "for each row, labelled ones too.",
    )
    assert isinstance(found, Tensor)
    require(found.min() >= 0, f"{function} returned a cluster below 0. Assign every row to a cluster.")


def cluster_shapes(subject: Subject) -> None:
    (rows, labels), evaluator = _problem(0.05), subject.build()
    given = rows.clone()
    found = evaluator.assign(given, labels, _CLASSES, np.random.default_rng(0))
    _require_clusters(found, _ROWS, "assign()")
    require(
        found.max() < _CLASSES, f"assign() returned cluster {found.max()} of {_CLASSES}. Number them from 0."
    )
    require(
        torch.equal(given, rows), "assign() changes its rows, which other code reads too. Work on a copy."
    )
    _require_clusters(subject.build().assign_new(rows[:7], rows, found), 7, "assign_new()")


def score_shapes(subject: Subject) -> None:
    _require_scores(_scores(subject, *_problem(0.05)))


def _require_scores(scores: object) -> None:
    require(
        isinstance(scores, dict) and scores, f"scores() returned {describe(scores)}. Return {{count: score}}."
    )
    assert isinstance(scores, dict)
    for count, score in scores.items():
        within = isinstance(count, Integral) and _KNOWN <= int(count) <= _MOST
        require(within, f"scores() tried {count!r}. Try only whole numbers from `fewest` to `most`.")
        require(math.isfinite(score), f"The score of {count} is {score}. Return finite scores.")


def _repeatability(call: _Call) -> Callable[[Subject], None]:
    def check(subject: Subject) -> None:
        results = set()
        for process in (1, 2, 3):
            with in_another_process(process):
                found = call(subject, *_problem(1.0), 0)
            results.add(repr(found.tolist() if isinstance(found, Tensor) else sorted(found.items())))
        require(
            len(results) == 1,
            "Two calls with the same seed differ. Draw from the `random` argument alone, and seed a "
            "library from it, as random_state=int(random.integers(2**32)).",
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
    for situation, order in _orders(rows, labels).items():
        pairs = (
            (_assign(subject, rows, labels, seed), _assign(subject, rows[order], labels[order], seed))
            for seed in _SEEDS
        )
        require(
            any(matched(first[order].numpy(), second.numpy()).mean() > 0.9 for first, second in pairs),
            f"Well-separated classes are clustered differently when {situation}. Return the clusters in the "
            "order of the rows, not the labelled ones first, and do not rely on a row's position.",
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
        """Compares the best count that both calls tried, since a search may try others by chance."""
        usual, other = (
            _scores(subject, rows, labels, seed),
            _scores(subject, rows[order], labels[order], seed),
        )
        count = max(
            sorted(usual.keys() & other.keys()), key=lambda each: usual[each] + other[each], default=0
        )
        return count > 0 and math.isclose(usual[count], other[count], rel_tol=0.05)

    rows, labels = _problem(0.02)
    for situation, order in _orders(rows, labels).items():
        require(
            any(agree(order, seed) for seed in _SEEDS),
            f"The scores change when {situation}. Find labelled rows by `labels >= 0`, not by position.",
        )


_ALLOW = "Allow for a known class that has no labelled row."
EVALUATOR = [
    Check("shapes", cluster_shapes, blocks=True),
    Check("repeatability", _repeatability(_assign)),
    Check("a class with no label", clusters_without_labels, _ALLOW),
    Check("row order and hidden labels", cluster_order, blocks=True),
    Check("numbers of known classes", known_numbers),
    gpu_check(clusters_without_labels),
]
ESTIMATOR = [
    Check("shapes", score_shapes, blocks=True),
    Check("repeatability", _repeatability(_scores)),
    Check("a class with no label", scores_without_labels, _ALLOW),
    Check("row order and hidden labels", score_order),
    gpu_check(score_shapes),
]

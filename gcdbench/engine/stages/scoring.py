"""Runs evaluators and scores them. The only code that holds hidden labels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gcdbench.components.evaluators.base import Evaluator
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.keys import stream
from gcdbench.data.split import Split, Visible
from gcdbench.engine import hardware
from gcdbench.methods.base import Outputs
from gcdbench.metrics import accuracy, balanced_accuracy, v1_accuracy
from gcdbench.store.records import Scores

Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]


def assign(evaluator: Evaluator, outputs: Outputs, visible: Visible, clusters: int, seed: int) -> Labels:
    """A cluster for every image, from what training could see too."""
    random, device = stream(seed, "clustering"), hardware.device()
    rows, labels = outputs[evaluator.output].to(device), torch.tensor(visible.labels, device=device)
    return evaluator.assign(rows, labels, clusters, random).cpu().numpy()


def monitor(spec: RunSpec, split: Split, outputs: Outputs) -> dict[str, Any]:
    """With the method's own evaluator and the true count, as runs that differ in these share a training."""
    if split.visible.num_classes is None:
        return {}
    evaluator = registry.build("evaluator", spec.recipe_for("evaluator"))
    assignments = assign(evaluator, outputs, split.visible, split.visible.num_classes, spec.seed)
    return accuracy(*unlabelled_part(assignments, split)).model_dump()


def unlabelled_part(assignments: Labels, split: Split) -> tuple[Labels, Labels, Mask]:
    """The arguments of the measures below, for the images that a run is scored on."""
    assert split.truth is not None
    unlabelled = split.visible.labels < 0
    truth = split.truth[unlabelled]
    return truth, assignments[unlabelled], truth < split.visible.num_known


def measure(
    assignments: Labels, split: Split, evaluator: Evaluator
) -> tuple[Scores | None, dict[str, float | None]]:
    """The standard accuracy and the other metrics, if there is a truth."""
    if split.truth is None:
        return None, {}
    scored = unlabelled_part(assignments, split)
    return accuracy(*scored), other_metrics(*scored, names_known_classes=evaluator.names_known_classes)


def measure_held_out(clusters: Labels, split: Split) -> dict[str, float | None]:
    assert split.held_out is not None
    truth = split.held_out.truth
    return prefixed("held_out", accuracy(truth, clusters, truth < split.visible.num_known))


def other_metrics(
    truth: Labels, clusters: Labels, is_known: Mask, *, names_known_classes: bool
) -> dict[str, float | None]:
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    return {
        **prefixed("balanced", balanced_accuracy(truth, clusters, is_known)),
        **prefixed("v1", v1_accuracy(truth, clusters, is_known)),
        "known_unmatched": _percent((clusters == truth)[is_known]) if names_known_classes else None,
        "nmi": 100 * normalized_mutual_info_score(truth, clusters),
        "ari": 100 * adjusted_rand_score(truth, clusters),
    }


def prefixed(name: str, scores: Scores) -> dict[str, float | None]:
    return {f"{name}_{subset}": score for subset, score in scores}


def effective_clusters(assignments: Labels) -> float:
    """How many clusters of equal size would have the same entropy."""
    shares = np.unique(assignments, return_counts=True)[1] / len(assignments)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def _percent(correct: NDArray[Any]) -> float | None:
    return 100 * float(correct.mean()) if len(correct) else None

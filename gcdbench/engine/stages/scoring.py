"""Runs evaluators and scores their clusters. Only this module reads the hidden labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gcdbench.components.clustering.matching import best_classes, matched
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import stream
from gcdbench.data.split import Split, Visible
from gcdbench.engine import hardware
from gcdbench.methods.base import Outputs
from gcdbench.metrics import accuracy, balanced_accuracy, v1_accuracy
from gcdbench.store.records import SUBSETS, ClassCount, Scores

Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]

_COLLAPSE_SHARE = 0.4
"""A run has collapsed if it fills less than this share of the clusters that it should."""
_USED_SHARE = 0.9
"""It has not if this share of them has any image at all."""


def assign(evaluator: Evaluator, outputs: Outputs, visible: Visible, clusters: int, seed: int) -> Labels:
    """Runs the evaluator on what training could see, and returns a checked cluster for every image."""
    random, device = stream(seed, "clustering"), hardware.device()
    rows, labels = outputs[evaluator.output].to(device), torch.tensor(visible.labels, device=device)
    return _checked(evaluator.assign(rows, labels, clusters, random), evaluator, "assign", rows, clusters)


def assign_new(
    evaluator: Evaluator, new_outputs: Outputs, outputs: Outputs, assignments: Labels, clusters: int
) -> Labels:
    """Returns a checked cluster for every image that the evaluator did not see in `assign`."""
    new_rows = new_outputs[evaluator.output]
    found = evaluator.assign_new(new_rows, outputs[evaluator.output], torch.tensor(assignments))
    return _checked(found, evaluator, "assign_new", new_rows, clusters)


def _checked(result: Any, evaluator: Evaluator, hook: str, rows: torch.Tensor, clusters: int) -> Labels:
    # A classifier keeps all of its own classes, even where it is scored with another class count.
    limit = max(clusters, rows.shape[1]) if evaluator.output == "logits" else clusters
    values = result.detach().cpu().double().numpy() if isinstance(result, torch.Tensor) else result
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        fault = f"a value of type {type(result).__name__}"
    elif values.shape != (len(rows),):
        fault = f"the shape {values.shape}"
    elif (wrong := (values != values.round()) | (values < 0) | (values >= limit)).any():
        fault = f"the value {values[wrong][0]:g}"
    else:
        return values.astype(np.int64)
    raise TrainingError(
        f"The evaluator '{evaluator.params.name}' returned {fault} from `{hook}`. It must return a tensor of "
        f"{len(rows)} whole numbers from 0 to {limit - 1}: the cluster of each row."
    )


def monitor(spec: RunSpec, split: Split, outputs: Outputs) -> dict[str, Any]:
    """Scores a model during training.

    It uses the method's own evaluator and the true class count, because runs that differ in those settings
    share one training.
    """
    if split.visible.num_classes is None:
        return {}
    evaluator = registry.build("evaluator", spec.recipe_for("evaluator"))
    assignments = assign(evaluator, outputs, split.visible, split.visible.num_classes, spec.seed)
    return accuracy(*unlabelled_part(assignments, split)).model_dump()


def unlabelled_part(assignments: Labels, split: Split) -> tuple[Labels, Labels, Mask]:
    """Returns the true class, the cluster, and whether the class is known, for each scored image."""
    assert split.truth is not None
    truth = split.truth[split.scored]
    return truth, assignments[split.scored], truth < split.visible.num_known


def measure(
    assignments: Labels, split: Split, *, names_known_classes: bool
) -> tuple[Scores | None, dict[str, float | None]]:
    """Returns the standard accuracies and the other metrics, or None and nothing if there is no truth."""
    if split.truth is None:
        return None, {}
    scored = unlabelled_part(assignments, split)
    metrics = other_metrics(*scored, names_known_classes=names_known_classes)
    return accuracy(*scored), metrics | _by_group(*scored, split)


def _by_group(truth: Labels, clusters: Labels, is_known: Mask, split: Split) -> dict[str, float | None]:
    """The accuracies of each group that has scored images, under the one matching of all those images."""
    if split.visible.groups is None:
        return {}
    correct, groups = matched(truth, clusters), split.visible.groups[split.scored]
    return {
        f"group/{split.visible.group_names[group]}/{subset}": percent(correct[(groups == group) & part])
        for group in np.unique(groups)
        for subset, part in zip(SUBSETS, (True, is_known, ~is_known), strict=True)
    }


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
        "known_unmatched": percent((clusters == truth)[is_known]) if names_known_classes else None,
        "nmi": 100 * normalized_mutual_info_score(truth, clusters),
        "ari": 100 * adjusted_rand_score(truth, clusters),
    }


@dataclass(frozen=True)
class Confusion:
    """How the scored images of each class spread over the clusters."""

    classes: list[int]
    clusters: list[int]
    """The matched clusters in the order of their classes, and then the others."""
    counts: Labels
    """The number of images, with shape (classes, clusters)."""
    matching: dict[int, int]
    """The cluster that the standard accuracy matches with each class. A class may have none."""

    @classmethod
    def of(cls, assignments: Labels, split: Split) -> "Confusion":
        from sklearn.metrics.cluster import contingency_matrix

        truth, found, _ = unlabelled_part(assignments, split)
        class_of, filled = best_classes(truth, found), np.unique(found)
        clusters = sorted(filled.tolist(), key=lambda cluster: class_of.get(cluster, np.inf))
        counts = contingency_matrix(truth, found)[:, np.searchsorted(filled, clusters)]
        return cls(np.unique(truth).tolist(), clusters, counts, {own: key for key, own in class_of.items()})


def image_counts(split: Split) -> dict[str, int | None]:
    """The numbers of images and classes that a record stores."""
    labelled = split.visible.labels >= 0
    return {
        "labelled": int(labelled.sum()),
        "unlabelled": int((~labelled).sum()),
        "scored": int(split.scored.sum()),
        "known_classes": split.visible.num_known,
        "classes": split.visible.num_classes,
        **({"groups": len(split.visible.group_names)} if split.visible.group_names else {}),
    } | ({"held_out": len(split.held_out.images)} if split.held_out else {})


def class_count(value: int, origin: str, split: Split) -> ClassCount:
    true = split.visible.num_classes
    return ClassCount(value=value, origin=origin, error=100 * abs(value - true) / true if true else None)


def effective_clusters(assignments: Labels, split: Split) -> float:
    """The number of equally large clusters that would have the entropy of the unlabelled images' clusters."""
    return _effective_count(assignments[split.visible.labels < 0])


def collapse_warning(assignments: Labels, count: int, split: Split, advice: str = "") -> dict[str, str]:
    """Returns the warning `collapsed` if the predictions crowd into a few clusters, and leave others empty.

    Right predictions of unequal classes crowd too, but as the labels do, or without leaving clusters empty.
    """
    labels, expected = split.visible.labels, min(count, split.visible.num_classes or count)
    evenness = _effective_count(labels[labels >= 0]) / max(1, len(np.unique(labels[labels >= 0])))
    filled, used = effective_clusters(assignments, split), len(np.unique(assignments[labels < 0]))
    if filled >= _COLLAPSE_SHARE * expected * evenness or used >= _USED_SHARE * expected:
        return {}
    return {"collapsed": f"The predictions fill about {filled:.0f} of {count} clusters. {advice}".strip()}


def _effective_count(groups: Labels) -> float:
    shares = np.unique(groups, return_counts=True)[1] / len(groups)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def prefixed(name: str, scores: Scores) -> dict[str, float | None]:
    return {f"{name}_{subset}": score for subset, score in scores}


def percent(correct: NDArray[Any]) -> float | None:
    return 100 * float(correct.mean()) if len(correct) else None

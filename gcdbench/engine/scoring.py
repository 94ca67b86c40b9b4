"""Clustering accuracy. The only code that compares anything with hidden labels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench import registry
from gcdbench.data.split import Split, Visible
from gcdbench.engine import hardware
from gcdbench.keys import stream_seed
from gcdbench.records import Scores
from gcdbench.registry import ComponentSpec

Labels = NDArray[np.int64]


def assign(evaluator: ComponentSpec, outputs: dict[str, Tensor], visible: Visible, seed: int) -> Labels:
    """A cluster for every image, from what training could see too."""
    built = registry.build("evaluator", evaluator)
    random = np.random.default_rng(stream_seed(seed, "clustering"))
    rows, labels = outputs[built.output], torch.tensor(visible.labels)
    device = hardware.device()
    return built.assign(rows.to(device), labels.to(device), visible.num_classes, random).cpu().numpy()


def score(assignments: Labels, split: Split) -> Scores:
    unlabelled = split.visible.labels < 0
    truth = split.truth[unlabelled]
    return accuracy(truth, assignments[unlabelled], truth < split.visible.num_known)


def accuracy(truth: Labels, clusters: Labels, is_known: NDArray[np.bool_]) -> Scores:
    """The "v2" accuracy of Vaze et al.: one Hungarian matching over all images, read off for each subset."""
    from scipy.optimize import linear_sum_assignment

    clusters, truth = (np.unique(ids, return_inverse=True)[1] for ids in (clusters, truth))
    counts = np.zeros((clusters.max() + 1, truth.max() + 1), dtype=np.int64)
    np.add.at(counts, (clusters, truth), 1)
    matched_clusters, matched_classes = linear_sum_assignment(counts, maximize=True)
    class_of = np.full(len(counts), -1)
    class_of[matched_clusters] = matched_classes
    correct = class_of[clusters] == truth
    known, novel = (
        100 * part.mean() if len(part) else None for part in (correct[is_known], correct[~is_known])
    )
    return Scores(all=100 * correct.mean(), known=known, novel=novel)


def effective_clusters(assignments: Labels) -> float:
    """How many clusters of equal size would have the same entropy."""
    shares = np.unique(assignments, return_counts=True)[1] / len(assignments)
    return float(np.exp(-(shares * np.log(shares)).sum()))

"""The evaluator of CMS."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.clustering.matching import labelled_accuracy
from gcdbench.components.clustering.mean_shift import mean_shift
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.readers import EmbeddingParams
from gcdbench.core.registry import register


class Round(NamedTuple):
    """The points after some steps of mean shift, their clusters, and the accuracy on the labelled ones."""

    points: Tensor
    assignments: Tensor
    score: float


@register("evaluator", "mean-shift-ward")
class MeanShiftWard(Evaluator):
    """Runs Ward's clustering after each step of mean shift, and keeps the best on the labelled images."""

    citation = "Choi et al., Contrastive Mean-Shift Learning for Generalized Category Discovery, CVPR 2024"
    needs_labels = True

    class Params(EmbeddingParams):
        neighbours: int = Field(8, ge=1, description="Number k of neighbours that a point moves towards.")
        strength: float = Field(
            0.5, ge=0, le=1, description="Fraction α of the way that a point moves to its neighbours' mean."
        )
        rounds: int = Field(
            20, ge=1, description="Maximum number of rounds. The first clusters the points before any shift."
        )
        patience: int = Field(
            2, ge=1, description="Number of rounds in a row without a better score after which it stops."
        )

    params: Params

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        rounds = self.rounds(F.normalize(rows, dim=1), labels, clusters)
        best = next(rounds)
        for later in rounds:
            best = later if later.score >= best.score else best
        return best.assignments

    def rounds(self, z: Tensor, labels: Tensor, clusters: int) -> Iterator[Round]:
        """Shift and cluster the unit vectors `z` round by round, until the score stops improving."""
        params = self.params
        best_score, best_round = -1.0, 0
        for index in range(params.rounds):
            z = mean_shift(z, z, params.neighbours, params.strength) if index else z
            assignments = ward_tree(z).cut(clusters)
            score = labelled_accuracy(labels, assignments)
            yield Round(z, assignments, score)
            if score > best_score:
                best_score, best_round = score, index
            elif index - best_round >= params.patience:
                return

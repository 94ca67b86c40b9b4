"""The prediction of a method that trains a classifier."""

import numpy as np
from torch import Tensor

from gcdbench.components.evaluators.base import Evaluator, probability_of
from gcdbench.core.registry import ComponentSpec, register


@register("evaluator", "classifier")
class Classifier(Evaluator):
    """Assigns each image to the class for which the method's classifier gives the largest logit."""

    citation = "Wen et al., Parametric Classification for Generalized Category Discovery, ICCV 2023"
    Params = ComponentSpec
    output = "logits"
    names_known_classes = True

    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        return rows.argmax(dim=1)

    def assign_new(self, new_rows: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        return new_rows.argmax(dim=1)

    def confidence(self, new_rows: Tensor, clusters: Tensor, rows: Tensor, assignments: Tensor) -> Tensor:
        return probability_of(new_rows, clusters)

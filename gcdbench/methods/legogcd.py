"""LegoGCD, as its authors' code computes it."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.core.registry import register
from gcdbench.methods.base import Setup, Term
from gcdbench.methods.simgcd import SimGCD

_RECIPES = {  # epsilon and delta
    "cub": (2.0, 0.7),
    "cars": (1.0, 0.85),
    "aircraft": (1.0, 0.9),
    "herbarium19": (1.0, 0.7),
    "cifar10": (1.0, 0.95),
    "cifar100": (2.0, 0.85),
    "imagenet100": (1.0, 0.8),
}


@register("method", "legogcd")
class LegoGCD(SimGCD):
    """SimGCD that sharpens confident known-class predictions and aligns the two views."""

    citation = (
        "Cao et al., Solving the Catastrophic Forgetting Problem in Generalized Category Discovery, CVPR 2024"
    )

    class Params(SimGCD.Params):
        confidence_threshold: float = Field(0.85, ge=0, le=1, description="delta; by dataset")
        local_entropy_weight: float = Field(2.0, ge=0, description="of the local entropy regulariser")
        local_entropy_temperature: float = Field(0.05, gt=0, description="of the local entropy regulariser")
        prior_scale: float = Field(0.4, ge=0, description="of the log prior that shifts its logits")
        prior_momentum: float = Field(0.999, ge=0, le=1, description="of the running class prior")

    params: Params
    prior: Tensor

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.num_known = setup.num_known
        self.register_buffer("prior", torch.full((setup.num_classes,), 1 / setup.num_classes))

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        epsilon, delta = _RECIPES.get(dataset, _RECIPES["cars"])  # the median of each
        return {"method": {"entropy_weight": epsilon, "confidence_threshold": delta}}

    def objective(self, z: Tensor, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, Term]:
        p = self.params
        student = (logits / p.student_temperature).softmax(dim=1)
        terms = super().objective(z, logits, labels, epoch) | {
            "dual_view": Term(1 - p.supervised_weight, dual_view_divergence(*student.chunk(2))),
            "local_entropy": Term(p.local_entropy_weight, self.local_entropy(logits, student, labels).mean()),
        }
        self.prior = self.prior.lerp(logits.detach().softmax(dim=1).mean(dim=0), 1 - p.prior_momentum)
        return terms

    def local_entropy(self, logits: Tensor, student: Tensor, labels: Tensor) -> Tensor:
        """For each row; 0 unless it is unlabelled and confidently of a known class."""
        p = self.params
        confidence, predicted = student.max(dim=1)
        selected = (labels < 0) & (confidence >= p.confidence_threshold) & (predicted < self.num_known)
        sharp = logits / p.local_entropy_temperature
        shifted = sharp + p.prior_scale * self.prior.log()
        return -(sharp.softmax(dim=1) * shifted.log_softmax(dim=1)).sum(dim=1) * selected


def dual_view_divergence(first: Tensor, second: Tensor) -> Tensor:
    """The paper has KL(first, second). Its scores come from this second softmax of probabilities."""
    return (first * (first.log_softmax(dim=1) - second.log_softmax(dim=1))).sum(dim=1).mean()

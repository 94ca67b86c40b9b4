"""LegoGCD: SimGCD with two more terms, against forgetting the known classes."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.core.papers import Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Setup, Term
from gcdbench.methods.simgcd import SimGCD


class _Recipe(NamedTuple):
    entropy_weight: float
    confidence_threshold: float


_RECIPES = {
    "cub": _Recipe(2.0, 0.7),
    "cars": _Recipe(1.0, 0.85),
    "aircraft": _Recipe(1.0, 0.9),
    "herbarium19": _Recipe(1.0, 0.7),
    "cifar10": _Recipe(1.0, 0.95),
    "cifar100": _Recipe(2.0, 0.85),
    "imagenet100": _Recipe(1.0, 0.8),
}


@register("method", "legogcd")
class LegoGCD(SimGCD):
    """SimGCD with two more terms, which sharpen confident known-class predictions and align the views.

    Cao et al., "Solving the Catastrophic Forgetting Problem in Generalized Category Discovery", CVPR 2024.

        loss = SimGCD's loss + (1 − λ) · dual_view + local_entropy_weight · local_entropy

    - `dual_view` is the paper's dual-views KL constraint (DKL). It makes the predictions for the two views
      of an image agree. With more than two views, it is averaged over all pairs of views.
    - `local_entropy` is the paper's local entropy regularisation (LER). It lowers the entropy of those
      unlabelled images that the classifier puts in a known class with a probability of at least δ.
    """

    title = "LegoGCD"
    protocols = frozenset({"static"})
    allows_replay = True
    citation = (
        "Cao et al., Solving the Catastrophic Forgetting Problem in Generalized Category Discovery, CVPR 2024"
    )

    class Params(SimGCD.Params):
        confidence_threshold: float = Field(
            0.85,
            ge=0,
            le=1,
            description="Probability δ from which a known-class prediction counts as confident. "
            "The default depends on the dataset.",
        )
        dual_view_weight: float = Field(
            1.0, ge=0, description="Weight of the dual-views term, within the unsupervised losses."
        )
        local_entropy_weight: float = Field(2.0, ge=0, description="Weight of the local entropy regulariser.")
        local_entropy_temperature: float = Field(
            0.05, gt=0, description="Softmax temperature of the local entropy regulariser."
        )
        prior_scale: float = Field(
            0.4,
            ge=0,
            description="Weight of the log class prior that the local entropy term adds to the logits.",
        )
        prior_momentum: float = Field(
            0.999, ge=0, le=1, description="Momentum of the class prior, a moving average of the predictions."
        )

    params: Params
    prior: Tensor
    """The moving average of the predicted class probabilities, of shape `(K,)`."""

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.num_known = setup.num_known
        self.register_buffer("prior", torch.full((setup.num_classes,), 1 / setup.num_classes))

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' ε and δ. Other datasets get those of Cars, which are the median values."""
        return {"method": _RECIPES.get(dataset, _RECIPES["cars"])._asdict()}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors give ε and δ for every benchmark."""
        return (
            Paper()
            if dataset in _RECIPES
            else Paper(unknown=["method.entropy_weight", "method.confidence_threshold"])
        )

    def objective(self, z: Tensor, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, Term]:
        """Add `dual_view` and `local_entropy` to SimGCD's terms, and then update the class prior."""
        params = self.params
        student = (logits / params.student_temperature).softmax(dim=1)
        terms = super().objective(z, logits, labels, epoch)

        pairs_of_views = itertools.combinations(losses.split_views(student), 2)
        dual_view = torch.stack([dual_view_divergence(*pair) for pair in pairs_of_views]).mean()
        local_entropy = self.local_entropy(logits, student, labels).mean()

        mean_prediction = logits.detach().softmax(dim=1).mean(dim=0)
        self.prior.lerp_(mean_prediction.to(self.prior.dtype), 1 - params.prior_momentum)
        return terms | {
            "dual_view": Term((1 - params.supervised_weight) * params.dual_view_weight, dual_view),
            "local_entropy": Term(params.local_entropy_weight, local_entropy),
        }

    def local_entropy(self, logits: Tensor, student: Tensor, labels: Tensor) -> Tensor:
        """Compute the local entropy regulariser for each row.

        Args:
            logits: The classifier's cosines, of shape `(V·B, K)`.
            student: The predicted class probabilities, of shape `(V·B, K)`.
            labels: The class of each row, or -1 if it is unlabelled, of shape `(V·B,)`.

        Returns:
            A tensor of shape `(V·B,)`. For an unlabelled row that is confidently predicted to be of a known
            class, it holds the cross-entropy between the row's sharpened prediction and the same prediction
            adjusted by the class prior. For every other row it holds 0.
        """
        params = self.params
        confidence, predicted = student.max(dim=1)
        selected = (labels < 0) & (confidence >= params.confidence_threshold) & (predicted < self.num_known)
        sharpened = logits / params.local_entropy_temperature
        adjusted = sharpened + params.prior_scale * self.prior.log()
        return -(sharpened.softmax(dim=1) * adjusted.log_softmax(dim=1)).sum(dim=1) * selected


def dual_view_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Measure how much the predictions for two views disagree.

    The paper has KL(first ‖ second). The authors' code takes a second softmax of these probabilities, and
    the published scores come from that code. The result is therefore no true divergence, and can be negative.

    Args:
        first: The class probabilities for one view of each image, of shape `(B, K)`.
        second: The class probabilities for another view, of shape `(B, K)`.

    Returns:
        The mean over the images, a scalar.
    """
    return (first * (first.log_softmax(dim=1) - second.log_softmax(dim=1))).sum(dim=1).mean()

"""DebGCD: SimGCD with a debiased classifier, guided by a detector of known classes."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components import losses
from gcdbench.components.heads import Prototypes
from gcdbench.components.network.tail import Encoded
from gcdbench.core.papers import Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Setup, Term
from gcdbench.methods.simgcd import SimGCD


class _Recipe(NamedTuple):
    entropy_weight: float
    confidence_threshold: float
    debiased_weight: float
    detector_weight: float
    trained_blocks: int


_RECIPES = {
    "cub": _Recipe(2.0, 0.65, 4.0, 0.005, 2),
    "cars": _Recipe(1.0, 0.7, 2.0, 0.005, 2),
    "aircraft": _Recipe(1.0, 0.85, 2.0, 0.01, 2),
    "cifar10": _Recipe(1.0, 0.9, 2.0, 0.01, 1),
    "cifar100": _Recipe(4.0, 0.55, 0.5, 0.001, 1),
    "imagenet100": _Recipe(1.0, 0.85, 2.0, 0.005, 1),
}


@register("method", "debgcd")
class DebGCD(SimGCD):
    """SimGCD with a second classifier that learns from hard pseudo-labels, and a detector that weights them.

    Liu and Han, "DebGCD: Debiased Learning with Distribution Guidance for Generalized Category Discovery",
    ICLR 2025.

        loss = SimGCD's loss
             + w_det · (detector_labelled + 0.1 · detector_entropy + detector_consistency)
             + w_deb · ((1 − ρ) · debiased_labelled + ρ · debiased_unlabelled)

    - The detector has a one-vs-all classifier for each known class, on an MLP of its own.
    - The debiased classifier learns from the labels, and from SimGCD's confident predictions. Each of those
      counts by the detector's certainty that the image is known, or that it is novel.

    Both heads only shape the features. SimGCD's classifier makes the prediction.
    """

    title = "DebGCD"
    protocols = frozenset({"static"})
    allows_replay = True
    citation = (
        "Liu and Han, DebGCD: Debiased Learning with Distribution Guidance for Generalized Category "
        "Discovery, ICLR 2025"
    )

    class Params(SimGCD.Params):
        detector_weight: float = Field(
            0.01,
            ge=0,
            description="Weight w_det of the detector's losses. The default depends on the dataset.",
        )
        detector_entropy_weight: float = Field(
            0.1, ge=0, description="Weight of the detector's entropy on unlabelled images, within its losses."
        )
        detector_temperature: float = Field(0.1, gt=0, description="Softmax temperature of the detector.")
        debiased_weight: float = Field(
            2.0,
            ge=0,
            description="Weight w_deb of the debiased losses. The default depends on the dataset.",
        )
        debiased_temperature: float = Field(
            0.1, gt=0, description="Softmax temperature of the debiased classifier."
        )
        pseudo_label_share: float = Field(
            0.5, ge=0, le=1, description="Share ρ of the unlabelled images in the debiased classifier's loss."
        )
        confidence_threshold: float = Field(
            0.85,
            ge=0,
            le=1,
            description="Probability δ from which a prediction becomes a pseudo-label. "
            "The default depends on the dataset.",
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.debiased = Prototypes(setup.width, setup.num_classes)
        self.detector = nn.Sequential(
            *_mlp(setup.width, *[params.hidden_width] * 4, params.projection_width),
            Prototypes(params.projection_width, 2 * setup.num_known),
        )

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings for the dataset. Other datasets get those of Aircraft."""
        method = _RECIPES.get(dataset, _RECIPES["aircraft"])._asdict()
        backbone = {"trained_blocks": method.pop("trained_blocks")}
        training = {"batch_size": 256, "lr": 0.2} if dataset == "cifar100" else {}
        return {"method": method, "backbone": backbone, "training": training}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors have no recipe for Herbarium19."""
        weights = [f"method.{name}" for name in _Recipe._fields if name != "trained_blocks"]
        return Paper() if dataset in _RECIPES else Paper(unknown=[*weights, "backbone.trained_blocks"])

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Add the terms of the detector and of the debiased classifier to SimGCD's."""
        features, labels = encoded.features, batch.labels
        logits = self.prototypes(features)
        # For each row and known class k, the probabilities of "not class k" and "class k": (V·B, 2, known).
        pairs = (self.detector(features).unflatten(1, (2, -1)) / self.params.detector_temperature).softmax(
            dim=1
        )
        certainty = (2 * pairs[:, 1].detach().amax(dim=1) - 1).abs()
        return (
            self.objective(self.projector(features), logits, labels, batch.epoch)
            | self.detector_terms(pairs, labels)
            | self.debiased_terms(self.debiased(features), logits.detach(), certainty, labels)
        )

    def detector_terms(self, pairs: Tensor, labels: Tensor) -> dict[str, Term]:
        """Train the detector on the labelled rows, and make it decisive and consistent on the others.

        Args:
            pairs: The probabilities of "not class k" and "class k", of shape `(V·B, 2, known classes)`.
            labels: The class of each row, or -1 if it is unlabelled, of shape `(V·B,)`.

        Returns:
            The detector's three terms by name.
        """
        surprise = -(pairs + 1e-8).log()
        is_own_class = labels[:, None] == torch.arange(pairs.shape[2], device=labels.device)
        own_class = (surprise[:, 1] * is_own_class).sum(dim=1)
        hardest_other_class = surprise[:, 0].masked_fill(is_own_class, 0).amax(dim=1)
        entropy = (pairs * surprise).sum(dim=1).mean(dim=1)
        disagreement = (pairs - losses.other_view(pairs)).square().sum(dim=(1, 2))

        weight, entropy_weight = self.params.detector_weight, self.params.detector_entropy_weight
        return {
            "detector_labelled": Term(
                weight, losses.mean_where(own_class + hardest_other_class, labels >= 0)
            ),
            "detector_entropy": Term(weight * entropy_weight, losses.mean_where(entropy, labels < 0)),
            "detector_consistency": Term(weight, losses.mean_where(disagreement, labels < 0)),
        }

    def debiased_terms(
        self, debiased: Tensor, logits: Tensor, certainty: Tensor, labels: Tensor
    ) -> dict[str, Term]:
        """Train the debiased classifier on hard targets.

        Args:
            debiased: The debiased classifier's cosines, of shape `(V·B, K)`.
            logits: The cosines of SimGCD's classifier, which give the pseudo-labels, of shape `(V·B, K)`.
            certainty: The weight of each row's pseudo-label, from 0 to 1, of shape `(V·B,)`.
            labels: The class of each row, or -1 if it is unlabelled, of shape `(V·B,)`.

        Returns:
            The debiased classifier's two terms by name.
        """
        params = self.params
        labelled = losses.labelled_cross_entropy(debiased, labels, params.debiased_temperature)
        confidence, pseudo_labels = (logits / params.student_temperature).softmax(dim=1).max(dim=1)
        per_row = F.cross_entropy(debiased / params.debiased_temperature, pseudo_labels, reduction="none")
        # The mean is over all unlabelled rows, and not only over the confident ones.
        unlabelled = losses.mean_where(
            per_row * certainty * (confidence >= params.confidence_threshold), labels < 0
        )
        return {
            "debiased_labelled": Term(params.debiased_weight * (1 - params.pseudo_label_share), labelled),
            "debiased_unlabelled": Term(params.debiased_weight * params.pseudo_label_share, unlabelled),
        }


def _mlp(*widths: int) -> list[nn.Module]:
    """Build linear layers with GELU between them, initialised like those of the projection MLP."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.normal_(linear.weight, std=0.02)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.GELU()]
    return layers[:-1]

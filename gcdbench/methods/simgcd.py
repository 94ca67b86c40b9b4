"""SimGCD: a classifier over known and novel classes, trained by self-distillation."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.heads import Prototypes, projection_mlp
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.core.papers import BENCHMARKS, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Method, Setup, Term
from gcdbench.methods.params import ContrastiveParams

_PUBLISHED_ENTROPY_WEIGHTS = {"cub": 2.0, "cifar100": 4.0}  # The other benchmarks use 1.


@register("method", "simgcd")
class SimGCD(Method):
    """Contrastive learning with a prototype classifier that is trained by self-distillation.

    Wen et al., "Parametric Classification for Generalized Category Discovery", ICCV 2023.

    The model has two heads. A projection MLP feeds the contrastive losses. A classifier has one prototype
    for each of the `K` classes, and its logits are the cosines between the features and the prototypes.

        loss = (1 − λ) · (nce + distillation + ε · entropy) + λ · (supcon + classification)

    - `nce` and `supcon` are the unsupervised and the supervised contrastive loss, as in GCD.
    - `distillation` trains the prediction for one view (the student) to match a sharpened prediction for
      the other view (the teacher). Both come from the same network.
    - `entropy` is the mean-entropy regulariser, which keeps all classes in use.
    - `classification` is the cross-entropy on the labelled images.

    An image is assigned to the class with the largest logit. To add or replace a term, override `objective`.
    """

    title = "SimGCD"
    allows_replay = True
    citation = "Wen et al., Parametric Classification for Generalized Category Discovery, ICCV 2023"
    outputs = frozenset({"features", "logits"})
    default_evaluator = "classifier"
    protocols = frozenset({"static", "continual"})

    class Params(ContrastiveParams):
        entropy_weight: float = Field(
            1.0,
            ge=0,
            description="Weight ε of the mean-entropy regulariser. The default depends on the dataset.",
        )
        nce_temperature: float = Field(
            1.0, gt=0, description="Temperature of the unsupervised contrastive loss (InfoNCE)."
        )
        student_temperature: float = Field(0.1, gt=0, description="Softmax temperature of the classifier.")
        teacher_temperature_start: float = Field(
            0.07, gt=0, description="Temperature of the self-distillation targets in the first epoch."
        )
        teacher_temperature_end: float = Field(
            0.04, gt=0, description="Temperature of the self-distillation targets after the warm-up."
        )
        teacher_warmup: float = Field(
            0.15,
            ge=0,
            le=1,
            description="Fraction of the epochs over which the teacher's temperature moves from its start "
            "to its end. The authors use 30 of 200 epochs.",
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.projector = projection_mlp(setup.width, params.hidden_width, params.projection_width)
        self.prototypes = Prototypes(setup.width, setup.num_classes)
        self.warmup_epochs = round(params.teacher_warmup * setup.epochs)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' entropy weight for the dataset."""
        return {"method": {"entropy_weight": _PUBLISHED_ENTROPY_WEIGHTS.get(dataset, 1.0)}}

    @classmethod
    def continual_recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the settings of Happy's stage 0, which is SimGCD. Its teacher warms up for 30 epochs too."""
        own = {"entropy_weight": 2.0 if dataset == "cub" else 1.0, "teacher_warmup": 0.3}
        return {**super().continual_recipe(dataset), "method": own}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors give ε for every benchmark."""
        return Paper() if dataset in BENCHMARKS else Paper(unknown=["method.entropy_weight"])

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Apply both heads to the features, and pass their outputs to `objective`."""
        features = encoded.features
        return self.objective(self.projector(features), self.prototypes(features), batch.labels, batch.epoch)

    def objective(self, z: Tensor, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, Term]:
        """Compute the loss terms from the outputs of the two heads.

        Args:
            z: The projection MLP's output, not yet normalised, of shape `(V·B, projection_width)`.
            logits: The cosines between the features and the prototypes, of shape `(V·B, K)`.
            labels: The class of each row, or -1 if it is unlabelled, of shape `(V·B,)`.
            epoch: The current epoch, counted from 0.

        Returns:
            Each term of the loss with its weight, by name.
        """
        params = self.params
        nce = losses.info_nce(z, params.nce_temperature)
        distillation = losses.self_distillation(
            logits, params.student_temperature, self.teacher_temperature(epoch)
        )
        entropy = losses.entropy_deficit(logits, params.student_temperature)
        supcon = losses.supcon(z, labels, params.supcon_temperature)
        classification = losses.labelled_cross_entropy(logits, labels, params.student_temperature)

        unsupervised_weight = 1 - params.supervised_weight
        return {
            "nce": Term(unsupervised_weight, nce),
            "distillation": Term(unsupervised_weight, distillation),
            "entropy": Term(unsupervised_weight * params.entropy_weight, entropy),
            "supcon": Term(params.supervised_weight, supcon),
            "classification": Term(params.supervised_weight, classification),
        }

    def teacher_temperature(self, epoch: int) -> float:
        """Return the teacher's temperature, which changes linearly during the warm-up and then stays.

        Args:
            epoch: The current epoch, counted from 0.

        Returns:
            The softmax temperature of the self-distillation targets.
        """
        start, end = self.params.teacher_temperature_start, self.params.teacher_temperature_end
        if epoch >= self.warmup_epochs:
            return end
        return start + (end - start) * epoch / max(1, self.warmup_epochs - 1)

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        """Return the backbone's `features` and the classifier's `logits`."""
        return {"features": encoded.features, "logits": self.prototypes(encoded.features)}

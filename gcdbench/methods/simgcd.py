"""SimGCD, as its authors' code computes it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.heads import Prototypes, projection_mlp
from gcdbench.components.network.encoder import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Method, Setup, Term
from gcdbench.methods.params import ContrastiveParams

_PUBLISHED_ENTROPY_WEIGHTS = {"cub": 2.0, "cifar100": 4.0}  # 1 on the other benchmarks


@register("method", "simgcd")
class SimGCD(Method):
    """Contrastive learning with a prototype classifier, self-distilled and kept balanced by entropy."""

    citation = "Wen et al., Parametric Classification for Generalized Category Discovery, ICCV 2023"
    outputs = frozenset({"features", "logits"})
    default_evaluator = "classifier"

    class Params(ContrastiveParams):
        entropy_weight: float = Field(1.0, ge=0, description="epsilon; by dataset")
        nce_temperature: float = Field(1.0, gt=0, description="of the unsupervised contrastive loss")
        student_temperature: float = Field(0.1, gt=0, description="of the classifier")
        teacher_temperature_start: float = Field(0.07, gt=0, description="at the first epoch")
        teacher_temperature_end: float = Field(0.04, gt=0, description="after the warm-up")
        teacher_warmup: float = Field(0.15, ge=0, le=1, description="share of the epochs; 30 of 200")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.projector = projection_mlp(setup.width, params.hidden_width, params.projection_width)
        self.prototypes = Prototypes(setup.width, setup.num_classes)
        self.warmup_epochs = round(params.teacher_warmup * setup.epochs)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        return {"method": {"entropy_weight": _PUBLISHED_ENTROPY_WEIGHTS.get(dataset, 1.0)}}

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        f = encoded.features
        return self.objective(self.projector(f), self.prototypes(f), batch.labels, batch.epoch)

    def objective(self, z: Tensor, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, Term]:
        p = self.params
        supervised, unsupervised = p.supervised_weight, 1 - p.supervised_weight
        student, teacher = p.student_temperature, self.teacher_temperature(epoch)
        return {
            "nce": Term(unsupervised, losses.info_nce(z, p.nce_temperature)),
            "distillation": Term(unsupervised, losses.self_distillation(logits, student, teacher)),
            "entropy": Term(unsupervised * p.entropy_weight, losses.entropy_deficit(logits, student)),
            "supcon": Term(supervised, losses.supcon(z, labels, p.supcon_temperature)),
            "classification": Term(supervised, losses.labelled_cross_entropy(logits, labels, student)),
        }

    def teacher_temperature(self, epoch: int) -> float:
        start, end = self.params.teacher_temperature_start, self.params.teacher_temperature_end
        if epoch >= self.warmup_epochs:
            return end
        return start + (end - start) * epoch / max(1, self.warmup_epochs - 1)

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        return {"features": encoded.features, "logits": self.prototypes(encoded.features)}

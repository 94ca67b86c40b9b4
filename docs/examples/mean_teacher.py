from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from gcdbench import losses
from gcdbench.extend import Batch, Encoded, Encoder, Field, Inputs, Setup, SimGCD, Term, register


@register("method", "mean-teacher")
class MeanTeacher(SimGCD):
    """SimGCD whose features follow those of a moving average of itself, which can be evaluated too."""

    citation = "Tarvainen and Valpola, Mean Teachers Are Better Role Models, NeurIPS 2017"
    outputs = frozenset({"features", "logits", "teacher"})  # evaluator: {name: kmeans, embedding: teacher}

    class Params(SimGCD.Params):
        teacher_momentum: float = Field(0.99, ge=0, le=1, description="Momentum of the moving average.")
        consistency_weight: float = Field(1.0, ge=0, description="Weight of the agreement with the teacher.")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.teacher = setup.encoder.gradient_free_copy()

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        targets = losses.other_view(self.teacher(batch.inputs).features)
        distance = 1 - F.cosine_similarity(encoded.features, targets).mean()
        return {**super().loss(encoded, batch), "consistency": Term(self.params.consistency_weight, distance)}

    def after_step(self, encoder: Encoder) -> None:
        self.teacher.follow(encoder, self.params.teacher_momentum)

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        return {**super().predict(encoded, inputs), "teacher": self.teacher(inputs).features}

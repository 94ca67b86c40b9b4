from collections.abc import Mapping

from torch import Tensor

from gcdbench import losses
from gcdbench.extend import (
    Batch,
    ComponentSpec,
    Encoded,
    Field,
    Inputs,
    Method,
    Prototypes,
    Setup,
    Term,
    register,
)


@register("method", "new-component")
class NewComponent(Method):
    """A classifier that learns from the labels, and from agreeing with itself across two views."""

    # To change one part of a published method, extend that one instead, such as gcdbench.extend.SimGCD.
    outputs = frozenset({"features", "logits"})  # the keys of predict()
    default_evaluator = "classifier"

    # Each parameter is a config key and can be a grid axis, as method.temperature.
    class Params(ComponentSpec):
        temperature: float = Field(0.1, gt=0, description="Softmax temperature of the classifier.")
        entropy_weight: float = Field(
            2.0, ge=0, description="Weight of the term that keeps all classes in use."
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        # Modules, parameters and buffers are trained, saved and moved to the GPU for you.
        self.prototypes = Prototypes(setup.width, setup.num_classes)

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        # Rows are the first view of every image, then the second. An unlabelled row's label is -1.
        logits, temperature = self.prototypes(encoded.features), self.params.temperature
        return {
            "classification": Term(0.35, losses.labelled_cross_entropy(logits, batch.labels, temperature)),
            "agreement": Term(0.65, losses.self_distillation(logits, temperature, temperature / 2)),
            "entropy": Term(self.params.entropy_weight, losses.entropy_deficit(logits, temperature)),
        }

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        return {"features": encoded.features, "logits": self.prototypes(encoded.features)}

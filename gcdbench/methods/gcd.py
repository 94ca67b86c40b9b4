"""GCD, as its authors' code computes it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from gcdbench.components import losses
from gcdbench.components.network.tail import Encoded
from gcdbench.components.wide_head import WideHead
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Method, Setup, Term
from gcdbench.methods.params import WideHeadParams


@register("method", "gcd")
class GCD(Method):
    """Unsupervised and supervised contrastive learning, then semi-supervised k-means."""

    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"
    uses_class_count = False
    default_evaluator = "ss-kmeans"

    class Params(WideHeadParams):
        nce_temperature: float = Field(1.0, gt=0, description="of the unsupervised contrastive loss")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        return {"training": {"decay_biases_and_norms": True}, "evaluator": {"restarts": 100}}

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        p = self.params
        (similarity,) = self.head.dot_products(encoded.features)
        same_image = losses.image_numbers(similarity)
        return {
            "nce": Term(
                1 - p.supervised_weight, losses.contrastive(similarity / p.nce_temperature, same_image)
            ),
            "supcon": Term(
                p.supervised_weight, losses.contrastive(similarity / p.supcon_temperature, batch.labels)
            ),
        }

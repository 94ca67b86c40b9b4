"""GCD: contrastive learning, followed by semi-supervised k-means."""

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
    """Unsupervised and supervised contrastive learning, followed by semi-supervised k-means.

    Vaze et al., "Generalized Category Discovery", CVPR 2022.

    A DINO head maps the features to unit vectors, and both losses compare those by their dot product:

        loss = (1 − λ) · nce + λ · supcon

    - `nce` is InfoNCE over all images. It pulls the views of an image together.
    - `supcon` is the supervised contrastive loss over the labelled images. It pulls a class together.

    The head is discarded after training, and the evaluator clusters the backbone's features.
    """

    title = "GCD"
    allows_replay = True
    citation = "Vaze et al., Generalized Category Discovery, CVPR 2022"
    uses_class_count = False
    default_evaluator = "ss-kmeans"

    class Params(WideHeadParams):
        nce_temperature: float = Field(
            1.0, gt=0, description="Temperature of the unsupervised contrastive loss (InfoNCE)."
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings, which are the same for every dataset."""
        return {"training": {"decay_biases_and_norms": True}}

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute the terms `nce` and `supcon`."""
        params = self.params
        (similarity,) = self.head.dot_products(encoded.features)  # (V·B, V·B)
        nce = losses.contrastive(similarity / params.nce_temperature, losses.image_numbers(similarity))
        supcon = losses.contrastive(similarity / params.supcon_temperature, batch.labels)
        return {
            "nce": Term(1 - params.supervised_weight, nce),
            "supcon": Term(params.supervised_weight, supcon),
        }

"""CMS, as its authors' code computes it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.clustering.mean_shift import mean_shift
from gcdbench.components.network.encoder import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.wide_head import WideHead
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Epoch, Method, Setup, Term
from gcdbench.methods.params import WideHeadParams

_FINE_GRAINED = ("cub", "cars", "aircraft", "herbarium19")


@register("method", "cms")
class CMS(Method):
    """Contrastive learning on embeddings moved towards their neighbours, then mean shift and Ward."""

    citation = "Choi et al., Contrastive Mean-Shift Learning for Generalized Category Discovery, CVPR 2024"
    uses_class_count = False
    outputs = frozenset({"features", "projections"})
    default_evaluator = "mean-shift-ward"

    class Params(WideHeadParams):
        output_width: int = Field(768, ge=1, description="D: of the unit-row layer after the projector")
        temperature: float = Field(0.3, gt=0, description="tau, of the mean-shift loss; by dataset")
        neighbours: int = Field(8, ge=1, description="k")
        strength: float = Field(0.5, ge=0, le=1, description="alpha: the neighbours' share of a moved point")

    params: Params
    bank: Tensor

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)
        self.register_buffer("bank", None, persistent=False)  # rebuilt every epoch

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        lr, final_fraction, tau = (0.05, 5e-3, 0.25) if dataset in _FINE_GRAINED else (0.01, 1e-3, 0.3)
        return {
            "method": {"temperature": tau},
            "training": {"lr": lr, "final_lr_fraction": final_fraction, "decay_biases_and_norms": True},
            "evaluator": {"embedding": "projections"},
            "estimator": {"name": "cms", "embedding": "projections"},
        }

    def before_epoch(self, epoch: Epoch) -> None:
        self.bank = epoch.embed_views(2)["projections"]

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        p, z = self.params, self.head(encoded.features)
        v = mean_shift(z, self.bank, p.neighbours, p.strength)
        return {
            "mean_shift": Term(1 - p.supervised_weight, losses.decoupled_nce(v, p.temperature)),
            "supcon": Term(p.supervised_weight, losses.supcon(z, batch.labels, p.supcon_temperature)),
        }

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        return {"features": encoded.features, "projections": self.head(encoded.features)}

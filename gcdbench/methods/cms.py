"""CMS: contrastive mean-shift learning."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.clustering.mean_shift import mean_shift
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.wide_head import WideHead
from gcdbench.core.papers import BENCHMARKS, FINE_GRAINED, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Epoch, Method, Setup, Term
from gcdbench.methods.params import WideHeadParams


@register("method", "cms")
class CMS(Method):
    """Contrastive learning on embeddings that are shifted towards their nearest neighbours.

    Choi et al., "Contrastive Mean-Shift Learning for Generalized Category Discovery", CVPR 2024.

    A DINO head maps the features to unit vectors, the embeddings. Before each epoch, the embeddings of two
    augmented views of every training image are stored in a memory bank. In a training step, each embedding
    takes one step of mean shift, towards the mean of its `k` nearest neighbours in that bank.

        loss = (1 − λ) · mean_shift + λ · supcon

    - `mean_shift` is InfoNCE on the shifted embeddings, without the positive in the denominator.
    - `supcon` is the supervised contrastive loss on the embeddings before the shift.

    The head is kept after training. The default evaluator applies mean shift and Ward's clustering to the
    embeddings, which the method outputs as `projections`.
    """

    title = "CMS"
    allows_replay = True
    citation = "Choi et al., Contrastive Mean-Shift Learning for Generalized Category Discovery, CVPR 2024"
    uses_class_count = False
    outputs = frozenset({"features", "projections"})
    default_evaluator = "mean-shift-ward"

    class Params(WideHeadParams):
        output_width: int = Field(768, ge=1, description="Output size D of the weight-normalised DINO head.")
        temperature: float = Field(
            0.3, gt=0, description="Temperature τ of the mean-shift loss. The default depends on the dataset."
        )
        neighbours: int = Field(
            8, ge=1, description="Number k of neighbours that an embedding moves towards."
        )
        strength: float = Field(
            0.5,
            ge=0,
            le=1,
            description="Fraction α of the way that an embedding moves to its neighbours' mean.",
        )

    params: Params
    bank: Tensor
    """The memory bank: the embeddings of two views of all `N` training images, of shape `(2·N, D)`."""

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)
        # The bank is rebuilt before every epoch, so checkpoints leave it out.
        self.register_buffer("bank", None, persistent=False)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings for fine-grained benchmarks, or else those for generic ones."""
        if dataset in (*FINE_GRAINED, "herbarium19"):
            lr, final_lr_fraction, temperature = 0.05, 5e-3, 0.25
        else:
            lr, final_lr_fraction, temperature = 0.01, 1e-3, 0.3
        return {
            "method": {"temperature": temperature},
            "training": {"lr": lr, "final_lr_fraction": final_lr_fraction, "decay_biases_and_norms": True},
            "evaluator": {"embedding": "projections"},
            "estimator": {"name": "cms", "embedding": "projections"},
        }

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors have no recipe for CIFAR-10."""
        keys = ("method.temperature", "training.lr", "training.final_lr_fraction")
        return Paper() if dataset in BENCHMARKS and dataset != "cifar10" else Paper(unknown=keys)

    def before_epoch(self, epoch: Epoch) -> None:
        """Fill the memory bank from two fresh augmented views of every image."""
        self.bank = epoch.embed_views(2)["projections"]

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute the terms `mean_shift` and `supcon`."""
        params = self.params
        embeddings = self.head(encoded.features)  # (V·B, D)
        shifted = mean_shift(embeddings, self.bank, params.neighbours, params.strength)
        nce = losses.decoupled_nce(shifted, params.temperature)
        supcon = losses.supcon(embeddings, batch.labels, params.supcon_temperature)
        return {
            "mean_shift": Term(1 - params.supervised_weight, nce),
            "supcon": Term(params.supervised_weight, supcon),
        }

    def predict(self, encoded: Encoded, inputs: Inputs) -> Mapping[str, Tensor]:
        """Return the backbone's `features`, and the head's embeddings as `projections`."""
        return {"features": encoded.features, "projections": self.head(encoded.features)}

"""EAGC: coordinates the gradients that labelled and unlabelled images send into the backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components import losses
from gcdbench.components.addons.base import Addon
from gcdbench.components.addons.eagc.reference import REFERENCE_LR, Reference, ReferenceParams
from gcdbench.components.hooks import Batch, Setup, Term
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.components.upstream import Upstream
from gcdbench.core.papers import BENCHMARKS, DINOV2_BASE, FINE_GRAINED, ON_LEAKY_SELEX, Paper
from gcdbench.core.registry import register

_HEAD_LR_SCALE = 10.0
_PUBLISHED_HOSTS = ("simgcd", "legogcd", "sptnet", "selex")


@register("addon", "eagc")
class EAGC(Addon):
    """Anchors labelled features to a supervised model, and steers the others away from the known classes.

    Zheng et al., CVPR 2026, arXiv 2604.14176.

    A reference model is first trained on the labelled images. The conceptor C of its features is a soft
    projection onto the subspace of the known classes, and a row's energy is the share of it in that subspace.
    The gradient G of each row's features f then changes before it enters the backbone:

        labelled:    G ← G + anchor_weight · (f − the reference's f) / (labelled rows · D)
        unlabelled:  G ← G − projection_weight · clamp(1 − energy / mean labelled energy, 0, 1) · C G

    The first line is the gradient of the loss term `anchor`. The authors also start from the reference model,
    put a neck before the heads and train those faster. Each of the three is a setting here.
    """

    title = "EAGC"
    allows_replay = True
    citation = "Zheng et al., EAGC, CVPR 2026, arXiv 2604.14176"

    class Params(ReferenceParams):
        anchor_weight: float = Field(
            0.7, ge=0, description="Weight of the pull of labelled features towards the reference model's."
        )
        projection_weight: float = Field(
            0.5,
            ge=0,
            description="How much of an unlabelled row's gradient in the known classes' subspace is removed, "
            "at most. The default depends on the dataset, the backbone and the method.",
        )
        aperture: float = Field(
            2.0, gt=0, description="Aperture of the conceptor. A larger one counts more directions as known."
        )
        energy_momentum: float = Field(
            0.95, ge=0, le=1, description="Momentum of the moving average of the labelled rows' energy."
        )
        neck: bool = Field(
            True, description="Whether a linear layer with ReLU stands before the method's heads."
        )
        neck_hidden_width: int = Field(
            0,
            ge=0,
            description="Size of the neck's hidden layer, or 0 for none. The default depends on the method.",
        )
        head_lr_scale: float = Field(
            _HEAD_LR_SCALE,
            ge=0,
            description="Multiplies the learning rate of the neck and the heads, on top of "
            "training.head_lr_scale. The default is 10 times training.backbone_lr_scale, but at least 1.",
        )

    params: Params
    conceptor: Tensor
    """The soft projection C onto the known classes' subspace, `(D, D)`."""
    mean_energy: Tensor
    """The moving average of the labelled rows' energy, a scalar."""

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head_lr_scale = params.head_lr_scale
        self.neck = nn.Sequential()
        if params.neck:
            width, hidden = setup.width, params.neck_hidden_width
            for sizes in [(width, hidden), (hidden, width)] if hidden else [(width, width)]:
                self.neck.extend([nn.Linear(*sizes), nn.ReLU()])

        reference: Any = setup.upstream(Reference.kind)
        self.reference = reference.tail
        correlation = reference.correlation.double()
        identity = torch.eye(setup.width, device=correlation.device)
        conceptor = torch.linalg.solve(correlation + identity / params.aperture**2, correlation).float()
        self.register_buffer("conceptor", conceptor.contiguous())
        # The mean of uᵀCu over unit vectors u is the inner product of C and the mean of uuᵀ.
        self.register_buffer("mean_energy", (conceptor * reference.unit_correlation).sum())

    @classmethod
    def defaults(cls, dataset: str, backbone: str, method: str) -> Mapping[str, Any]:
        """Gives the authors' settings where they differ from the usual ones. CIFAR-10 gets CIFAR-100's."""
        is_cifar, settings = dataset in ("cifar10", "cifar100"), dict[str, Any]()
        if is_cifar:
            settings["reference_epochs"] = 3
        if is_cifar or dataset == "imagenet100":
            settings["reference_batch_size"] = 128
        if method == "simgcd" and dataset in ("cars", "aircraft") and backbone.startswith("dino-"):
            settings["projection_weight"] = 3.0
        if method == "selex" and not is_cifar:
            settings["neck_hidden_width"] = 2048
        if method == "sptnet":  # It only keeps the neck of its parent, which is a run of SimGCD with EAGC.
            settings |= {"anchor_weight": 0.0, "projection_weight": 0.0, "head_lr_scale": 1.0}
        return settings

    @classmethod
    def defaults_at_rate(cls, backbone_lr_scale: float) -> Mapping[str, Any]:
        """Keeps the authors' ratios to the backbone's rate, but never slows the method's heads down."""
        return {
            "reference_lr": round(REFERENCE_LR * backbone_lr_scale, 12),
            "head_lr_scale": max(1.0, round(_HEAD_LR_SCALE * backbone_lr_scale, 12)),
        }

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """Gives the settings that the authors change in the method itself."""
        if method not in _PUBLISHED_HOSTS or dataset not in BENCHMARKS or dataset == "cifar10":
            keys = ("anchor_weight", "projection_weight", "reference_epochs", "reference_batch_size")
            return Paper(unknown=[f"addons.eagc.{key}" for key in keys])
        changes = {
            "simgcd": {"entropy_weight": 2.0 if dataset == "cifar100" else 1.0},
            "legogcd": {"dual_view_weight": 0.0},
            "sptnet": {"frame": 30 / 224},  # On CIFAR-100 too, where SPTNet itself has no frame.
        }
        is_tuned_for_dinov2 = method in ("simgcd", "selex") and dataset in FINE_GRAINED
        return Paper(
            {"method": changes.get(method, {})},
            obstacle=ON_LEAKY_SELEX if method == "selex" else "",
            covers_backbone=is_tuned_for_dinov2 and backbone in DINOV2_BASE,
        )

    @classmethod
    def upstream(cls, params: Params, reads: frozenset[str]) -> Sequence[Upstream]:
        """Declares the reference model."""
        return [Reference(params)]

    def change_features(self, features: Tensor) -> Tensor:
        """Applies the neck."""
        return self.neck(features)

    def loss(self, encoded: Encoded, outputs: Mapping[str, Tensor], batch: Batch) -> Mapping[str, Term]:
        """Updates the mean energy, and computes the term `anchor`."""
        labelled = batch.labels >= 0
        with torch.no_grad():
            anchors = self.reference(encoded.tokens).features
            in_batch = losses.mean_where(self.energy(encoded.features), labelled)
            self.mean_energy.lerp_(in_batch, (1 - self.params.energy_momentum) * labelled.any())
        squared_error = (encoded.features.float() - anchors).square().mean(dim=1)
        return {"anchor": Term(self.params.anchor_weight, losses.mean_where(squared_error, labelled) / 2)}

    @full_precision
    def change_gradient(self, gradient: Tensor, features: Tensor, batch: Batch) -> Tensor:
        """Damps each unlabelled row's gradient in the known subspace, the more the row looks novel."""
        novelty = (1 - self.energy(features) / (self.mean_energy + 1e-6)).clamp(0, 1)
        weights = self.params.projection_weight * novelty * (batch.labels < 0)
        return gradient - weights[:, None] * (gradient @ self.conceptor)

    @full_precision
    def energy(self, features: Tensor) -> Tensor:
        """Measures how much of each row of `(N, D)` lies in the known subspace, from 0 to 1, as `(N,)`."""
        unit = F.normalize(features, dim=1)
        return ((unit @ self.conceptor) * unit).sum(dim=1).clamp(0, 1)

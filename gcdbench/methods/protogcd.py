"""ProtoGCD: SimGCD with ever harder targets, and with prototypes that repel one another."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.core.errors import InputError
from gcdbench.core.papers import GENERIC, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Setup, Term
from gcdbench.methods.simgcd import SimGCD


@register("method", "protogcd")
class ProtoGCD(SimGCD):
    """SimGCD whose most confident targets become one-hot, and whose prototypes are pushed apart.

    Ma et al., "ProtoGCD: Unified and Unbiased Prototype Learning for Generalized Category Discovery",
    TPAMI 2025.

        loss = (1 − λ) · (nce + distillation + ε · entropy + β · separation) + λ · (supcon + classification)

    - `distillation` is the paper's dual-level adaptive pseudo-labelling. The rows in which the teacher is
      most confident get one-hot targets, and their share grows during training. The others keep soft ones.
    - `separation` lowers the cosines between the prototypes.

    The other terms and the prediction are SimGCD's.
    """

    title = "ProtoGCD"
    protocols = frozenset({"static"})
    allows_replay = True
    citation = (
        "Ma et al., ProtoGCD: Unified and Unbiased Prototype Learning for Generalized Category Discovery, "
        "TPAMI 2025"
    )

    class Params(SimGCD.Params):
        teacher_temperature_start: float = Field(
            0.05, gt=0, description="Temperature of the self-distillation targets in the first epoch."
        )
        teacher_temperature_end: float = Field(
            0.05, gt=0, description="Temperature of the self-distillation targets after the warm-up."
        )
        separation_weight: float = Field(
            0.05,
            ge=0,
            description="Weight β of the loss that pushes the prototypes apart. "
            "The default depends on the dataset.",
        )
        hard_share_start: float = Field(
            0.0, ge=0, le=1, description="Share of the rows that get one-hot targets in the first epoch."
        )
        hard_share_end: float = Field(
            1.0, ge=0, le=1, description="Share of the rows that get one-hot targets after the ramp."
        )
        hard_share_ramp: float = Field(
            0.5,
            ge=0,
            le=1,
            description="Fraction of the epochs over which that share moves from its start to its end. "
            "The authors use 100 of 200 epochs.",
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        if setup.num_classes < 2:
            raise InputError("num_classes: 'protogcd' compares classes, so it needs at least 2.")
        self.ramp_epochs = round(params.hard_share_ramp * setup.epochs)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings for CIFAR-100 on the generic datasets, and for CUB on all others."""
        return {"method": {"entropy_weight": 2.0, "separation_weight": 0.1 if dataset in GENERIC else 0.05}}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors give recipes for two benchmarks."""
        keys = ("method.entropy_weight", "method.separation_weight")
        return Paper() if dataset in ("cub", "cifar100") else Paper(unknown=keys)

    def objective(self, z: Tensor, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, Term]:
        """Replace SimGCD's `distillation`, and add `separation`."""
        params, targets = self.params, self.targets(logits.detach(), epoch)
        other_views = (targets.sum(dim=0) - targets) / (len(targets) - 1)
        distillation = F.cross_entropy(logits / params.student_temperature, other_views.flatten(0, 1))
        unsupervised_weight = 1 - params.supervised_weight
        return super().objective(z, logits, labels, epoch) | {
            "distillation": Term(unsupervised_weight, distillation),
            "separation": Term(unsupervised_weight * params.separation_weight, self.separation()),
        }

    def targets(self, logits: Tensor, epoch: int) -> Tensor:
        """Compute the teacher's targets.

        Each view is ranked separately. Labelled rows take part too, and their labels are not used.

        Args:
            logits: The classifier's cosines, of shape `(V·B, K)`.
            epoch: The current epoch, counted from 0.

        Returns:
            A one-hot or soft distribution for each view of each image, of shape `(V, B, K)`.
        """
        soft = (logits / self.teacher_temperature(epoch)).softmax(dim=1).unflatten(0, (len(self.views), -1))
        best, classes = soft.topk(2, dim=2)
        hard = torch.zeros_like(soft).scatter(2, classes[..., :1], 1.0)
        margin = best[..., 0] / (best[..., 1] + 1e-6)
        rank = margin.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        is_hard = rank < int(soft.shape[1] * self.hard_share(epoch))
        return torch.where(is_hard[..., None], hard, soft)

    def hard_share(self, epoch: int) -> float:
        """Return the share of one-hot targets, which changes linearly during the ramp.

        Args:
            epoch: The current epoch, counted from 0.

        Returns:
            A number from 0 to 1.
        """
        start, end = self.params.hard_share_start, self.params.hard_share_end
        if epoch >= self.ramp_epochs:
            return end
        return start + (end - start) * epoch / max(1, self.ramp_epochs - 1)

    def separation(self) -> Tensor:
        """Compute the loss that pushes the prototypes apart.

        Returns:
            The mean over the prototypes of a soft maximum of their cosines to the others.
        """
        temperature, cosines = self.params.student_temperature, self.prototypes(self.prototypes.weight)
        itself = torch.eye(len(cosines), dtype=torch.bool, device=cosines.device)
        log_sums = (cosines / temperature).masked_fill(itself, -torch.inf).logsumexp(dim=1)
        # The authors' code scales the term like this. At their temperature the factor is 1.
        return temperature / 0.1 * (log_sums.mean() - math.log(len(cosines) - 1))

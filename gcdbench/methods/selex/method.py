"""SelEx, as its authors' corrected code computes it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.clustering.semi_supervised import balanced_lloyd, best_of
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.components.wide_head import WideHead
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Epoch, Method, Setup, Term
from gcdbench.methods.params import WideHeadParams
from gcdbench.methods.selex import hierarchy

_RECIPES = {  # alpha, tau, trained blocks and epochs
    "cub": (0.75, 0.25, 2, 50),
    **dict.fromkeys(("cars", "aircraft", "herbarium19"), (0.75, 0.5, 3, 50)),
    **dict.fromkeys(("cifar10", "cifar100", "imagenet100"), (0.5, 0.15, 2, 20)),
}
_PUBLISHED_EPOCHS_A_LEVEL = 10


@register("method", "selex")
class SelEx(Method):
    """Contrastive learning on a hierarchy of pseudo-labels. The corrected form, without the label leak."""

    citation = (
        "Rastegar et al., SelEx: Self-Expertise in Fine-Grained Generalized Category Discovery, ECCV 2024"
    )
    default_evaluator = "balanced-ss-kmeans"

    class Params(WideHeadParams):
        smoothing: float = Field(0.75, ge=0, le=1, description="alpha; by dataset")
        temperature: float = Field(0.25, gt=0, description="tau, of the unsupervised loss; by dataset")
        level_interval: float = Field(
            0.2, ge=0.01, le=1, description="share of the epochs after which the next level joins; 10 of 50"
        )
        balance: bool = Field(
            True, description="limit the clusters' sizes at first; off for long-tailed data"
        )
        kmeans_iterations: int = Field(10, ge=1, description="in each phase of the pseudo-labels' k-means")

    params: Params
    pseudo_labels: Tensor
    radii: Tensor

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)
        self.known, self.classes, self.epochs = setup.num_known, setup.num_classes, setup.epochs
        scheduled_levels = math.ceil(round(1 / params.level_interval, 6))
        coarser_levels = list(hierarchy.group_counts(self.known, self.classes - self.known))
        self.groups = coarser_levels[: scheduled_levels - 1]
        self.slices = [max(1, params.output_width // 2 ** (i + 1)) for i in range(1 + len(self.groups))]
        for rebuilt_every_epoch in ("pseudo_labels", "radii"):
            self.register_buffer(rebuilt_every_epoch, None, persistent=False)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        alpha, tau, blocks, epochs = _RECIPES.get(dataset, _RECIPES["cub"])
        balance = {"balance": dataset != "herbarium19"}
        interval = _PUBLISHED_EPOCHS_A_LEVEL / epochs
        return {
            "method": {"smoothing": alpha, "temperature": tau, "level_interval": interval} | balance,
            "backbone": {"trained_blocks": blocks},
            "training": {"epochs": epochs, "weight_decay": 1e-4, "decay_biases_and_norms": True},
            "evaluator": balance,
        }

    def sampling_weights(self, labelled: Tensor) -> Tensor:
        return torch.where(labelled, 1.0, labelled.sum() / len(labelled))

    def active_levels(self, epoch: int) -> int:
        return min(len(self.slices), 1 + int(round(epoch / (self.params.level_interval * self.epochs), 6)))

    def before_epoch(self, epoch: Epoch) -> None:
        x = F.normalize(epoch.embed_views(1)["features"], dim=1)
        attempt = partial(
            balanced_lloyd, iterations=self.params.kmeans_iterations, balance=self.params.balance
        )
        finest = best_of(attempt, x, epoch.labels, self.classes, epoch.random)
        groups = self.groups[: self.active_levels(epoch.index) - 1]
        self.pseudo_labels, self.radii = hierarchy.pseudo_labels(x, finest, self.known, groups)

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        p, active = self.params, self.active_levels(batch.epoch)
        pseudo_labels, radii = self.pseudo_labels[:active, batch.images], self.radii[:active, batch.images]
        products = self.head.dot_products(encoded.features, self.slices[:active])
        similarity, *slices = (-losses.distances(each) for each in products)

        positives = losses.view_pairs(similarity)
        targets = (1 - p.smoothing) * positives + p.smoothing * soft_weights(encoded.features.detach(), radii)
        supervised = p.supervised_weight / 2
        terms = {
            "unsupervised": Term(
                1 - p.supervised_weight, losses.soft_contrastive(similarity / p.temperature, targets)
            ),
            "supcon": Term(supervised, losses.contrastive(similarity / p.supcon_temperature, batch.labels)),
        }
        for level in range(len(self.slices)):
            value = (
                losses.contrastive(slices[level] / p.supcon_temperature, pseudo_labels[level])
                if level < active
                else similarity.new_zeros(())
            )
            terms[f"supcon_level_{level}"] = Term(supervised / 2 ** (level + 1), value)
        return terms


@full_precision
def soft_weights(f: Tensor, radii: Tensor) -> Tensor:
    """Larger where row a lies outside more of row b's clusters.

    f is not normalised while the radii are those of unit vectors, so in practice all weights are equal. The
    published scores rest on that.
    """
    apart = torch.cdist(f, f, compute_mode="donot_use_mm_for_euclid_dist")
    m = torch.stack([(apart > 2 * radius) / 2**level for level, radius in enumerate(radii)]).sum(dim=0)
    m = (m - m.min()) / (m.max() - m.min() + 1e-7)
    return m / m.sum(dim=1).clamp_min(1e-12)  # by the sum of row b

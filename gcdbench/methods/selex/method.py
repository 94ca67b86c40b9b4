"""SelEx: contrastive learning on a hierarchy of pseudo-labels."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.clustering.semi_supervised import balanced_lloyd, best_of
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.components.wide_head import WideHead
from gcdbench.core.papers import DINOV2_BASE, Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Epoch, Method, Setup, Term
from gcdbench.methods.params import WideHeadParams
from gcdbench.methods.selex import hierarchy


class _Recipe(NamedTuple):
    smoothing: float
    temperature: float
    trained_blocks: int
    epochs: int


_RECIPES = {
    "cub": _Recipe(0.75, 0.25, 2, 50),
    "cars": _Recipe(0.75, 0.5, 3, 50),
    "aircraft": _Recipe(0.75, 0.5, 3, 50),
    "herbarium19": _Recipe(0.75, 0.5, 3, 50),
    "cifar10": _Recipe(0.5, 0.15, 2, 20),
    "cifar100": _Recipe(0.5, 0.15, 2, 20),
    "imagenet100": _Recipe(0.5, 0.15, 2, 20),
}
_PUBLISHED_EPOCHS_PER_LEVEL = 10


@register("method", "selex")
class SelEx(Method):
    """Contrastive learning on a hierarchy of pseudo-labels, in the form that its authors corrected.

    Rastegar et al., "SelEx: Self-Expertise in Fine-Grained Generalized Category Discovery", ECCV 2024.
    The code first released with the paper leaked labels through the order of the images, and this does not.

    Before each epoch, balanced semi-supervised k-means gives every image a pseudo-label. These are level 0
    of a hierarchy, and each further level has about half as many groups as the one before. Training starts
    with level 0, and the coarser levels are switched on one by one.

    A DINO head maps the features to unit vectors of size `D`. The similarity of two of them is their
    negative Euclidean distance.

        loss = (1 − λ) · unsupervised + λ/2 · (supcon + Σ_i supcon_level_i / 2^(i+1))

    - `unsupervised` is InfoNCE with soft targets. The other view has the weight 1 − α, and `soft_weights`
      spreads the weight α over the rest of the batch.
    - `supcon` is the supervised contrastive loss over the labelled images.
    - `supcon_level_i` is the same loss over all images, with their pseudo-labels of level `i`. It reads only
      the first `D / 2^(i+1)` coordinates of the head's output.

    The head is discarded after training, and the evaluator clusters the backbone's features.
    """

    title = "SelEx"
    allows_replay = True
    citation = (
        "Rastegar et al., SelEx: Self-Expertise in Fine-Grained Generalized Category Discovery, ECCV 2024"
    )
    default_evaluator = "balanced-ss-kmeans"

    class Params(WideHeadParams):
        smoothing: float = Field(
            0.75,
            ge=0,
            le=1,
            description="Label smoothing α of the unsupervised loss. The default depends on the dataset.",
        )
        temperature: float = Field(
            0.25,
            gt=0,
            description="Temperature τ of the unsupervised loss. The default depends on the dataset.",
        )
        level_interval: float = Field(
            0.2,
            ge=0.01,
            le=1,
            description="Fraction of the epochs after which the next coarser level of pseudo-labels is "
            "switched on. The authors add a level every 10 epochs.",
        )
        balance: bool = Field(
            True,
            description="Whether the k-means that makes the pseudo-labels starts by evening out the cluster "
            "sizes. Turn it off for long-tailed data.",
        )
        kmeans_iterations: int = Field(
            10, ge=1, description="Maximum number of iterations in each of the two phases of that k-means."
        )
        coarse_restarts: int = Field(
            1,
            ge=1,
            le=1000,
            description="Number of initialisations of the k-means that makes each coarser level.",
        )

    params: Params
    pseudo_labels: Tensor
    """The group of each of the `N` training images at each active level, of shape `(levels, N)`."""
    radii: Tensor
    """The radius of each image's group at each active level, of shape `(levels, N)`."""

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.head = WideHead(setup.width, params.hidden_width, params.projection_width, params.output_width)
        self.known, self.classes, self.epochs = setup.num_known, setup.num_classes, setup.epochs

        # The number of groups at levels 1, 2 and so on, for as many levels as the run has time for.
        scheduled_levels = math.ceil(round(1 / params.level_interval, 6))
        coarser_levels = list(hierarchy.group_counts(self.known, self.classes - self.known))
        self.groups = coarser_levels[: scheduled_levels - 1]
        # How many coordinates of the head's output the loss reads at levels 0, 1 and so on.
        self.slices = [max(1, params.output_width // 2 ** (i + 1)) for i in range(1 + len(self.groups))]

        # Both are rebuilt before every epoch, so checkpoints leave them out.
        self.register_buffer("pseudo_labels", None, persistent=False)
        self.register_buffer("radii", None, persistent=False)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings for the dataset. Other datasets get those of CUB."""
        smoothing, temperature, trained_blocks, epochs = _RECIPES.get(dataset, _RECIPES["cub"])
        balance = dataset != "herbarium19"  # It is the one long-tailed benchmark.
        return {
            "method": {
                "smoothing": smoothing,
                "temperature": temperature,
                "level_interval": _PUBLISHED_EPOCHS_PER_LEVEL / epochs,
                "balance": balance,
            },
            "backbone": {"trained_blocks": trained_blocks},
            "training": {"epochs": epochs, "weight_decay": 1e-4, "decay_biases_and_norms": True},
            "evaluator": {"balance": balance},
        }

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors have one recipe for each benchmark, which they use on DINO and on DINOv2 ViT-B."""
        if dataset in _RECIPES:
            return Paper(covers_backbone=backbone in DINOV2_BASE)
        return Paper(
            unknown=("method.smoothing", "method.temperature", "backbone.trained_blocks", "training.epochs")
        )

    def sampling_weights(self, labelled: Tensor) -> Tensor:
        """Draw labelled images a little more often than other methods do: about 57% of a batch on CUB."""
        return torch.where(labelled, 1.0, labelled.sum() / len(labelled))

    def active_levels(self, epoch: int) -> int:
        """Count the levels of the hierarchy that are switched on.

        Args:
            epoch: The current epoch, counted from 0.

        Returns:
            The number of levels, including level 0.
        """
        epochs_per_level = self.params.level_interval * self.epochs
        # Without the rounding, a quotient such as 2.9999999 would switch a level on one epoch late.
        return min(len(self.slices), 1 + int(round(epoch / epochs_per_level, 6)))

    def before_epoch(self, epoch: Epoch) -> None:
        """Rebuild the pseudo-labels from one fresh augmented view of every image."""
        points = F.normalize(epoch.embed_views(1)["features"], dim=1)
        balanced_kmeans = partial(
            balanced_lloyd, iterations=self.params.kmeans_iterations, balance=self.params.balance
        )
        finest = best_of(balanced_kmeans, points, epoch.labels, self.classes, epoch.random)
        groups = self.groups[: self.active_levels(epoch.index) - 1]
        self.pseudo_labels, self.radii = hierarchy.pseudo_labels(
            points, finest, self.known, groups, self.params.coarse_restarts
        )

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute `unsupervised`, `supcon` and a term for each level, which is 0 until it is switched on."""
        # One (V·B, V·B) matrix for the head's whole output, and one for the coordinates of each level.
        dot_products = self.head.dot_products(
            encoded.features, self.slices[: self.active_levels(batch.epoch)]
        )
        return self.objective([-losses.distances(each) for each in dot_products], encoded.features, batch)

    def objective(self, similarities: Sequence[Tensor], features: Tensor, batch: Batch) -> dict[str, Term]:
        """Compute the loss terms from the similarities between the head's outputs.

        Args:
            similarities: Matrices of shape `(V·B, V·B)`: one for the whole output, and then one for the
                coordinates of each active level.
            features: The backbone's features, of shape `(V·B, width)`.
            batch: The rows' labels and image numbers.

        Returns:
            Each term of the loss with its weight, by name.
        """
        similarity, *level_similarities = similarities
        params, active = self.params, len(level_similarities)
        pseudo_labels, radii = self.pseudo_labels[:active, batch.images], self.radii[:active, batch.images]

        hard_targets = losses.view_pairs(similarity)
        soft_targets = soft_weights(features.detach(), radii)
        targets = (1 - params.smoothing) * hard_targets + params.smoothing * soft_targets
        unsupervised = losses.soft_contrastive(similarity / params.temperature, targets)
        supcon = losses.contrastive(similarity / params.supcon_temperature, batch.labels)

        supcon_weight = params.supervised_weight / 2
        terms = {
            "unsupervised": Term(1 - params.supervised_weight, unsupervised),
            "supcon": Term(supcon_weight, supcon),
        }
        for level in range(len(self.slices)):
            if level < active:
                scaled = level_similarities[level] / params.supcon_temperature
                value = losses.contrastive(scaled, pseudo_labels[level])
            else:
                value = similarity.new_zeros(())
            terms[f"supcon_level_{level}"] = Term(supcon_weight / 2 ** (level + 1), value)
        return terms


@full_precision
def soft_weights(features: Tensor, radii: Tensor) -> Tensor:
    """Compute the soft part of the unsupervised loss's targets.

    The weight of a pair `(a, b)` grows with each level at which `a` is farther from `b` than the diameter of
    `b`'s group. The features are not normalised while the radii are those of unit vectors, so in practice
    every pair is that far apart and all weights are equal. The published scores come from that behaviour.

    Args:
        features: The backbone's features, of shape `(V·B, width)`.
        radii: The radius of each row's group at each active level, of shape `(levels, V·B)`.

    Returns:
        The weights, of shape `(V·B, V·B)`.
    """
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    by_level = [(distances > 2 * radius) / 2**level for level, radius in enumerate(radii)]
    weights = torch.stack(by_level).sum(dim=0)
    weights = (weights - weights.min()) / (weights.max() - weights.min() + 1e-7)
    # As in the authors' code, entry (a, b) is divided by the sum of row b, not of row a.
    return weights / weights.sum(dim=1).clamp_min(1e-12)

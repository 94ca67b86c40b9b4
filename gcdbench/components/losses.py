"""Losses shared by GCD methods.

Rows are view-major: the first view of every image, then the second. A label of -1 means unlabelled.
Labelled rows are picked by masks, not by indexing, which would make a GPU wait.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.components.precision import full_precision


def other_view(rows: Tensor) -> Tensor:
    """In each row's place, the other view of its image."""
    return rows.roll(len(rows) // 2, dims=0)


def image_numbers(rows: Tensor) -> Tensor:
    """Groups that hold the two views of an image."""
    return torch.arange(len(rows) // 2, device=rows.device).repeat(2)


def view_pairs(rows: Tensor) -> Tensor:
    """1 where two rows are the two views of an image."""
    return other_view(torch.eye(len(rows), device=rows.device))


def distances(dot_products: Tensor) -> Tensor:
    """Euclidean, between all rows. Clamped, since the square root has no finite gradient at 0."""
    squares = dot_products.diagonal()
    return (squares[:, None] + squares - 2 * dot_products).clamp_min(1e-12).sqrt()


def mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    """The mean of the chosen values, or 0 if there is none."""
    return torch.where(chosen, values, 0).sum() / chosen.sum().clamp_min(1)


def contrastive(similarity: Tensor, groups: Tensor) -> Tensor:
    """Pull each row towards the others of its group. Rows of group -1 take no part."""
    takes_part = groups >= 0
    others = takes_part & ~torch.eye(len(groups), dtype=torch.bool, device=groups.device)
    positives = others & (groups[:, None] == groups)
    log_p = similarity.masked_fill(~others, torch.finfo(similarity.dtype).min).log_softmax(dim=1)
    per_row = -torch.where(positives, log_p, 0).sum(dim=1) / positives.sum(dim=1).clamp_min(1)
    return mean_where(per_row, takes_part)


def soft_contrastive(similarity: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over all other rows, to targets that need not sum to 1."""
    itself = torch.eye(len(targets), dtype=torch.bool, device=targets.device)
    log_p = similarity.masked_fill(itself, -torch.inf).log_softmax(dim=1).masked_fill(itself, 0)
    return -(targets * log_p).sum(dim=1).mean()


@full_precision
def supcon(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Supervised contrastive loss (Khosla et al., 2020) among the labelled rows."""
    z = F.normalize(projections, dim=1)
    return contrastive(z @ z.T / temperature, labels)


def info_nce(projections: Tensor, temperature: float) -> Tensor:
    """Each row's one positive is the other view of its image."""
    return supcon(projections, image_numbers(projections), temperature)


@full_precision
def labelled_cross_entropy(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The mean over the labelled rows, or 0 if there is none."""
    per_row = F.cross_entropy(logits / temperature, labels, ignore_index=-1, reduction="none")
    return mean_where(per_row, labels >= 0)


@full_precision
def self_distillation(logits: Tensor, student_temperature: float, teacher_temperature: float) -> Tensor:
    """Each view predicts the sharpened prediction of the other."""
    teacher = (other_view(logits).detach() / teacher_temperature).softmax(dim=1)
    return F.cross_entropy(logits / student_temperature, teacher)


@full_precision
def entropy_deficit(logits: Tensor, temperature: float) -> Tensor:
    """How far the entropy of the batch's mean prediction is below its maximum."""
    log_mean = (logits / temperature).log_softmax(dim=1).logsumexp(dim=0) - math.log(len(logits))
    return math.log(logits.shape[1]) + (log_mean.exp() * log_mean).sum()


@full_precision
def decoupled_nce(v: Tensor, temperature: float) -> Tensor:
    """CMS's InfoNCE of unit rows, whose denominator leaves out the positive."""
    similarity, images = v @ v.T / temperature, image_numbers(v)
    negatives = similarity.masked_fill(images[:, None] == images, -torch.inf)
    return (negatives.logsumexp(dim=1) - other_view(similarity).diagonal()).mean()

"""The losses of the GCD papers, tensors in and a scalar out.

Rows are view-major: the first view of every image, then the second. A label of -1 means unlabelled.
"""

from gcdbench.components.losses import (
    contrastive,
    decoupled_nce,
    entropy_deficit,
    info_nce,
    labelled_cross_entropy,
    mean_where,
    other_view,
    self_distillation,
    soft_contrastive,
    supcon,
)

__all__ = [
    "contrastive",
    "decoupled_nce",
    "entropy_deficit",
    "info_nce",
    "labelled_cross_entropy",
    "mean_where",
    "other_view",
    "self_distillation",
    "soft_contrastive",
    "supcon",
]

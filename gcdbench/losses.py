"""The losses of the GCD papers, as plain functions of tensors.

A batch has `B` images in `V` views. Its tensors have `V·B` rows, ordered by view: the first view of every
image, then the second view of every image, and so on. A label of -1 means that the row is unlabelled.

The losses that compare the views of an image work with any number of views from two. In a gcdbench training
step they know how many the method declared. In a training loop of your own they assume two, so pass `views=`
if you have more.
"""

from gcdbench.components.losses import (
    contrastive,
    decoupled_nce,
    distances,
    entropy_deficit,
    image_numbers,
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
    "distances",
    "entropy_deficit",
    "image_numbers",
    "info_nce",
    "labelled_cross_entropy",
    "mean_where",
    "other_view",
    "self_distillation",
    "soft_contrastive",
    "supcon",
]

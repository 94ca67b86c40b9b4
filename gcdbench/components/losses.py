"""The losses that GCD methods share. `gcdbench.losses` exports the public ones and describes the row order.

Labelled rows are selected with masks and not by indexing, because indexing would synchronise the GPU.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.components.precision import full_precision

_batch_layout: ContextVar[tuple[int, int]] = ContextVar("batch_layout", default=(2, 0))
"""The views and the rows of the batch in training. Outside a training step, the losses assume two views."""


@contextmanager
def batch_layout(views: int, rows: int) -> Iterator[None]:
    """Tell the losses how many views and rows the current batch has.

    A tensor does not show how many views its rows hold. The training loop states it here, so that inherited
    losses pair the right rows when a subclass declares another number of views.
    """
    token = _batch_layout.set((views, rows))
    try:
        yield
    finally:
        _batch_layout.reset(token)


def _count_views(rows: Tensor, views: int | None) -> int:
    """Return the number of views in `rows`, or refuse rows that cannot be paired by image."""
    if views is None:
        batch_views, batch_rows = _batch_layout.get()
        if batch_views == 2 or len(rows) == 2 * batch_rows // batch_views:
            views = 2
        elif len(rows) == batch_rows:
            views = batch_views
        else:
            raise ValueError(
                f"The batch has {batch_rows} rows in {batch_views} views, and a loss was given {len(rows)} "
                "rows. Pass `views=` to tell the loss how many views those rows hold."
            )
    if views < 2:
        raise ValueError(
            f"This loss compares the views of an image, so it needs at least two, not {views}. "
            "Add one to the method's `views`."
        )
    if len(rows) % views:
        raise ValueError(
            f"{len(rows)} rows cannot be {views} views of the same images. Stack the first view of every "
            "image, then the second, and pass `views=` if there are more."
        )
    return views


def split_views(rows: Tensor, *, views: int | None = None) -> tuple[Tensor, ...]:
    """Split a tensor of shape `(V·B, ...)` into `V` tensors of shape `(B, ...)`, one for each view."""
    return rows.chunk(_count_views(rows, views))


def other_view(rows: Tensor, *, views: int | None = None) -> Tensor:
    """Replace each row with that of another view of the same image.

    Two views swap places. With more, each view is replaced with the next, and the last with the first.

    Args:
        rows: Any tensor of shape `(V·B, ...)`.
        views: The number of views `V`. The default is the batch's in a training step, and 2 elsewhere.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> other_view(torch.tensor([10, 20, 11, 21]))
        tensor([11, 21, 10, 20])
        >>> other_view(torch.tensor([10, 20, 11, 21, 12, 22]), views=3)
        tensor([11, 21, 12, 22, 10, 20])
    """
    return rows.roll(-len(rows) // _count_views(rows, views), dims=0)


def _mean_of_other_views(rows: Tensor, views: int | None) -> Tensor:
    """Replace each row with the mean of the rows of its image's other views."""
    views = _count_views(rows, views)
    return torch.stack([rows.roll(i * len(rows) // views, dims=0) for i in range(1, views)]).mean(dim=0)


def image_numbers(rows: Tensor, *, views: int | None = None) -> Tensor:
    """Number the rows so that the views of an image get the same number.

    Args:
        rows: Any tensor of shape `(V·B, ...)`.
        views: The number of views `V`. The default is the batch's in a training step, and 2 elsewhere.

    Returns:
        The numbers, of shape `(V·B,)`. As the groups of `contrastive`, they make it InfoNCE.
    """
    views = _count_views(rows, views)
    return torch.arange(len(rows) // views, device=rows.device).repeat(views)


def view_pairs(rows: Tensor) -> Tensor:
    """Return targets of shape `(V·B, V·B)` that share a weight of 1 among each row's other views."""
    return _mean_of_other_views(torch.eye(len(rows), device=rows.device), views=None)


def distances(dot_products: Tensor) -> Tensor:
    """Compute the Euclidean distances between all pairs of rows.

    Args:
        dot_products: The dot products of those pairs, of shape `(N, N)`.

    Returns:
        The distances, of shape `(N, N)`. They are at least 1e-6.
    """
    squared_norms = dot_products.diagonal()
    # The square root has no finite gradient at 0.
    return (squared_norms[:, None] + squared_norms - 2 * dot_products).clamp_min(1e-12).sqrt()


def mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    """Average the chosen values, such as the losses of the labelled rows.

    Args:
        values: A tensor of shape `(N,)`.
        chosen: A boolean mask of shape `(N,)`.

    Returns:
        The mean, a scalar. It is 0, and not NaN, if no value is chosen.

    Examples:
        >>> labels = torch.tensor([0, -1, 3])
        >>> mean_where(torch.tensor([1.0, 50.0, 2.0]), labels >= 0)
        tensor(1.5000)
    """
    return torch.where(chosen, values, 0).sum() / chosen.sum().clamp_min(1)


def contrastive(similarity: Tensor, groups: Tensor) -> Tensor:
    """Compute the supervised contrastive loss from a matrix of similarities of any kind.

    The positives of a row are the other rows of its group, and its negatives are the rows of other groups.

    Args:
        similarity: The similarity of each pair of rows, divided by the temperature, of shape `(N, N)`.
        groups: The group of each row, such as its class, of shape `(N,)`. Rows of group -1 are left out,
            as negatives too.

    Returns:
        The mean over the rows that have a group, a scalar. A row with no positive counts as 0.
    """
    has_group = groups >= 0
    others = has_group & ~torch.eye(len(groups), dtype=torch.bool, device=groups.device)
    positives = others & (groups[:, None] == groups)
    log_p = similarity.masked_fill(~others, torch.finfo(similarity.dtype).min).log_softmax(dim=1)
    per_row = -torch.where(positives, log_p, 0).sum(dim=1) / positives.sum(dim=1).clamp_min(1)
    return mean_where(per_row, has_group)


def soft_contrastive(similarity: Tensor, targets: Tensor) -> Tensor:
    """Compute a contrastive loss with soft targets, as SelEx does.

    It is the cross-entropy between each row's targets and the softmax of its similarities to the other rows.

    Args:
        similarity: The similarity of each pair of rows, divided by the temperature, of shape `(N, N)`.
        targets: How strongly each pair is pulled together, of shape `(N, N)`. The diagonal is ignored, and
            a row need not sum to 1.

    Returns:
        The mean over the rows, a scalar.
    """
    itself = torch.eye(len(targets), dtype=torch.bool, device=targets.device)
    log_p = similarity.masked_fill(itself, -torch.inf).log_softmax(dim=1).masked_fill(itself, 0)
    return -(targets * log_p).sum(dim=1).mean()


@full_precision
def supcon(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the supervised contrastive loss (Khosla et al., NeurIPS 2020) among the labelled rows.

    Args:
        projections: A head's output, of shape `(N, D)`. The rows are normalised here.
        labels: The class of each row, or -1 if it is unlabelled, of shape `(N,)`.
        temperature: The number that the cosine similarities are divided by.

    Returns:
        The mean over the labelled rows, a scalar. It is 0 if no row is labelled.

    Examples:
        >>> projections = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
        >>> supcon(projections, torch.tensor([0, 1, 0, 1]), temperature=0.5)
        tensor(0.2395)
    """
    z = F.normalize(projections, dim=1)
    return contrastive(z @ z.T / temperature, labels)


def info_nce(projections: Tensor, temperature: float, *, views: int | None = None) -> Tensor:
    """Compute the unsupervised contrastive loss, InfoNCE, in which a row's positives are its other views.

    Args:
        projections: A head's output, of shape `(V·B, D)`. The rows are normalised here.
        temperature: The number that the cosine similarities are divided by.
        views: The number of views `V`. The default is the batch's in a training step, and 2 elsewhere.

    Returns:
        The mean over all pairs of a row and one of its positives, a scalar.

    Examples:
        >>> first_views = second_views = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> info_nce(torch.cat([first_views, second_views]), temperature=1.0)
        tensor(0.5514)
    """
    return supcon(projections, image_numbers(projections, views=views), temperature)


@full_precision
def labelled_cross_entropy(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the classification loss on the labelled rows.

    Args:
        logits: A classifier's output, of shape `(N, K)`.
        labels: The class of each row, or -1 if it is unlabelled, of shape `(N,)`.
        temperature: The number that the logits are divided by.

    Returns:
        The mean over the labelled rows, a scalar. It is 0 if no row is labelled.
    """
    per_row = F.cross_entropy(logits / temperature, labels, ignore_index=-1, reduction="none")
    return mean_where(per_row, labels >= 0)


@full_precision
def self_distillation(
    logits: Tensor, student_temperature: float, teacher_temperature: float, *, views: int | None = None
) -> Tensor:
    """Train the prediction for each view to match the sharpened prediction for the other, as SimGCD does.

    No gradient flows through the targets. With more than two views, each of the others is a teacher.

    Args:
        logits: A classifier's output, of shape `(V·B, K)`.
        student_temperature: The softmax temperature of the predictions.
        teacher_temperature: The softmax temperature of the targets. A lower one makes them sharper.
        views: The number of views `V`. The default is the batch's in a training step, and 2 elsewhere.

    Returns:
        The mean cross-entropy over all pairs of a student and a teacher, a scalar.
    """
    teacher = (logits.detach() / teacher_temperature).softmax(dim=1)
    return F.cross_entropy(logits / student_temperature, _mean_of_other_views(teacher, views))


@full_precision
def entropy_deficit(logits: Tensor, temperature: float) -> Tensor:
    """Compute SimGCD's mean-entropy regulariser, which keeps a classifier from using only a few classes.

    Args:
        logits: A classifier's output, of shape `(N, K)`.
        temperature: The number that the logits are divided by.

    Returns:
        `log K` minus the entropy of the batch's mean prediction, a scalar. It is 0 if all classes are
        predicted equally often, and `log K` if only one is.

    Examples:
        >>> entropy_deficit(torch.tensor([[1.0, -1.0], [1.0, -1.0]]), temperature=0.1)
        tensor(0.6931)
    """
    log_mean = (logits / temperature).log_softmax(dim=1).logsumexp(dim=0) - math.log(len(logits))
    return math.log(logits.shape[1]) + (log_mean.exp() * log_mean).sum()


@full_precision
def decoupled_nce(v: Tensor, temperature: float, *, views: int | None = None) -> Tensor:
    """Compute InfoNCE without the positives in the denominator, as CMS does.

    Args:
        v: Embeddings of unit length, of shape `(V·B, D)`. They are not normalised here.
        temperature: The number that the dot products are divided by.
        views: The number of views `V`. The default is the batch's in a training step, and 2 elsewhere.

    Returns:
        The mean over all pairs of a row and one of its other views, a scalar. It can be negative.
    """
    similarity, images = v @ v.T / temperature, image_numbers(v, views=views)
    negatives = similarity.masked_fill(images[:, None] == images, -torch.inf)
    return (negatives.logsumexp(dim=1) - _mean_of_other_views(similarity, views).diagonal()).mean()

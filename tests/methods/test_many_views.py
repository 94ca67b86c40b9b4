"""The losses pair the views of one image however many there are, and refuse rows that they cannot pair."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from gcdbench import losses
from gcdbench.components.losses import batch_layout, view_pairs

IMAGES = 4


def plain_losses(rows, views):
    """Each loss as a loop over every row and each other row of its image."""
    similarity, everyone = rows @ rows.T / 0.5, range(len(rows))
    terms = []
    for a, b in itertools.permutations(everyone, 2):
        if a % IMAGES == b % IMAGES:
            others = [c for c in everyone if c != a]
            negatives = [c for c in everyone if c % IMAGES != a % IMAGES]
            distilled = -((rows[b].detach() / 0.2).softmax(0) * (rows[a] / 0.5).log_softmax(0)).sum()
            nce, decoupled = (
                similarity[a, each].logsumexp(0) - similarity[a, b] for each in (others, negatives)
            )
            terms.append(torch.stack([nce, decoupled, distilled]))
    assert len(terms) == IMAGES * views * (views - 1)
    return torch.stack(terms).mean(dim=0)


def our_losses(rows, **views):
    return torch.stack(
        [
            losses.info_nce(rows, 0.5, **views),
            losses.decoupled_nce(F.normalize(rows), 0.5, **views),
            losses.self_distillation(F.normalize(rows), 0.5, 0.2, **views),
        ]
    )


@pytest.mark.parametrize("views", [2, 3, 4])
def test_the_losses_equal_a_loop_over_all_pairs_of_views_in_value_and_gradient(views):
    rows = torch.randn(views * IMAGES, 5, dtype=torch.float64, requires_grad=True)
    with batch_layout(views, len(rows)):
        in_training, targets = our_losses(rows), view_pairs(rows)
    results = [plain_losses(F.normalize(rows), views), our_losses(rows, views=views), in_training]
    expected, *ours = ((each, *torch.autograd.grad(each.sum(), rows)) for each in results)
    torch.testing.assert_close(ours, [expected, expected])
    same_image = torch.eye(IMAGES).repeat(views, views).fill_diagonal_(0)
    torch.testing.assert_close(targets, same_image / (views - 1))


def test_a_method_with_three_views_may_still_give_a_loss_two_of_them():
    rows = torch.randn(2 * IMAGES, 5)
    with batch_layout(3, 3 * IMAGES):
        inside = our_losses(rows)
    assert torch.equal(inside, our_losses(rows))


@pytest.mark.parametrize(
    ("views", "rows", "message"),
    [(1, 4, "at least two, not 1"), (2, 7, "7 rows cannot be 2 views"), (3, 6, "Pass `views=`")],
)
def test_rows_that_cannot_be_paired_are_refused(views, rows, message):
    with batch_layout(views, views * IMAGES), pytest.raises(ValueError, match=message):
        losses.other_view(torch.randn(rows, 5))

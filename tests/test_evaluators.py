import numpy as np
import pytest
import torch

from gcdbench import registry
from gcdbench.components.clustering import seed_centres
from gcdbench.engine.scoring import accuracy, effective_clusters


def assign(name, rows, labels, clusters):
    evaluator = registry.get("evaluator", name)
    return evaluator(evaluator.Params(name=name)).assign(rows, labels, clusters, np.random.default_rng(0))


@pytest.fixture
def blobs():
    """Six classes in shuffled order and of any length, with half of the first three labelled."""
    truth = torch.arange(120).remainder(6)[torch.randperm(120)]
    rows = (torch.eye(6)[truth] + 0.05 * torch.randn(120, 6)) * (0.1 + 10 * torch.rand(120, 1))
    return rows, torch.where((truth < 3) & (torch.arange(120) % 2 == 0), truth, -1), truth


@pytest.mark.parametrize("name", ["classifier", "kmeans", "ss-kmeans"])
def test_clusters_come_back_in_the_order_of_interleaved_rows(name, blobs):
    rows, labels, truth = blobs
    assert accuracy(truth.numpy(), assign(name, rows, labels, 6).numpy(), truth.numpy() < 3).all == 100


def test_labelled_rows_stay_with_their_class_even_when_far_from_it(blobs):
    rows, labels, truth = blobs
    labels[(truth == 5).nonzero()[0]] = 0
    assert torch.equal(assign("ss-kmeans", rows, labels, 6)[labels >= 0], labels[labels >= 0])


@pytest.mark.parametrize("lost", [[1], [0, 1, 2]])
def test_a_known_class_with_no_labelled_row_is_still_found(lost, blobs):
    rows, labels, truth = blobs
    labels[torch.isin(labels, torch.tensor(lost))] = -1
    assert accuracy(truth.numpy(), assign("ss-kmeans", rows, labels, 6).numpy(), truth.numpy() < 3).all == 100


def test_identical_rows_leave_clusters_empty_without_failing():
    assert assign("ss-kmeans", torch.ones(6, 4), torch.tensor([0, -1, -1, -1, -1, -1]), 3).tolist() == [0] * 6


def test_new_centres_are_drawn_by_squared_distance():
    points, labels = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, -1, -1])
    random = np.random.default_rng(0)
    draws = torch.stack([seed_centres(points, labels, 3, random)[:, 0] for _ in range(500)])
    assert (draws[:, 1] == 3).float().mean() == pytest.approx(0.9, abs=0.04)
    assert (draws.sort().values == points[:, 0]).all()


def test_a_subset_with_no_image_has_no_score():
    scores = accuracy(np.array([0, 1]), np.array([5, 5]), np.array([True, True]))
    assert (scores.all, scores.known, scores.novel) == (50, 50, None)


def test_effective_clusters_counts_equal_ones_and_discounts_tiny_ones():
    assert effective_clusters(np.arange(40) % 8) == pytest.approx(8)
    assert effective_clusters(np.array([0] * 1000 + [1, 2, 3])) < 1.1

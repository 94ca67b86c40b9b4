"""The clusterers at Herbarium19's size, and Ward, against the libraries."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

from conftest import Measure
from gcdbench.components.clustering.semi_supervised import balanced_lloyd, lloyd, seed_centres
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.engine import hardware

ITERATIONS = 10
Problem = tuple[Tensor, Tensor, Tensor]


def blobs(rows: int, width: int, classes: int) -> tuple[Tensor, Tensor]:
    """They overlap, so that k-means takes all its iterations."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.randint(classes, (rows,), generator=generator)
    centres, noise = (torch.randn(count, width, generator=generator) for count in (classes, rows))
    return F.normalize(centres[truth] + 3 * noise).to(hardware.device()), truth.to(hardware.device())


@pytest.fixture(scope="module")
def herbarium() -> Problem:
    points, truth = blobs(34_000, 768, 683)
    labels = torch.where((truth < 341) & (torch.arange(len(truth), device=truth.device) % 2 == 0), truth, -1)
    return points, labels, seed_centres(points, labels, 683, np.random.default_rng(0))


def test_scikit_learn(measure: Measure, herbarium: Problem) -> None:
    points, _, centres = (each.cpu() for each in herbarium)
    model = KMeans(len(centres), init=centres.numpy(), n_init=1, max_iter=ITERATIONS, tol=0)
    assert measure("scikit-learn k-means", lambda: model.fit(points.numpy()), rounds=3).n_iter_ == ITERATIONS


def test_ss_kmeans(measure: Measure, herbarium: Problem) -> None:
    steps = measure(
        "ss-kmeans", lambda: list(lloyd(*herbarium, iterations=ITERATIONS, tolerance=0)), rounds=3
    )
    assert len(steps) == ITERATIONS


def test_balanced_ss_kmeans(measure: Measure, herbarium: Problem) -> None:
    """That many iterations in each of its two phases."""
    steps = measure(
        "balanced-ss-kmeans",
        lambda: list(balanced_lloyd(*herbarium, iterations=ITERATIONS, tolerance=0)),
        rounds=3,
    )
    assert len(steps) == 2 * ITERATIONS


_cuts: list[np.ndarray] = []


@pytest.mark.parametrize("name", ["Ward", "SciPy Ward"])
def test_ward(name: str, measure: Measure) -> None:
    points = blobs(20_000, 256, 100)[0]
    work = {
        "Ward": lambda: ward_tree(points).cut(100).cpu(),
        "SciPy Ward": lambda: fcluster(ward(points.cpu()), 100, "maxclust"),
    }
    _cuts.append(np.asarray(measure(name, work[name])))
    assert adjusted_rand_score(_cuts[0], _cuts[-1]) == 1

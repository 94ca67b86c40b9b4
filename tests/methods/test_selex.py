import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gcdbench.components.clustering.kmeans import Clustering
from gcdbench.components.clustering.matching import matched
from gcdbench.engine.stage import unwatched
from gcdbench.methods.base import Epoch
from gcdbench.methods.selex import hierarchy
from support import bare_method, blobs, tiny_trainer


@pytest.mark.parametrize(
    ("known", "novel", "expected"),
    [
        (100, 100, [100, 50, 24, 12, 6, 2]),
        (98, 98, [98, 48, 24, 12, 6, 2]),
        (50, 50, [50, 24, 12, 6, 2]),
        (5, 5, [4, 2]),
        (80, 20, [50, 25, 12, 6, 3, 2]),
        (341, 342, [341, 170, 84, 42, 20, 10, 4, 2]),
        (1, 9, []),
    ],
)
def test_the_levels_have_the_published_sizes(known, novel, expected):
    assert list(hierarchy.group_counts(known, novel)) == expected


@pytest.mark.parametrize(
    ("epochs", "interval", "expected"),
    [
        (50, 0.2, [1 + epoch // 10 for epoch in range(50)]),
        (20, 0.5, [1] * 10 + [2] * 10),
        (15, 0.2, [1 + epoch // 3 for epoch in range(15)]),
        (8, 0.2, [1, 1, 2, 2, 3, 4, 4, 5]),
    ],
)
def test_levels_join_as_published_and_sooner_in_a_short_run(epochs, interval, expected):
    method = bare_method(
        "selex", known=100, classes=200, epochs=epochs, level_interval=interval, output_width=64
    )
    assert [method.active_levels(epoch) for epoch in range(epochs)] == expected


def test_a_group_has_the_mean_of_its_images_and_an_empty_cluster_borrows_from_its_side():
    # Clusters 0 and 1 are known. Cluster 3 is empty, and its stale centre would take a group for itself.
    points = torch.tensor([[0.0], [0.0], [0.0], [2.0], [10.0], [14.0]])
    centres = torch.tensor([[0.0], [2.0], [10.0], [-100.0], [14.0]])
    finest = Clustering(torch.tensor([0, 0, 0, 1, 2, 4]), centres, 0.0)
    labels, radii = hierarchy.pseudo_labels(points, finest, known=2, groups=[2], restarts=1)
    assert labels[0].tolist() == [0, 0, 0, 1, 2, 4]
    assert (labels[1] == labels[1, 0]).tolist() == [True] * 4 + [False] * 2
    assert radii.tolist() == [[1, 1, 1, 1, 2, 2], [(12 - 0.5) / 2] * 6]


def test_pseudo_labels_follow_the_images_at_every_level_whatever_their_order():
    rows, labels, truth = blobs(160, classes=8, known=4, spread=0.02)
    rows = F.normalize(rows) + F.one_hot(truth // 2, 8) + 2 * F.one_hot(truth // 4 + 4, 8)
    method = bare_method("selex", known=4, classes=8, epochs=50, output_width=64)
    for order in (torch.arange(160), truth.argsort(stable=True), labels.argsort(stable=True)):
        views = {"features": rows[order]}
        method.before_epoch(Epoch(20, labels[order], np.random.default_rng(0), None, {1: views}.get))
        for level, groups in enumerate(method.pseudo_labels):
            assert matched((truth[order] // 2**level).numpy(), groups.numpy()).all()
        assert len(method.pseudo_labels) == 3
        held = labels[order] >= 0
        assert torch.equal(method.pseudo_labels[0, held], labels[order][held])


def test_pseudo_labels_come_from_a_new_augmented_view_before_every_epoch(out):
    trainer = tiny_trainer(out, method="selex", training__epochs=3)
    method, before_epoch, seen = trainer.model.method, trainer.model.method.before_epoch, []
    trainer.source.centre_crops = lambda rows: pytest.fail("the centre crops were read")
    method.before_epoch = lambda epoch: before_epoch(epoch) or seen.append(method.pseudo_labels)
    trainer.train(None, unwatched)
    assert [tuple(each.shape) for each in seen] == [(1, 80), (2, 80), (3, 80)]

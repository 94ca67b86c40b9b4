"""Time and memory at 6,000 and 60,000 images, with the shapes of ViT-S/14 at 112 px and 100 classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

from conftest import Measure, Weights
from gcdbench import RunSpec
from gcdbench.components.clustering.ward import ward_tree
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.engine import host
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import bind
from gcdbench.store.records import OutputFolder
from test_clustering import blobs

WIDTH, CLASSES = 384, 100
# Time is proportional to what these cut, and memory does not depend on it.
SHORTENED = {
    ("evaluator", "mean-shift-ward"): {"rounds": 2},
    ("evaluator", "ss-kmeans"): {"restarts": 10},
    ("estimator", "gcd"): {"restarts": 1},
}
at_both_sizes = pytest.mark.parametrize("images", [6_000, 60_000])


def features(images: int) -> tuple[Tensor, Tensor]:
    rows, truth = blobs(images, WIDTH, CLASSES)
    labelled = (truth < CLASSES // 2) & (torch.arange(images, device=truth.device) % 2 == 0)
    return rows, torch.where(labelled, truth, -1)


@at_both_sizes
def test_epoch(images: int, measure: Measure, weights: Weights, tmp_path: Path) -> None:
    """SimGCD with one trained block, on a bank of two views with made-up tokens: 6 GB at 60,000 images."""
    pixels = np.random.default_rng(0).integers(256, size=(images, 4, 4, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=np.arange(images) % CLASSES)
    spec = RunSpec.parse(
        {
            "dataset": {"name": "table", "root": tmp_path / "images.npz"},
            "backbone": {
                "name": "dinov2-vits14",
                "image_size": 112,
                "weights": weights("dinov2-vits14", 112),
            },
            "method": "simgcd",
            "training": {"views": 2, "epochs": 1},
        }
    )
    stage = bind([spec], OutputFolder(tmp_path), tmp_path / "cache", host.best_precision())[0].training
    for view in stage.source.banks[0]:
        view.path.parent.mkdir(parents=True, exist_ok=True)
        tokens = torch.randn(64, *view.shape[1:])
        view.compute = lambda batches, tokens=tokens: (tokens[: len(rows)] for rows in batches)
        view.provide(unwatched)
    trainer = stage.trainer()
    (entry,) = measure(f"{images:,} images: an epoch", lambda: trainer.train(None, unwatched))
    shutil.rmtree(tmp_path / "cache")
    assert np.isfinite(entry["loss"])


@at_both_sizes
@pytest.mark.parametrize("name", registry.names("evaluator"))
def test_evaluator(name: str, images: int, measure: Measure) -> None:
    spec = component_spec("evaluator", {"name": name} | SHORTENED.get(("evaluator", name), {}))
    evaluator, (rows, labels) = registry.build("evaluator", spec), features(images)
    assignments = measure(
        f"{images:,} images: evaluator {name}",
        lambda: evaluator.assign(rows, labels, CLASSES, np.random.default_rng(0)),
    )
    assert len(assignments) == images


@at_both_sizes
@pytest.mark.parametrize("name", registry.names("estimator"))
def test_estimator(name: str, images: int, measure: Measure) -> None:
    spec = component_spec("estimator", {"name": name} | SHORTENED.get(("estimator", name), {}))
    estimator, (rows, labels) = registry.build("estimator", spec), features(images)
    scores = measure(
        f"{images:,} images: estimator {name}",
        lambda: estimator.scores(rows, labels, CLASSES // 2, 2 * CLASSES, np.random.default_rng(0)),
    )
    assert max(scores.values()) > 0


def test_ward_at_imagenets_size(measure: Measure) -> None:
    """At the width of ViT-B."""
    rows = blobs(127_000, 768, CLASSES)[0]
    assert measure("Ward, 127,000 x 768", lambda: ward_tree(rows).cut(CLASSES)).max() == CLASSES - 1

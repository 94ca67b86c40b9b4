"""Training steps of DINOv2 ViT-B/14 at 224 px, on batches of 128, with reading, losses and optimiser."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image

import plain_loop
from conftest import Measure
from gcdbench import RunSpec
from gcdbench.core.files import cache_folder
from gcdbench.engine import hardware
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import OutputFolder

BATCH, CLASSES, SIZE = 128, 64, 224


@pytest.fixture(scope="module")
def photos(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One batch of made-up JPEGs, of CUB's usual size."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for row in range(BATCH):
        (folder / str(row % CLASSES)).mkdir(exist_ok=True)
        pixels = Image.fromarray(random.integers(256, size=(94, 125, 3), dtype=np.uint8))
        pixels.resize((500, 375)).save(folder / str(row % CLASSES) / f"{row}.jpg", quality=90)
    return folder


def training(photos: Path, blocks: int, views: int | str = 2, ffn: Any = "standard") -> Training:
    spec = RunSpec.parse(
        {
            "dataset": {"name": "folder", "root": photos},
            "backbone": {"name": "dinov2-vitb14", "image_size": SIZE, "trained_blocks": blocks},
            "method": "simgcd",
            "ffn": ffn,
            "training": {"views": views},
        }
    )
    return bind([spec], OutputFolder(photos / ".out"), cache_folder(), hardware.best_precision())[0].training


def measure_step(measure: Measure, name: str, stage: Training, rounds: int) -> None:
    for need in stage.needs:
        need.ensure(unwatched)
    trainer, epochs = stage.trainer(), itertools.count()
    trainer.model.set_training(True)
    trainer.before_epoch(0)
    logs = measure(
        name,
        lambda: trainer.step(next(trainer.batches(next(epochs)))),
        rounds=rounds_here(rounds),
        profiled=True,
    )
    assert logs["loss"].isfinite()


def rounds_here(on_a_cpu: int) -> int:
    """A GPU's first round is its warm-up."""
    return 10 if hardware.gpus() else on_a_cpu


def test_matrix_product(measure: Measure) -> None:
    """The machine's peak, against which a profile is read."""
    square = torch.randn(4096, 4096, device=hardware.device())

    def multiply() -> None:
        with hardware.autocast(hardware.best_precision()):
            square @ square

    measure("137 GFLOP of matrix product", multiply, rounds=10)


@pytest.mark.parametrize(("blocks", "name"), [(1, "plain step"), (2, "plain step, two blocks")])
def test_plain_step(blocks: int, name: str, measure: Measure, photos: Path) -> None:
    stage = training(photos, blocks, "live")
    files, labels = [each.source for each in stage.data.images.pictures], torch.tensor(stage.data.labels)
    z, logits, method = (
        torch.randn(2 * BATCH, 256),
        torch.rand(2 * BATCH, CLASSES),
        stage.trainer().model.method,
    )
    ours = sum(term.weight * term.value for term in method.objective(z, logits, labels.repeat(2), 0).values())
    torch.testing.assert_close(plain_loop.loss(z, logits, labels.repeat(2)), ours)

    loop = plain_loop.PlainLoop(stage.backbone.load(), blocks, CLASSES, SIZE).to(hardware.device())
    loop.step(files[:8], torch.arange(8, device=hardware.device()))  # warms up
    measure(name, lambda: loop.step(files, labels.to(hardware.device())), rounds=rounds_here(1))


def test_decoding(measure: Measure, photos: Path) -> None:
    """What a live step needs of the CPUs, which must keep up with a GPU."""
    stage = training(photos, 1, "live")
    rows, random = np.arange(BATCH), np.random.default_rng(0)
    views = measure("decoding a batch", lambda: stage.source.training_views(rows, random, 2), rounds=3)
    assert len(views.pixels) == 2 * BATCH


def test_bank_building(measure: Measure, photos: Path) -> None:
    stages = training(photos, 1).needs
    assert all(stage.state() == "missing" for stage in stages)
    measure(
        "bank, a view of an image",
        lambda: [each.ensure(unwatched) for each in stages],
        per=len(stages) * BATCH,
    )


def test_bank_step(measure: Measure, photos: Path) -> None:
    measure_step(measure, "bank step", training(photos, 1), rounds=20)


def test_live_step(measure: Measure, photos: Path) -> None:
    measure_step(measure, "live step", training(photos, 1, "live"), rounds=1)


def test_two_block_step(measure: Measure, photos: Path) -> None:
    measure_step(measure, "bank step, two blocks", training(photos, 2), rounds=1)


def test_consensus_step(measure: Measure, photos: Path) -> None:
    ffn = {"name": "consensus", "primitives": {"epochs": 1}, "fit": {"steps": 1, "batch_size": 1}}
    measure_step(measure, "consensus step", training(photos, 2, ffn=ffn), rounds=1)

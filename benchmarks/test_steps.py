"""Training steps of DINO ViT-B/16 at 224 px on batches of 128, against the plain loop at the same precision.

Our time is that of whole epochs, with their views, losses and optimiser. The plain loop has its pixels ready.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import plain_loop
from conftest import Measure, Weights
from gcdbench import RunSpec
from gcdbench.config.paths import nest
from gcdbench.core.files import cache_folder
from gcdbench.engine import group, hardware, host
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.stages.training import Training
from gcdbench.engine.stages.upstream import UpstreamStage
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.views import resident
from gcdbench.store.records import OutputFolder

BACKBONE, BATCH, CLASSES, SIZE, EPOCHS = "dino-vitb16", 128, 64, 224, 200
LIVE, TWO_BLOCKS = {"training.views": "live"}, {"backbone.trained_blocks": 2}
CONSENSUS = TWO_BLOCKS | {"ffn.name": "consensus", "ffn.primitives.epochs": 1}


class Files(NamedTuple):
    photos: Path
    weights: Weights


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory, weights: Weights) -> Files:
    return Files(made_up_photos(tmp_path_factory.mktemp("photos"), steps() * BATCH, CLASSES), weights)


@pytest.fixture(autouse=True)
def _with_nothing_kept() -> Iterator[None]:
    yield
    resident.release()


def steps() -> int:
    """The steps of an epoch: CUB's on a GPU, and one on a CPU."""
    return 46 if hardware.gpus() else 1


def made_up_photos(folder: Path, count: int, classes: int) -> Path:
    """JPEGs of CUB's usual size, in a folder for each class."""
    random = np.random.default_rng(0)
    for row in range(count):
        (folder / str(row % classes)).mkdir(exist_ok=True, parents=True)
        pixels = Image.fromarray(random.integers(256, size=(94, 125, 3), dtype=np.uint8))
        pixels.resize((500, 375)).save(folder / str(row % classes) / f"{row}.jpg", quality=90)
    return folder


def settings(files: Files, changes: dict[str, Any]) -> dict[str, Any]:
    """One block of SimGCD on a bank, with some dotted keys changed."""
    config = {
        "dataset.name": "folder",
        "dataset.root": str(files.photos),
        "backbone.name": BACKBONE,
        "backbone.image_size": SIZE,
        "backbone.trained_blocks": 1,
        "method.name": "simgcd",
        "training.views": 2,
        "training.epochs": EPOCHS,
    } | changes
    config["backbone.weights"] = files.weights(config["backbone.name"], config["backbone.image_size"])
    return nest(config)


def training(config: dict[str, Any]) -> Training:
    out = OutputFolder(Path(config["dataset"]["root"], ".out"))
    (run,) = bind([RunSpec.parse(config)], out, cache_folder(), host.best_precision())
    return run.training


def trainer_of(stage: Training) -> Trainer:
    for need in stage.needs:
        need.provide(unwatched)
    trainer = stage.trainer()
    trainer.model.set_training(True)
    return trainer


def epoch_of(*stages: Training) -> Callable[[], int]:
    """Gives a function that trains some runs together for one more epoch, and counts all their steps."""
    trainers, epochs = list(map(trainer_of, stages)), itertools.count()

    def epoch() -> int:
        index = next(epochs)
        group.together(
            [group.Job(partial(each._train_epoch, index, unwatched), nullcontext) for each in trainers]
        )
        return sum(each.steps for each in trainers)

    return epoch


def plain_epoch(files: Files, blocks: int) -> Callable[[], int]:
    stage = training(settings(files, LIVE | {"backbone.trained_blocks": blocks}))
    paths = [each.source for each in stage.data.images.pictures[:BATCH]]
    labels = torch.tensor(stage.data.labels[:BATCH])
    z, logits = torch.randn(2 * BATCH, 256), torch.rand(2 * BATCH, CLASSES)
    terms = stage.trainer().model.method.objective(z, logits, labels.repeat(2), 0)
    ours = sum(term.weight * term.value for term in terms.values())
    torch.testing.assert_close(plain_loop.loss(z, logits, labels.repeat(2)), ours)

    loop = plain_loop.PlainLoop(stage.backbone.load(), blocks, CLASSES, SIZE).to(hardware.device())
    pixels, labels = loop.read(paths).to(hardware.device()), labels.to(hardware.device())

    def epoch() -> int:
        for _ in range(steps()):
            loop.step(pixels, labels, bf16=stage.spec.training.precision == "bf16")
        return steps()

    return epoch


def test_live_views(measure_in_turns: Measure, files: Files) -> None:
    """The runs of a group differ in their learning rate."""
    runs = [training(settings(files, LIVE | {"training.lr": 0.01 * (1 + n)})) for n in range(12)]
    size = 12 if hardware.gpus() else 8
    works = {
        "plain step": plain_epoch(files, 1),
        "live step": epoch_of(runs[0]),
        f"live step, each of {size}": epoch_of(*runs[:size]),
        "bank step": epoch_of(training(settings(files, {}))),
    }
    measure_in_turns(
        works, warmed=works if hardware.gpus() else ["bank step"], profiled=("bank step", "live step")
    )


def test_two_blocks(measure_in_turns: Measure, files: Files) -> None:
    """The FFNs have their defaults. Briefly trained primitives do not change a step's time."""
    ffns = {"standard": TWO_BLOCKS, "moe": TWO_BLOCKS | {"ffn.name": "moe"}, "consensus": CONSENSUS}
    ours = {
        f"bank step, two blocks, {name}": epoch_of(training(settings(files, own)))
        for name, own in ffns.items()
    }
    works = {"plain step, two blocks": plain_epoch(files, 2)} | ours
    measure_in_turns(works, warmed=works if hardware.gpus() else (), profiled=ours)


def test_primitives(measure: Measure, files: Files) -> None:
    """The stage as a whole, with the building of its model and its last pass over the images."""
    epochs = 40 if hardware.gpus() else 10
    needs = training(settings(files, CONSENSUS | {"ffn.primitives.epochs": epochs})).needs
    (stage,) = (need for need in needs if isinstance(need, UpstreamStage))
    for need in stage.needs:
        need.provide(unwatched)
    measure("primitives step", lambda: stage.ensure(unwatched), per=epochs * 2 * steps())

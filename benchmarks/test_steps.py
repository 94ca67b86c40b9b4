"""Training steps of DINOv2 ViT-B/14 at 224 px, on batches of 128, with reading, losses and optimiser."""

import itertools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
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
from gcdbench.engine import hardware, host
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.stages.training import Training
from gcdbench.engine.views.feeding import prefetched
from gcdbench.store.records import OutputFolder

BACKBONE, BATCH, CLASSES, SIZE, EPOCHS = "dinov2-vitb14", 128, 64, 224, 200
LIVE, TWO_BLOCKS = {"training.views": "live"}, {"backbone.trained_blocks": 2}
CONSENSUS = TWO_BLOCKS | {"ffn.name": "consensus", "ffn.primitives.epochs": 1}


class Files(NamedTuple):
    photos: Path
    weights: Weights


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory, weights: Weights) -> Files:
    return Files(made_up_photos(tmp_path_factory.mktemp("photos"), BATCH, CLASSES), weights)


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


def repeated(step: Callable[[], Any], on_a_cpu: int = 1) -> Callable[[], int]:
    """A GPU's steps are short, so it takes ten times as many in a turn."""
    count = on_a_cpu * (10 if hardware.gpus() else 1)

    def turn() -> int:
        losses = [step() for _ in range(count)]
        # Reading a loss between two steps would make a GPU wait. The plain step returns none.
        assert all(loss is None or loss.isfinite() for loss in losses)
        return count

    return turn


def our_step(stage: Training) -> Callable[[], torch.Tensor]:
    for need in stage.needs:
        for missing in need.missing(set()):
            missing.ensure(unwatched)
    trainer = stage.trainer()
    trainer.model.set_training(True)
    trainer.before_epoch(0)
    # A later epoch would need its own `before_epoch`.
    batches = itertools.chain.from_iterable(map(trainer.batches, itertools.repeat(0)))
    batches = prefetched(batches) if hardware.gpus() else batches
    return lambda: trainer.step(next(batches))["loss"].detach()


def plain_step(files: Files, blocks: int) -> Callable[[], None]:
    stage = training(settings(files, LIVE | {"backbone.trained_blocks": blocks}))
    paths, labels = [each.source for each in stage.data.images.pictures], torch.tensor(stage.data.labels)
    z, logits = torch.randn(2 * BATCH, 256), torch.rand(2 * BATCH, CLASSES)
    terms = stage.trainer().model.method.objective(z, logits, labels.repeat(2), 0)
    ours = sum(term.weight * term.value for term in terms.values())
    torch.testing.assert_close(plain_loop.loss(z, logits, labels.repeat(2)), ours)

    loop = plain_loop.PlainLoop(stage.backbone.load(), blocks, CLASSES, SIZE).to(hardware.device())
    labels = labels.to(hardware.device())
    if hardware.gpus():  # The papers decode in worker processes, which are taken to keep up.
        pixels = loop.read(paths).pin_memory()
        return lambda: loop.step(pixels, labels)
    return lambda: loop.step(loop.read(paths), labels)


def whole_run(config: dict[str, Any]) -> int:
    """The command from its start to its leaderboard. Returns the number of epochs."""
    with TemporaryDirectory() as out:
        (path := Path(out, "run.yaml")).write_text(json.dumps(config))
        subprocess.run([sys.executable, "-m", "gcdbench", "run", path, "--out", out], check=True)
    return config["training"]["epochs"]


def test_matrix_product(measure: Measure) -> None:
    """The machine's peak, against which a profile is read."""
    square = torch.randn(4096, 4096, device=hardware.device())
    precision = host.best_precision()  # It calls nvidia-smi, which takes longer than the product.

    def multiply() -> None:
        with hardware.autocast(precision):
            square @ square

    measure("137 GFLOP of matrix product", multiply, rounds=10)


def test_decoding(measure: Measure, files: Files) -> None:
    """What a live step needs of the CPUs, which must keep up with a GPU."""
    stage = training(settings(files, LIVE))
    rows, random = np.arange(BATCH), np.random.default_rng(0)
    views = measure("decoding a batch", lambda: stage.source.training_views(rows, random, 2), rounds=3)
    assert len(views.pixels) == 2 * BATCH


def test_bank_building(measure: Measure, files: Files) -> None:
    stages = training(settings(files, {})).needs
    assert all(stage.state() == "missing" for stage in stages)
    measure(
        "bank, a view of an image",
        lambda: [each.ensure(unwatched) for each in stages],
        per=len(stages) * BATCH,
    )


def test_one_block(measure_in_turns: Measure, files: Files) -> None:
    """The whole run finds its bank in the cache, and each of its epochs has one step."""
    on_a_bank = settings(files, {})
    works = {
        "bank step": repeated(our_step(training(on_a_bank)), 20),
        "step of a whole run": lambda: whole_run(on_a_bank),
        "plain step": repeated(plain_step(files, 1)),
        "live step": repeated(our_step(training(settings(files, LIVE)))),
    }
    measure_in_turns(
        works, warmed=works.keys() - {"step of a whole run"}, profiled=("bank step", "live step")
    )


def test_two_blocks(measure_in_turns: Measure, files: Files) -> None:
    """The consensus FFN has its defaults. Briefly trained primitives and fits do not change a step's time."""
    fitted = CONSENSUS | {"ffn.init": "fitted", "ffn.fit.steps": 1, "ffn.fit.batch_size": 1}
    works = {
        "bank step, two blocks": repeated(our_step(training(settings(files, TWO_BLOCKS)))),
        "plain step, two blocks": repeated(plain_step(files, 2)),
        "consensus step": repeated(our_step(training(settings(files, CONSENSUS)))),
        "consensus step, fitted": repeated(our_step(training(settings(files, fitted)))),
    }
    measure_in_turns(works, warmed=works, profiled=works.keys() - {"plain step, two blocks"})

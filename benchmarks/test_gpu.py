"""What only a GPU shows: each method's step, the planner's estimate of its memory, and a full-size run."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

import gcdbench
from conftest import Measure, Weights
from gcdbench.core import registry
from gcdbench.engine import hardware
from gcdbench.engine.views import resident
from gcdbench.grid.memory import step_bytes
from test_steps import (
    CONSENSUS,
    LIVE,
    TWO_BLOCKS,
    Files,
    epoch_of,
    made_up_photos,
    settings,
    training,
)

SMALL = {"backbone.name": "dinov2-vits14", "backbone.image_size": 112}
AT_BOTH_PRECISIONS = {
    "two blocks": TWO_BLOCKS,
    "four blocks": {"backbone.trained_blocks": 4},
    "moe": TWO_BLOCKS | {"ffn.name": "moe"},
    "consensus": CONSENSUS,
    "live views": LIVE,
    "sptnet": {"method.name": "sptnet", "training.views": "live"},
}
STEPS: dict[str, dict[str, Any]] = {
    **{
        name: {"method.name": name}
        for name in registry.names("method")
        if name not in ("frozen", "sptnet", "happy")
    },
    **{f"simgcd + {name}": {"addons": [name]} for name in registry.names("addon")},
    **AT_BOTH_PRECISIONS,
    **{
        f"{name}, float32": own | {"training.precision": "float32"}
        for name, own in AT_BOTH_PRECISIONS.items()
    },
    "ViT-S at 112 px": SMALL,
    "ViT-S at 112 px, consensus": CONSENSUS | SMALL,
    "448 px, two blocks": TWO_BLOCKS | {"backbone.image_size": 448},
    "batches of 512": {"training.batch_size": 512},
    "batches of 512, live views": {"training.batch_size": 512, "training.views": "live"},
    "batches of 512, consensus": CONSENSUS | {"training.batch_size": 512},
    "consensus, ranked within tokens": CONSENSUS | {"ffn.rank": "within-token"},
    "all blocks": {"backbone.trained_blocks": 12, "training.views": "live"},
}


@pytest.fixture(autouse=True)
def _on_an_empty_gpu() -> Iterator[None]:
    if not hardware.gpus():
        pytest.skip("needs --gpu")
    yield
    resident.release()


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory, weights: Weights) -> Files:
    return Files(made_up_photos(tmp_path_factory.mktemp("photos"), 512, 64), weights)


@pytest.mark.parametrize("name", STEPS)
def test_step(name: str, measure: Measure, files: Files, capsys: Any) -> None:
    """Nothing else may use the card, since all of it but the bank and the images counts as the step's."""
    stage = training(settings(files, {"training.epochs": 2} | STEPS[name]))
    epoch = epoch_of(stage)
    gc.collect()
    torch.cuda.empty_cache()
    measure(f"GPU step: {name}", epoch, rounds=3, per=512 // stage.spec.training.batch_size)
    free, total = torch.cuda.mem_get_info()
    kept = (getattr(each, "on_the_card", each) for each in resident._on_the_card.values())
    taken = total - free - sum(each.nbytes for each in kept)
    with capsys.disabled():
        print(f"{name}: takes {taken / 1e9:.1f} GB, and the estimate is {step_bytes(stage) / 1e9:.1f} GB")
    assert taken <= step_bytes(stage)


def test_runs_of_cubs_size(measure: Measure, weights: Weights, tmp_path: Path) -> None:
    """Twelve live SimGCD runs of 200 epochs on 5,994 images of 200 classes, as `gcdbench.run` makes them."""
    files = Files(made_up_photos(tmp_path / "photos", 5994, 200), weights)
    config = settings(files, LIVE) | {"grid": {"training.lr": [0.01 * (1 + n) for n in range(12)]}}
    outcome = measure("12 live runs of CUB's size", lambda: gcdbench.run(config, tmp_path / "out"))
    assert len(outcome.records) == 12

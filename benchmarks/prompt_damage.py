"""How much SPTNet's prompt disturbs a network, judged on labelled images alone.

Usage: python benchmarks/prompt_damage.py CONFIG DIR, where DIR holds the config's finished SPTNet run.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from gcdbench.components.network.inputs import Inputs
from gcdbench.config.grid import GridSpec
from gcdbench.core.files import cache_folder
from gcdbench.engine import host
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.train.model import Model
from gcdbench.store.records import OutputFolder

_IMAGES = 256


@torch.no_grad()
def neighbour_accuracy(model: Model, pixels: torch.Tensor, labels: torch.Tensor) -> float:
    """The percentage of images whose nearest other image has their class."""
    f = F.normalize(model.encoder(Inputs(pixels=pixels)).features, dim=1)
    return 100 * float((labels[(f @ f.T).fill_diagonal_(-1).argmax(dim=1)] == labels).float().mean())


def main(config: str, out: str) -> None:
    specs = [spec for spec in GridSpec.load(config).runs() if spec.method.name == "sptnet"]
    training = bind(specs, OutputFolder(Path(out)), cache_folder(), host.best_precision())[0].training
    trainer, trained = training.trainer(), training.trained_model()
    # The labelled images of the first classes, so that each has others of its class.
    by_class = trainer.labels.argsort(stable=True)
    rows = by_class[trainer.labels[by_class] >= 0][:_IMAGES]
    pixels = trainer.source.centre_crops(rows.numpy()).pixels
    labels, parent = trainer.labels[rows].to(pixels.device), trainer.model
    for name, model, seen in [
        ("parent, no prompt", parent, pixels),
        ("parent, starting prompt", parent, parent.method.change_pixels(pixels, None)),
        ("parent, trained prompt", parent, trained.method.change_pixels(pixels, None)),
        ("SPTNet, no prompt", trained, pixels),
    ]:
        print(f"{name}: {neighbour_accuracy(model, seen, labels):.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""SPTNet, as its authors' code computes it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from gcdbench.config.parents import ChildParams
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Setup, Turn
from gcdbench.methods.simgcd import SimGCD
from gcdbench.methods.sptnet_prompts import PixelPrompt

_FRAME = 30 / 224
_RECIPES = {  # epsilon, the prompt's rate, the model's rate and the frame
    "cub": (2.0, 25.0, 0.05, _FRAME),
    "cars": (1.0, 10.0, 0.05, _FRAME),
    "aircraft": (1.0, 1.0, 0.05, _FRAME),
    "herbarium19": (1.0, 0.5, 0.01, _FRAME),
    "cifar10": (1.0, 1.0, 0.003, 0.0),
    "cifar100": (1.0, 5.0, 0.003, 0.0),
    "imagenet100": (1.0, 5.0, 0.003, _FRAME),
}
_LONGEST_WARMUP = 0.1
"""As a share of the run. No published recipe comes near it."""


@register("method", "sptnet")
class SPTNet(SimGCD):
    """Continues a SimGCD run, training a pixel prompt and the model in turns."""

    citation = (
        "Wang et al., SPTNet: An Efficient Alternative Framework for Generalized Category Discovery with "
        "Spatial Prompt Tuning, ICLR 2024"
    )
    parent_method = "simgcd"
    reads = frozenset({"class_token", "pixels"})

    class Params(SimGCD.Params, ChildParams):
        shared_with_parent: ClassVar[tuple[str, ...]] = ("hidden_width", "projection_width")

        teacher_warmup: float = Field(0.01, ge=0, le=1, description="share of the epochs; 10 of 1000")
        rim: int = Field(1, ge=1, description="pixels of the prompt around every patch")
        frame: float = Field(_FRAME, ge=0, le=0.5, description="the frame's width, as a share of the image's")
        prompt_deviation: float = Field(1.0, ge=0, description="of the noise that the prompt starts as")
        prompt_lr: float = Field(5.0, gt=0, description="the prompt's rate after a whole warm-up; by dataset")
        prompt_warmup_steps: int = Field(1000, ge=0, description="cut off after a tenth of the run")
        phase_steps: int = Field(20, ge=1, description="steps in a turn; at most half an epoch")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        size = setup.image_size
        self.prompt = nn.Sequential(PixelPrompt(size, setup.patch_size, params.rim, params.prompt_deviation))
        if params.frame:
            frame = max(1, round(params.frame * size))
            self.prompt.append(PixelPrompt(size, size, frame, params.prompt_deviation))
        self.steps, self.total_steps = setup.steps, setup.epochs * setup.steps
        self.phase_steps = max(1, min(params.phase_steps, setup.steps // 2))
        # A short run cuts the warm-up off and keeps its slope: a steeper one makes the prompt diverge.
        self.warmup_steps = min(params.prompt_warmup_steps, max(1, int(_LONGEST_WARMUP * self.total_steps)))
        self.peak_rate = params.prompt_lr * (self.warmup_steps or 1) / (params.prompt_warmup_steps or 1)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        epsilon, prompt_lr, lr, frame = _RECIPES.get(dataset, _RECIPES["imagenet100"])
        return {
            "method": {"entropy_weight": epsilon, "prompt_lr": prompt_lr, "frame": frame},
            "training": {"epochs": 1000, "lr": lr, "final_lr_fraction": 0.1, "weight_decay": 5e-4},
        }

    def own_optimisers(self) -> Mapping[str, torch.optim.Optimizer]:
        return {"prompt": torch.optim.SGD(self.prompt.parameters(), self.params.prompt_lr, momentum=0.9)}

    def turn(self, batch: Batch) -> Turn:
        # The pattern restarts every epoch, unless an epoch is too short to hold both turns.
        position = batch.step if self.steps > 1 else batch.epoch
        if (position + 1) // self.phase_steps % 2:
            return Turn("model")
        return Turn("prompt", self.prompt_rate(batch.epoch * self.steps + batch.step))

    def prompt_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak_rate * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak_rate * (1 + math.cos(math.pi * progress)) / 2

    def change_pixels(self, pixels: Tensor, batch: Batch | None) -> Tensor:
        if batch is None or self.turn(batch).optimiser == "prompt":
            return self.prompt(pixels)
        crop, _ = pixels.chunk(2)  # the model's two views are one crop, without and with the prompt
        return torch.cat([crop, self.prompt(crop)])

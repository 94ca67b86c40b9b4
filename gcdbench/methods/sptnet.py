"""SPTNet: spatial prompt tuning of a trained SimGCD model."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from gcdbench.config.parents import ChildParams
from gcdbench.core.papers import Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Setup, Turn
from gcdbench.methods.simgcd import SimGCD


class _Recipe(NamedTuple):
    entropy_weight: float
    prompt_lr: float
    model_lr: float
    frame: float


_FRAME = 30 / 224  # The authors' frame is 30 pixels wide, on images of 224.
_RECIPES = {
    "cub": _Recipe(2.0, 25.0, 0.05, _FRAME),
    "cars": _Recipe(1.0, 10.0, 0.05, _FRAME),
    "aircraft": _Recipe(1.0, 1.0, 0.05, _FRAME),
    "herbarium19": _Recipe(1.0, 0.5, 0.01, _FRAME),
    "cifar10": _Recipe(1.0, 1.0, 0.003, 0.0),
    "cifar100": _Recipe(1.0, 5.0, 0.003, 0.0),
    "imagenet100": _Recipe(1.0, 5.0, 0.003, _FRAME),
}
_LONGEST_WARMUP = 0.1
"""The largest fraction of a run that the prompts' warm-up may take. No published recipe comes near it."""


@register("method", "sptnet")
class SPTNet(SimGCD):
    """Continues a finished SimGCD run, training pixel prompts and the model in alternation.

    Wang et al., "SPTNet: An Efficient Alternative Framework for Generalized Category Discovery with Spatial
    Prompt Tuning", ICLR 2024.

    A prompt is a learned pattern that is added to every normalised image. There are two: the patch prompt
    covers the rim of each patch, and the frame prompt covers the border of the whole image.

        loss = SimGCD's loss, on prompted images

    Training alternates between two phases of `phase_steps` steps each:

    - In the prompt phase, both views are prompted, and only the prompts are updated.
    - In the model phase, the two views are the same crop without and with the prompts, and only the model
      is updated. Any further views that a subclass declares are prompted.

    An image is assigned to the class with the largest logit for its prompted centre crop.
    """

    title = "SPTNet"
    protocols = frozenset({"static"})
    citation = (
        "Wang et al., SPTNet: An Efficient Alternative Framework for Generalized Category Discovery with "
        "Spatial Prompt Tuning, ICLR 2024"
    )
    parent_method = "simgcd"
    reads = frozenset({"class_token", "pixels"})

    class Params(SimGCD.Params, ChildParams):
        shared_with_parent: ClassVar[tuple[str, ...]] = ("hidden_width", "projection_width")

        teacher_warmup: float = Field(
            0.01,
            ge=0,
            le=1,
            description="Fraction of the epochs over which the teacher's temperature moves from its start "
            "to its end. The authors use 10 of 1,000 epochs.",
        )
        rim: int = Field(1, ge=1, description="Width in pixels of the prompt on the rim of each patch.")
        frame: float = Field(
            _FRAME,
            ge=0,
            le=0.5,
            description="Width of the prompt on the image's border, as a fraction of the image size. "
            "0 leaves that prompt out. The default depends on the dataset.",
        )
        prompt_deviation: float = Field(
            1.0, ge=0, description="Standard deviation of the Gaussian noise that initialises the prompts."
        )
        prompt_lr: float = Field(
            5.0,
            gt=0,
            description="Learning rate of the prompts after a full warm-up. "
            "The default depends on the dataset.",
        )
        prompt_warmup_steps: int = Field(
            1000,
            ge=0,
            description="Number of steps over which the prompts' learning rate warms up. "
            "The warm-up stops early if it would take more than a tenth of the run.",
        )
        phase_steps: int = Field(
            20,
            ge=1,
            description="Number of steps before training switches between the prompts and the model. "
            "A phase lasts at most half an epoch.",
        )

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        size = setup.image_size
        self.prompt = nn.Sequential(PixelPrompt(size, setup.patch_size, params.rim, params.prompt_deviation))
        if params.frame:
            frame_width = max(1, round(params.frame * size))
            self.prompt.append(PixelPrompt(size, size, frame_width, params.prompt_deviation))

        self.steps, self.total_steps = setup.steps, setup.epochs * setup.steps
        self.phase_steps = max(1, min(params.phase_steps, setup.steps // 2))
        # A short run stops the warm-up early, at a lower learning rate. A steeper warm-up would reach the
        # full learning rate, but it makes the prompts diverge.
        self.warmup_steps = min(params.prompt_warmup_steps, max(1, int(_LONGEST_WARMUP * self.total_steps)))
        self.peak_rate = params.prompt_lr * (self.warmup_steps or 1) / (params.prompt_warmup_steps or 1)

    @classmethod
    def recipe(cls, dataset: str) -> Mapping[str, Any]:
        """Return the authors' settings for the dataset. Other datasets get those of ImageNet-100."""
        entropy_weight, prompt_lr, model_lr, frame = _RECIPES.get(dataset, _RECIPES["imagenet100"])
        return {
            "method": {"entropy_weight": entropy_weight, "prompt_lr": prompt_lr, "frame": frame},
            "training": {"epochs": 1000, "lr": model_lr, "final_lr_fraction": 0.1, "weight_decay": 5e-4},
        }

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors give their settings for every benchmark."""
        keys = ("method.entropy_weight", "method.prompt_lr", "method.frame", "training.lr")
        return Paper() if dataset in _RECIPES else Paper(unknown=keys)

    def own_optimisers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Give the prompts their own SGD, without weight decay."""
        return {"prompt": torch.optim.SGD(self.prompt.parameters(), self.params.prompt_lr, momentum=0.9)}

    def turn(self, batch: Batch) -> Turn:
        """Choose whether this step updates the prompts or the model."""
        # The alternation restarts with every epoch. If an epoch has only one step, whole epochs alternate.
        position = batch.step if self.steps > 1 else batch.epoch
        phase = (position + 1) // self.phase_steps  # As in the authors' code, the first is one step short.
        if phase % 2 == 1:
            return Turn("model")
        return Turn("prompt", self.prompt_rate(batch.epoch * self.steps + batch.step))

    def prompt_rate(self, step: int) -> float:
        """Return the prompts' learning rate: a linear warm-up, followed by a cosine decay to 0.

        Args:
            step: The number of steps since training began, counting those of both phases.

        Returns:
            The learning rate for that step.
        """
        if step < self.warmup_steps:
            return self.peak_rate * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak_rate * (1 + math.cos(math.pi * progress)) / 2

    def change_pixels(self, pixels: Tensor, batch: Batch | None) -> Tensor:
        """Add the prompts to the images. In the model phase, the first view stays without them."""
        if batch is None or self.turn(batch).optimiser == "prompt":
            return self.prompt(pixels)
        # The authors discard the second crop here, and put the prompted first crop in its place.
        first, *others = pixels.chunk(len(self.views))
        return torch.cat([first, *(self.prompt(view) for view in (first, *others[1:]))])


class PixelPrompt(nn.Module):
    """Learned values that are added to the rim of each square tile of an image.

    Args:
        image_size: The side of the images, in pixels.
        tile: The side of a tile: the patch size for the patch prompt, and the image size for the frame.
        rim: The width of the rim, in pixels.
        deviation: The standard deviation of the initial values.
    """

    places: Tensor
    """The index of each learned value in a flattened image."""

    def __init__(self, image_size: int, tile: int, rim: int, deviation: float) -> None:
        super().__init__()
        offsets = torch.arange(image_size) % tile
        near_edge = (offsets < rim) | (offsets >= tile - rim)
        on_rim = (near_edge[:, None] | near_edge).expand(3, -1, -1)
        # Indices are stored instead of the mask, as the gradient through a mask would synchronise the GPU.
        self.register_buffer("places", on_rim.flatten().nonzero().flatten(), persistent=False)
        self.values = nn.Parameter(deviation * torch.randn(len(self.places)))

    def forward(self, pixels: Tensor) -> Tensor:
        """Add the prompt to images of shape `(N, 3, image_size, image_size)`."""
        prompt = self.values.new_zeros(pixels[0].numel()).index_add(0, self.places, self.values)
        return pixels + prompt.view(pixels.shape[1:])

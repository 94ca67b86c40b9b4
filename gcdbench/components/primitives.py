"""ConGCD's visual primitives (Eq. 2-5): slots that compete to explain an image's patch tokens."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.precision import full_precision
from gcdbench.components.upstream import MaskStage, UpstreamData
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import stream
from gcdbench.core.settings import Seed, Settings

_EPSILON = 1e-8
_LEAST_MASK_CONTRAST = 0.1
"""Masks count as uniform until the largest has gone this share of the way from 1/K to 1."""


class PrimitiveSettings(Settings):
    """The settings under `ffn.primitives`."""

    iterations: int = Field(3, ge=1, le=100, description="Number T of rounds of slot attention.")
    slot_width: int = Field(64, ge=2, le=8192, description="Size of a slot.")
    decoder_width: int = Field(128, ge=1, le=8192, description="Size of the decoder's hidden layers.")
    epochs: int = Field(400, ge=1, le=1_000_000, description="Number of passes over the centre crops.")
    batch_size: int = Field(64, ge=1, description="Number of images in a step.")
    lr: float = Field(5e-4, gt=0, description="Adam's learning rate.")
    max_images: int = Field(10_000, ge=1, description="The primitives train on at most this many images.")
    seed: Seed | None = Field(
        None,
        description="Seed of the primitives. By default it is the run's. With a number, seeds share them.",
    )


class SlotAttention(nn.Module):
    """Each slot has its own Gaussian, so that slot k can mean the same thing in every image."""

    def __init__(self, width: int, slots: int, slot_width: int, iterations: int) -> None:
        super().__init__()
        self.iterations = iterations
        self.mean = nn.Parameter(torch.randn(slots, slot_width))
        self.log_deviation = nn.Parameter(torch.zeros(slots, slot_width))
        self.slot_norm = nn.LayerNorm(slot_width)
        self.query = nn.Linear(slot_width, slot_width, bias=False)
        self.key = nn.Linear(width, slot_width, bias=False)
        self.value = nn.Linear(width, slot_width, bias=False)
        self.update = nn.GRUCell(slot_width, slot_width)

    def draw_noise(self, images: int) -> Tensor:
        return self.mean.new_empty(images, *self.mean.shape).normal_()

    def forward(self, z: Tensor, noise: Tensor | None = None) -> Tensor:
        """Returns the slots (B, K, slot width). They start at their means, unless `draw_noise`'s is given."""
        slots = self.mean.expand(len(z), -1, -1)
        if noise is not None:
            slots = slots + self.log_deviation.exp() * noise
        keys, values = self.key(z), self.value(z)
        for _ in range(self.iterations):
            scores = self.query(self.slot_norm(slots)) @ keys.mT / keys.shape[-1] ** 0.5
            claims = _softmax_over_slots(scores) + _EPSILON
            means = (claims / claims.sum(dim=2, keepdim=True)) @ values
            slots = self._updated(means, slots)
        return slots

    @full_precision
    def _updated(self, means: Tensor, slots: Tensor) -> Tensor:
        return self.update(means.flatten(0, 1), slots.flatten(0, 1)).view_as(means)


class BroadcastDecoder(nn.Module):
    """An MLP on slot + position, which gives a reconstruction and a mask logit for each pair."""

    def __init__(self, width: int, patches: int, slot_width: int, hidden_width: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.randn(patches, slot_width) * 0.02)
        self.first = nn.Linear(slot_width, hidden_width)
        self.second = nn.Linear(hidden_width, hidden_width)
        self.logit = nn.Linear(hidden_width, 1, bias=False)  # a bias would cancel in the softmax
        self.reconstruction = nn.Linear(hidden_width, width)

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Masks (images, slots, patches), and the hidden vectors that they came from."""
        # The first layer is linear, so slots and positions go through it apart, not once a pair.
        first = self.first(slots)[:, :, None] + F.linear(self.position, self.first.weight)
        hidden = F.relu(self.second(F.relu(first)))
        return _softmax_over_slots(self.logit(hidden).squeeze(-1)), hidden

    def reconstruct(self, slots: Tensor) -> Tensor:
        masks, hidden = self(slots)
        # The last layer is linear and the masks sum to 1, so it is applied once, to the mixture.
        return self.reconstruction((masks[..., None] * hidden).sum(dim=1))


class PrimitiveModel(nn.Module):
    """Slot attention with a decoder that rebuilds the patch tokens. The decoder's softmax gives the masks."""

    def __init__(self, width: int, patches: int, slots: int, settings: PrimitiveSettings) -> None:
        super().__init__()
        self.slots = SlotAttention(width, slots, settings.slot_width, settings.iterations)
        self.decoder = BroadcastDecoder(width, patches, settings.slot_width, settings.decoder_width)

    def loss(self, patches: Tensor, noise: Tensor | None = None) -> Tensor:
        z = _normalised(patches)
        return F.mse_loss(self.decoder.reconstruct(self.slots(z, noise)).to(z.dtype), z)

    @torch.no_grad()
    def masks(self, patches: Tensor) -> Tensor:
        """(images, patches, slots), summing to 1 over slots. Without noise, so that they can be cached."""
        masks, _ = self.decoder(self.slots(_normalised(patches)))
        return masks.mT


class Primitives(MaskStage):
    """Trains the primitive model on centre crops, without labels.

    Args:
        slots: The number K of primitives.
        settings: The settings under `ffn.primitives`.
    """

    kind = "primitives"

    def __init__(self, slots: int, settings: PrimitiveSettings) -> None:
        self.mask_count, self.settings = slots, settings
        self.epochs, self.seed, self.max_images = settings.epochs, settings.seed or 0, settings.max_images
        self.follows_run_seed = settings.seed is None

    def __str__(self) -> str:
        return f"primitives, K={self.mask_count}"

    def identity(self) -> Any:
        return [self.mask_count, self.settings.identity()]

    def build(self, backbone: Backbone) -> PrimitiveModel:
        return PrimitiveModel(backbone.architecture.width, backbone.patches, self.mask_count, self.settings)

    def optimiser(self, model: PrimitiveModel) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), self.settings.lr, fused=True)

    def train_epoch(
        self, model: PrimitiveModel, optimiser: torch.optim.Optimizer, data: UpstreamData, epoch: int
    ) -> float:
        def step(patches: Tensor, noise: Tensor) -> Tensor:
            with data.autocast():
                loss = model.loss(patches, noise)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        take_step = data.replayed(step, optimiser)
        order, sums = stream(self.seed, "sampler", epoch).permutation(data.count), []
        for start in range(0, data.count, self.settings.batch_size):
            rows = order[start : start + self.settings.batch_size]
            loss = take_step(_patches(model, data.centre_crops(rows)), model.slots.draw_noise(len(rows)))
            sums.append(loss * len(rows))
        if not (total := torch.stack(sums).sum()).isfinite():
            raise TrainingError("The primitive model's loss is not finite. Lower ffn.primitives.lr.")
        return float(total) / data.count

    def initialise(self, encoder: Any, weights: Mapping[str, Tensor]) -> None:
        assert encoder.primitives is not None
        encoder.primitives.load_state_dict(weights)

    def diagnostics(self, model: PrimitiveModel, data: UpstreamData) -> dict[str, float]:
        """The largest mask of a patch, averaged over all patches. It is 1/K where masks are uniform."""
        peaks = []
        for inputs in data.all_centre_crops():
            with data.autocast():
                peaks.append(model.masks(_patches(model, inputs)).amax(dim=-1).mean(dim=1))
        return {"mask_peak": float(torch.cat(peaks).mean())}

    def warnings(self, diagnostics: Mapping[str, float]) -> dict[str, str]:
        peak, uniform = diagnostics["mask_peak"], 1 / self.mask_count
        if peak >= uniform + _LEAST_MASK_CONTRAST * (1 - uniform):
            return {}
        return {
            "uniform-masks": f"The masks are almost uniform: the largest averages {peak:.2f}, and 1/K is "
            f"{uniform:.2f}. Raise ffn.primitives.epochs."
        }


def _patches(model: PrimitiveModel, inputs: Inputs) -> Tensor:
    assert inputs.tokens is not None
    return inputs.tokens[:, -len(model.decoder.position) :]


def _normalised(patches: Tensor) -> Tensor:
    return F.layer_norm(patches, patches.shape[-1:])


@full_precision
def _softmax_over_slots(logits: Tensor) -> Tensor:
    return logits.softmax(dim=1)

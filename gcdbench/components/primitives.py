"""ConGCD's visual primitives (Eq. 2-5): slots that compete to explain an image's patch tokens."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.precision import full_precision
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import stream
from gcdbench.core.settings import Seed, Settings

_EPSILON = 1e-8


class PrimitiveSettings(Settings):
    iterations: int = Field(3, ge=1, description="rounds of slot attention (T)")
    slot_width: int = Field(64, ge=2, description="width of a slot")
    decoder_width: int = Field(128, ge=1, description="width of the decoder's hidden layers")
    epochs: int = Field(400, ge=1, description="passes over the centre crops")
    batch_size: int = Field(64, ge=1, description="images a step")
    lr: float = Field(5e-4, gt=0, description="Adam's rate")
    max_images: int = Field(10_000, ge=1, description="train on at most so many images")
    seed: Seed = Field(0, description="apart from the run's seed, so that seeds share one model")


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

    def forward(self, z: Tensor, noise: bool) -> Tensor:
        slots = self.mean.expand(len(z), -1, -1)
        if noise:
            slots = slots + self.log_deviation.exp() * torch.randn_like(slots)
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
    def __init__(self, width: int, patches: int, slots: int, settings: PrimitiveSettings) -> None:
        super().__init__()
        self.slots = SlotAttention(width, slots, settings.slot_width, settings.iterations)
        self.decoder = BroadcastDecoder(width, patches, settings.slot_width, settings.decoder_width)

    def loss(self, patches: Tensor) -> Tensor:
        z = _normalised(patches)
        return F.mse_loss(self.decoder.reconstruct(self.slots(z, noise=True)).to(z.dtype), z)

    @torch.no_grad()
    def masks(self, patches: Tensor) -> Tensor:
        """(images, patches, slots), summing to 1 over slots. Without noise, so that they can be cached."""
        masks, _ = self.decoder(self.slots(_normalised(patches), noise=False))
        return masks.mT


def train_epoch(
    loss_of: Callable[[NDArray[np.int64]], Tensor],
    optimiser: torch.optim.Optimizer,
    images: int,
    settings: PrimitiveSettings,
    epoch: int,
) -> float:
    """Gives the mean loss. `loss_of` takes a batch's row numbers."""
    order, sums = stream(settings.seed, "sampler", epoch).permutation(images), []
    for start in range(0, images, settings.batch_size):
        rows = order[start : start + settings.batch_size]
        (loss := loss_of(rows)).backward()
        optimiser.step()
        optimiser.zero_grad()
        sums.append(loss.detach() * len(rows))
    if not (total := torch.stack(sums).sum()).isfinite():
        raise TrainingError("The primitive model's loss is not finite. Lower ffn.primitives.lr.")
    return float(total) / images


def _normalised(patches: Tensor) -> Tensor:
    return F.layer_norm(patches, patches.shape[-1:])


@full_precision
def _softmax_over_slots(logits: Tensor) -> Tensor:
    return logits.softmax(dim=1)

"""SPTNet's prompts: learned values added to some pixels of every normalised image."""

import torch
from torch import Tensor, nn


class PixelPrompt(nn.Module):
    """On the rim of every square tile. One tile as large as the image makes a frame."""

    places: Tensor

    def __init__(self, image_size: int, tile: int, rim: int, deviation: float) -> None:
        super().__init__()
        offsets = torch.arange(image_size) % tile
        on_rim = (offsets < rim) | (offsets >= tile - rim)
        where = (on_rim[:, None] | on_rim).expand(3, -1, -1)
        # As positions, since the gradient through a mask would make a GPU wait.
        self.register_buffer("places", where.flatten().nonzero().flatten(), persistent=False)
        self.values = nn.Parameter(deviation * torch.randn(len(self.places)))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels + self.values.new_zeros(pixels[0].numel()).index_add(0, self.places, self.values).view(
            pixels.shape[1:]
        )

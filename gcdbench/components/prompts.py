"""SPTNet's prompts: learned values added to some pixels of every normalised image."""

import torch
from torch import Tensor, nn


class PixelPrompt(nn.Module):
    """On the rim of every square tile. One tile as large as the image makes a frame."""

    where: Tensor

    def __init__(self, image_size: int, tile: int, rim: int, deviation: float) -> None:
        super().__init__()
        offsets = torch.arange(image_size) % tile
        on_rim = (offsets < rim) | (offsets >= tile - rim)
        self.register_buffer("where", (on_rim[:, None] | on_rim).expand(3, -1, -1).clone(), persistent=False)
        self.values = nn.Parameter(deviation * torch.randn(int(self.where.sum())))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels + self.values.new_zeros(self.where.shape).masked_scatter(self.where, self.values)

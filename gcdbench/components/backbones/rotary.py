"""Gives timm's ViTs with rotary positions, such as DINOv3 and EVA-02, the blocks of a plain ViT."""

from typing import Any

import torch
from torch import Tensor, nn


def as_plain_vit(model: Any) -> Any:
    """Stores the rotations in the blocks, which is possible because the image size is fixed."""
    size = model.patch_embed.img_size
    with torch.no_grad():
        _, rotations = model._pos_embed(model.patch_embed(torch.zeros(1, 3, *size)))
    by_block = getattr(model, "rope_mixed", False)
    model.blocks = nn.Sequential(
        *(
            _Block(block, rotations[index] if by_block else rotations)
            for index, block in enumerate(model.blocks)
        )
    )
    return model


class _Block(nn.Module):
    def __init__(self, block: Any, rotations: Tensor | None) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = (
            block.norm1,
            _Attention(block.attn, rotations),
            _Scale(block.gamma_1),
        )
        self.norm2, self.mlp, self.ls2 = block.norm2, block.mlp, _Scale(block.gamma_2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class _Attention(nn.Module):
    rotations: Tensor | None

    def __init__(self, attention: Any, rotations: Tensor | None) -> None:
        super().__init__()
        self.attention = attention
        self.register_buffer("rotations", rotations, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.rotations is not None:  # prompts come before the patches, and have no position either
            self.attention.num_prefix_tokens = x.shape[1] - self.rotations.shape[-2]
        return self.attention(x, rope=self.rotations)


class _Scale(nn.Module):
    def __init__(self, gamma: nn.Parameter | None) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, x: Tensor) -> Tensor:
        return x if self.gamma is None else x * self.gamma

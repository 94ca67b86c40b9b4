"""The frozen first blocks of a backbone. A token bank stands in for them, or a group shares them."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.components.compiling import compiled
from gcdbench.components.network.layers import is_unchanged, layer_types
from gcdbench.components.pieces import rows_at_once
from gcdbench.components.precision import quick_attention

_PATCHES_AT_ONCE = 1024
"""On a CPU the frozen blocks run on pieces of this size, whose activations stay in the core's cache."""


class Prefix(nn.Module):
    """The patch embedding and the first `cut` blocks of a timm ViT, frozen. It maps pixels to tokens."""

    def __init__(self, model: Any, cut: int) -> None:
        super().__init__()
        self.model, self.cut = model.requires_grad_(False).eval(), cut
        model.blocks = model.blocks[:cut]
        self.compiles = False
        """Whether the steps of a method that changes pixels, such as SPTNet, take a compiled path."""
        self._known_layers, self._known_checksum = layer_types(self), self._checksum()

    @property
    def is_as_pretrained(self) -> bool:
        """Whether no component has changed, hooked or unfrozen any of it, so that a copy can stand in."""
        unchanged = is_unchanged(self, self._known_layers)
        is_frozen = not any(weight.requires_grad for weight in self.parameters())
        return unchanged and is_frozen and self._checksum() == self._known_checksum

    def _checksum(self) -> int:
        """Adds up the weights' bytes as whole numbers, which gives the same sum on any device."""
        words = (weight.detach().flatten().view(torch.int16) for weight in self.parameters())
        return int(sum(each.sum(dtype=torch.int32).long() for each in words))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tokens_at(pixels, [self.cut], compiles=self.compiles and torch.is_grad_enabled())[
            self.cut
        ]

    def tokens_at(
        self, pixels: Tensor, cuts: Collection[int], *, compiles: bool = False
    ) -> dict[int, Tensor]:
        """Gives the tokens (rows, T, D) after each of several numbers of blocks, in one pass."""
        images = rows_at_once(pixels, self.model.patch_embed.num_patches, _PATCHES_AT_ONCE)
        with quick_attention(pixels):
            pieces = [self._tokens_at(piece, cuts, compiles) for piece in pixels.split(images)]
        return (
            pieces[0] if len(pieces) == 1 else {cut: torch.cat([own[cut] for own in pieces]) for cut in cuts}
        )

    def _tokens_at(self, pixels: Tensor, cuts: Collection[int], compiles: bool) -> dict[int, Tensor]:
        model = self.model
        tokens = model._pos_embed(model.patch_embed(pixels))
        # With rotary position embeddings, timm returns those beside the tokens.
        tokens = model.norm_pre(tokens[0] if isinstance(tokens, tuple) else tokens)
        found = {0: tokens} if 0 in cuts else {}
        for count, block in enumerate(list(model.blocks)[: max(cuts)], start=1):
            tokens = compiled(_apply, block, tokens) if compiles else block(tokens)
            if count in cuts:
                found[count] = tokens
        return found

    def with_bf16_matrices(self) -> "Prefix":
        """Returns a copy that gives the same tokens under autocast, without casting at each call."""
        twin = copy.deepcopy(self)
        for layer in twin.model.blocks.modules():
            if type(layer) is nn.Linear:
                layer.bfloat16()
        return twin


def _apply(block: nn.Module, tokens: Tensor) -> Tensor:
    """Every block goes through this one function, so that one compilation serves all of them."""
    return block(tokens)

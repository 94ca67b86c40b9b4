"""A backbone cut in two: the frozen prefix, which a token bank can stand in for, and the trained tail."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFNParams
from gcdbench.components.ffn.standard import Standard
from gcdbench.components.network.tail import Encoded, Tail, TailBlock
from gcdbench.components.primitives import PrimitiveModel
from gcdbench.core import registry
from gcdbench.core.registry import ComponentSpec, Read

_PATCHES_AT_ONCE = 1024
"""On a CPU, so that a block's activations stay in the cache."""


@dataclass(frozen=True)
class Inputs:
    """Normalised pixels, or the prefix's tokens with their masks."""

    pixels: Tensor | None = None
    tokens: Tensor | None = None
    masks: Tensor | None = None


class Prefix(nn.Module):
    def __init__(self, model: Any, cut: int) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        model.blocks = model.blocks[:cut]

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.is_cuda:
            return self._tokens(pixels)
        images = max(1, _PATCHES_AT_ONCE // self.model.patch_embed.num_patches)
        return torch.cat([self._tokens(chunk) for chunk in pixels.split(images)])

    def _tokens(self, pixels: Tensor) -> Tensor:
        model = self.model
        tokens = model._pos_embed(model.patch_embed(pixels))
        # A model with rotary positions gives those too.
        return model.blocks(model.norm_pre(tokens[0] if isinstance(tokens, tuple) else tokens))


class Encoder(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        ffn: ComponentSpec,
        reads: frozenset[Read],
        primitives: PrimitiveModel | None,
    ) -> None:
        super().__init__()
        model = backbone.load()
        self.prefix_tokens = backbone.architecture.prefix_tokens
        pretrained = set(model.parameters())
        blocks: list[Any] = list(model.blocks)[backbone.cut :]
        first_replaced = len(blocks) - (ffn.blocks if isinstance(ffn, FFNParams) else 0)
        ffns = [
            registry.build("ffn", ffn, block.mlp) if index >= first_replaced else Standard(ffn, block.mlp)
            for index, block in enumerate(blocks)
        ]
        self.prefix = Prefix(model, backbone.cut)
        self.primitives = None if primitives is None else primitives.requires_grad_(False)
        self.tail = Tail(
            [TailBlock(block, new, self.prefix_tokens) for block, new in zip(blocks, ffns, strict=True)],
            model.norm,
            reads,
            None if _pools_the_class_token(model) else partial(model.forward_head, pre_logits=True),
        )
        self.tail.blocks.requires_grad_(backbone.params.trained_blocks > 0)
        self._new = {name for name, weight in self.tail.named_parameters() if weight not in pretrained}

    def forward(self, inputs: Inputs) -> Encoded:
        if inputs.tokens is not None:
            return self.tail(inputs.tokens, inputs.masks)
        tokens = self.prefix(inputs.pixels)
        masks = None if self.primitives is None else self.primitives.masks(tokens[:, self.prefix_tokens :])
        return self.tail(tokens, masks)

    def trained_weights(self, *, new: bool) -> list[nn.Parameter]:
        """Those that the FFN variant added, or the pretrained ones."""
        named = self.tail.named_parameters()
        return [weight for name, weight in named if weight.requires_grad and (name in self._new) == new]

    def own_state(self) -> dict[str, Tensor]:
        """The weights that the pretrained backbone cannot supply."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("prefix.")}

    def gradient_free_copy(self) -> "Encoder":
        """A copy for a teacher. It shares the frozen parts, and keeps them out of its `state_dict`."""
        shared = {"prefix": self.prefix, "primitives": self.primitives}
        twin = copy.deepcopy(self, memo={id(each): each for each in (*shared.values(), self.tail.pool)})
        for name, module in shared.items():
            delattr(twin, name)
            object.__setattr__(twin, name, module)
        return twin.requires_grad_(False)

    @torch.no_grad()
    def follow(self, student: "Encoder", momentum: float) -> None:
        """Move a teacher's weights towards the student's, as a moving average."""
        for own, other in zip(self.tail.parameters(), student.tail.parameters(), strict=True):
            own.lerp_(other, 1 - momentum)


def _pools_the_class_token(model: Any) -> bool:
    alone = model.global_pool == "token" and not hasattr(model, "dist_token")
    return alone and isinstance(model.fc_norm, nn.Identity)

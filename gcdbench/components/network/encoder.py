"""A backbone cut in two: the frozen prefix, and the trained tail."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFNParams
from gcdbench.components.ffn.standard import Standard
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.prefix import Prefix
from gcdbench.components.network.tail import Encoded, Tail, TailBlock
from gcdbench.core import registry
from gcdbench.core.registry import ComponentSpec, Read


class Encoder(nn.Module):
    """The network of a run: a frozen prefix, followed by the trained blocks with their FFN variant.

    The engine builds it, and a method or an add-on finds it in `setup.encoder`.

    Args:
        backbone: Gives the pretrained ViT, and says how many of its blocks train.
        ffn: The FFN variant with its parameters.
        reads: What the method and the add-ons read. Nothing else is computed.
        primitives: The frozen model that makes masks from patch tokens, if the FFN reads masks.

    Attributes:
        prefix_tokens: The number of tokens before the patches: the class token and any registers.
        tail: `tail.blocks` lists the trained blocks, each of which you may replace by a wrapper.
            `tail.unwrapped` lists the `TailBlock`s themselves, whatever wraps them.
    """

    def __init__(
        self, backbone: Backbone, ffn: ComponentSpec, reads: frozenset[Read], primitives: nn.Module | None
    ) -> None:
        super().__init__()
        model = backbone.load()
        self.prefix_tokens = backbone.architecture.prefix_tokens
        pretrained = set(model.parameters())
        frozen_by_backbone = {weight for weight in pretrained if not weight.requires_grad}
        blocks: list[Any] = list(model.blocks)[backbone.cut :]
        self.prefix = Prefix(model, backbone.cut)
        for weight in (weight for block in blocks for weight in block.parameters()):
            weight.requires_grad_(backbone.params.trained_blocks > 0 and weight not in frozen_by_backbone)
        first_replaced = len(blocks) - (ffn.blocks if isinstance(ffn, FFNParams) else 0)
        ffns = [
            registry.build("ffn", ffn, block.mlp) if index >= first_replaced else Standard(ffn, block.mlp)
            for index, block in enumerate(blocks)
        ]
        self.primitives: Any = None if primitives is None else primitives.requires_grad_(False)
        self.tail = Tail(
            [
                TailBlock(block, new, self.prefix_tokens, backbone.tokens)
                for block, new in zip(blocks, ffns, strict=True)
            ],
            model.norm,
            reads,
            None if _pools_the_class_token(model) else partial(model.forward_head, pre_logits=True),
        )
        # These are kept by identity, since wrapping a module changes the names of its weights.
        self._pretrained = [weight for weight in self.tail.parameters() if weight in pretrained]
        self._of_the_ffn = [weight for weight in self.tail.parameters() if weight not in pretrained]

    def forward(self, inputs: Inputs) -> Encoded:
        """Encodes a batch.

        Args:
            inputs: The frozen prefix's tokens `(rows, T, D)`, or else pixels `(rows, 3, H, W)`.

        Returns:
            The features `(rows, D)`, and whatever else the run reads.
        """
        tokens, masks = self.prefix(inputs.pixels) if inputs.tokens is None else inputs.tokens, inputs.masks
        if masks is None and self.primitives is not None:
            masks = self.primitives.masks(tokens[:, self.prefix_tokens :])
        return self.tail(tokens, masks)

    def pretrained_weights(self) -> list[nn.Parameter]:
        """Lists the weights after the frozen prefix that come from the backbone.

        Returns:
            Those weights, whether they train or not.
        """
        return list(self._pretrained)

    def trained_weights(self, *, new: bool) -> list[nn.Parameter]:
        """Lists weights of the last blocks that take a gradient.

        Args:
            new: True for the weights that the FFN variant added, and False for the pretrained ones.

        Returns:
            Those weights. The weights of modules that were added later are in neither list.
        """
        return [weight for weight in (self._of_the_ffn if new else self._pretrained) if weight.requires_grad]

    def own_state(self) -> dict[str, Tensor]:
        """Selects what a finished run must store.

        Returns:
            The state dict without the frozen prefix, which the backbone can supply.
        """
        return {name: value for name, value in self.state_dict().items() if not name.startswith("prefix.")}

    def gradient_free_copy(self) -> "Encoder":
        """Copies the encoder for use as a teacher.

        Returns:
            A frozen copy. It shares the prefix and the primitives, and leaves them out of its state dict.
        """
        shared = {"prefix": self.prefix, "primitives": self.primitives}
        twin = copy.deepcopy(self, memo={id(each): each for each in (*shared.values(), self.tail.pool)})
        for name, module in shared.items():
            delattr(twin, name)
            object.__setattr__(twin, name, module)
        return twin.requires_grad_(False)

    @torch.no_grad()
    def follow(self, student: "Encoder", momentum: float) -> None:
        """Moves this teacher's weights towards the student's, as an exponential moving average.

        Args:
            student: The encoder that trains.
            momentum: The share of its own weights that the teacher keeps, such as 0.99.
        """
        for own, other in zip(self.tail.parameters(), student.tail.parameters(), strict=True):
            own.lerp_(other, 1 - momentum)


def _pools_the_class_token(model: Any) -> bool:
    alone = model.global_pool == "token" and not hasattr(model, "dist_token")
    return alone and isinstance(model.fc_norm, nn.Identity)

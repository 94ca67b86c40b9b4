"""ConGCD's consensus FFN, for models and training loops of one's own."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN, Context, FFNOutput, FFNParams, MaskParams, obstacle_to_variants
from gcdbench.components.network.tail import TailBlock
from gcdbench.components.primitives import PrimitiveModel, train_epoch
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.core.errors import InputError

__all__ = ["ConsensusBlocks", "Context", "FFNOutput", "add_consensus", "consensus_ffn"]

Images = Tensor | Iterable[Tensor | Sequence[Any]]
"""Normalised pixels: one tensor, or a loader whose batches are that or begin with it."""
_IMAGES_AT_ONCE = 64


def consensus_ffn(mlp: nn.Module, variant: str = "consensus", **settings: Any) -> FFN:
    """The FFN alone, from a timm `Mlp`. Call it as `ffn(z, Context(prefix_tokens, patch_inputs, masks))`."""
    weight = next(mlp.parameters())
    return registry.build("ffn", component_spec("ffn", settings | {"name": variant}), mlp).to(weight)


def add_consensus(
    vit: Any, images: Images | None = None, variant: str = "consensus", **settings: Any
) -> "ConsensusBlocks":
    """Put ConGCD into the last blocks of a timm ViT, in place. `settings` are those of `ffn` in a config.

    The primitives are trained on `images`, without labels. Leave them out only to load a state dict next.
    """
    from timm.models.vision_transformer import Block

    params = component_spec("ffn", settings | {"name": variant})
    if not isinstance(params, FFNParams):
        raise InputError(f"'{variant}' replaces no FFN. Choose another variant.")
    blocks = list(getattr(vit, "blocks", ()))
    if any(isinstance(block, ConsensusBlocks) for block in blocks):
        raise InputError("This model has ConGCD already. Start from a new one.")
    if not blocks or any(type(block) is not Block for block in blocks):
        raise InputError(
            f"Expected a timm VisionTransformer with its usual blocks, got {type(vit).__name__}."
        )
    if obstacle := obstacle_to_variants(vit):
        raise InputError(f"'{variant}' cannot be built into this model, as {obstacle}. Use another ViT.")
    if params.blocks > len(blocks):
        raise InputError(f"ffn.blocks: the model has only {len(blocks)}. Lower it.")

    kept, replaced = blocks[: -params.blocks], blocks[-params.blocks :]
    added = ConsensusBlocks(replaced, params, vit.num_prefix_tokens, vit.patch_embed.num_patches)
    added.to(replaced[0].mlp.fc1.weight).train(vit.training)
    if images is not None and isinstance(params, MaskParams):
        added.fit_primitives(_patches(vit, len(kept), images, params.primitives.max_images))
    vit.blocks = nn.Sequential(*kept, added)
    return added


class ConsensusBlocks(nn.Module):
    """The last blocks as one module, since they share the masks that the primitives make of their input.

    After a call, `loss` is the FFNs' own, if they have one, to be added to yours.
    """

    def __init__(self, blocks: Sequence[Any], params: FFNParams, prefix_tokens: int, patches: int) -> None:
        super().__init__()
        self.params, self.prefix_tokens = params, prefix_tokens
        self.blocks = nn.ModuleList(
            TailBlock(block, registry.build("ffn", params, block.mlp), prefix_tokens) for block in blocks
        )
        for new, old in zip(self.blocks, blocks, strict=True):
            new.ls1, new.ls2 = nn.Sequential(old.ls1, old.drop_path1), nn.Sequential(old.ls2, old.drop_path2)
        self.loss: Tensor | None = None
        self.primitives, self._fitted = None, False
        if isinstance(params, MaskParams):
            width = blocks[0].mlp.fc1.in_features
            self.primitives = PrimitiveModel(width, patches, params.K, params.primitives).requires_grad_(
                False
            )
        self.register_load_state_dict_pre_hook(_note_stored_primitives)

    def forward(self, x: Tensor) -> Tensor:
        masks, losses = self.masks(x), []
        for block in self.blocks:
            x, output = block(x, masks)
            losses += [] if output.loss is None else [output.loss]
        self.loss = torch.stack(losses).sum() if losses else None
        return x

    def masks(self, x: Tensor) -> Tensor | None:
        """(images, patches, K), from these blocks' input."""
        if self.primitives is None:
            return None
        if not self._fitted:
            warnings.warn("ConGCD's primitives are untrained. Give add_consensus some images.", stacklevel=2)
        patches, expected = x[:, self.prefix_tokens :], len(self.primitives.decoder.position)
        if patches.shape[1] != expected:
            raise InputError(
                f"ConGCD was built for {expected} patches, not {patches.shape[1]}. Keep one image size."
            )
        return self.primitives.masks(patches)

    @torch.enable_grad()
    def fit_primitives(self, patches: Tensor) -> Self:
        """On the patch tokens that enter these blocks: (images, patches, width)."""
        assert self.primitives is not None
        assert isinstance(self.params, MaskParams)
        settings, model = self.params.primitives, self.primitives.requires_grad_(True)
        optimiser = torch.optim.Adam(model.parameters(), settings.lr)

        def loss_of(rows: Any) -> Tensor:
            return model.loss(patches[rows].to(model.decoder.position))

        for epoch in range(settings.epochs):
            train_epoch(loss_of, optimiser, len(patches), settings, epoch)
        model.requires_grad_(False)
        self._fitted = True
        return self


def _note_stored_primitives(module: ConsensusBlocks, state: dict[str, Any], prefix: str, *_: Any) -> None:
    module._fitted |= any(name.startswith(f"{prefix}primitives.") for name in state)


@torch.no_grad()
def _patches(vit: Any, depth: int, images: Images, most: int) -> Tensor:
    """What enters block number `depth`, in 16 bits and in main memory."""
    modes, weight = {part: part.training for part in vit.modules()}, vit.blocks[0].mlp.fc1.weight
    parts: list[Tensor] = []
    vit.eval()
    try:
        for batch in images.split(_IMAGES_AT_ONCE) if isinstance(images, Tensor) else images:
            pixels = batch if isinstance(batch, Tensor) else batch[0]
            tokens = vit.blocks[:depth](vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels.to(weight)))))
            parts.append(tokens[:, vit.num_prefix_tokens :].half().cpu())
            if sum(map(len, parts)) >= most:
                break
    finally:
        for part, mode in modes.items():
            part.training = mode
    if not sum(map(len, parts)):
        raise InputError("images: there is none. Give a batch of normalised pixels, or a loader.")
    return torch.cat(parts)[:most]

"""ConGCD's consensus FFN, for models and training loops of one's own."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN, Context, FFNOutput, FFNParams, MaskParams, obstacle_to_variants
from gcdbench.components.ffn.fitting import Regression, UnitFit
from gcdbench.components.ffn.units import UnitParams
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import TailBlock
from gcdbench.components.primitives import PrimitiveModel, Primitives
from gcdbench.components.upstream import Rows, Upstream, UpstreamData
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.core.errors import InputError

__all__ = ["ConsensusBlocks", "Context", "FFNOutput", "add_consensus", "consensus_ffn"]

Images = Tensor | Iterable[Tensor | Sequence[Any]]
"""Normalised pixels: one tensor, or a loader whose batches are such a tensor or begin with one."""
_IMAGES_AT_ONCE = 64


def consensus_ffn(mlp: nn.Module, variant: str = "consensus", **settings: Any) -> FFN:
    """Builds the consensus FFN alone.

    Args:
        mlp: The pretrained FFN, a timm `Mlp`.
        variant: `consensus`, one of its ablations, or `moe`.
        **settings: The settings of `ffn` in a config, such as `K=4`. A lone FFN cannot be fitted, so `init`
            is `slice` here by default. `init="beside"` keeps the pretrained FFN's output.

    Returns:
        A module to call as `ffn(z, Context(prefix_tokens, patch_inputs, masks))`, with tokens `z` of shape
        `(B, T, D)`, their patches `(B, N, D)` and masks `(B, N, K)`.

    Examples:
        >>> from timm.layers import Mlp
        >>> ffn, z = consensus_ffn(Mlp(32, 128), K=4), torch.randn(2, 17, 32)
        >>> masks = torch.rand(2, 16, 4).softmax(dim=-1)
        >>> ffn(z, Context(1, z[:, 1:], masks)).tokens.shape
        torch.Size([2, 17, 32])
    """
    if issubclass(registry.get("ffn", variant).Params, UnitParams):
        settings = {"init": "slice"} | settings
    params = component_spec("ffn", settings | {"name": variant})
    if _fit_of(params):
        warnings.warn(
            "A lone FFN cannot be fitted, so its units are plain slices. Use add_consensus.", stacklevel=2
        )
    return registry.build("ffn", params, mlp).to(next(mlp.parameters()))


def add_consensus(
    vit: Any, images: Images | None = None, variant: str = "consensus", **settings: Any
) -> "ConsensusBlocks":
    """Puts ConGCD into the last blocks of a timm ViT, in place.

    Args:
        vit: A timm `VisionTransformer`.
        images: Normalised training images `(n, 3, H, W)`, or a loader of them. The primitives train on
            these without labels, and so do the units under `init="fitted"`. Leave them out only if you load
            a state dict next.
        variant: `consensus`, one of its ablations, or `moe`.
        **settings: The settings of `ffn` in a config, such as `K=4`. Here `init` is `fitted` by default.
            Give `init="beside"` for a config's default, and train those units at the heads' learning rate,
            times a tenth of their number.

    Returns:
        The module that now stands in for the last blocks, `vit.blocks[-1]`.

    Examples:
        >>> import timm
        >>> vit = timm.create_model("test_vit", img_size=32, num_classes=0)
        >>> images = torch.randn(4, 3, 32, 32)
        >>> blocks = add_consensus(vit, images, K=2, primitives={"epochs": 1}, fit={"steps": 1})
        >>> vit(images).shape
        torch.Size([4, 64])
    """
    from timm.models.vision_transformer import Block

    # Programs for gcdbench 0.1.0 name no start, and load weights that have the shapes of slices.
    has_units = issubclass(registry.get("ffn", variant).Params, UnitParams)
    params = component_spec("ffn", ({"init": "fitted"} if has_units else {}) | settings | {"name": variant})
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
    if has_units and "init" not in settings:
        added._released_params = component_spec("ffn", settings | {"name": variant, "init": "slice"})
    fit = _fit_of(params)
    primitives = params.primitives if isinstance(params, MaskParams) else None
    if images is not None and (fit or primitives):
        with _evaluating(vit, added):
            most = max(each.max_images for each in (fit and fit.settings, primitives) if each)
            tokens = _tokens(vit, len(kept), images, most)
            if primitives:
                added.fit_primitives(tokens[: primitives.max_images, vit.num_prefix_tokens :])
            if fit:
                added._fit_units(fit, replaced, vit, tokens[: fit.max_images])
    vit.blocks = nn.Sequential(*kept, added)
    return added


class ConsensusBlocks(nn.Module):
    """The last blocks as one module, because they share the masks that the primitives make of their input.

    `add_consensus` builds it.

    Args:
        blocks: The timm blocks whose FFN is replaced.
        params: The variant's parameters.
        prefix_tokens: The number of tokens before the patches.
        patches: The number N of patches in an image.

    Attributes:
        loss: After a call, the FFNs' own loss, which you add to yours. None if they have none.
    """

    def __init__(self, blocks: Sequence[Any], params: FFNParams, prefix_tokens: int, patches: int) -> None:
        super().__init__()
        self.params, self.prefix_tokens = params, prefix_tokens
        self.blocks: Any = nn.ModuleList(
            TailBlock(block, registry.build("ffn", params, block.mlp), prefix_tokens) for block in blocks
        )
        for new, old in zip(self.blocks, blocks, strict=True):
            new.ls1, new.ls2 = nn.Sequential(old.ls1, old.drop_path1), nn.Sequential(old.ls2, old.drop_path2)
        self.loss: Tensor | None = None
        self.primitives, self._fitted = None, False
        if isinstance(params, MaskParams):
            width = blocks[0].mlp.fc1.in_features
            self.primitives = PrimitiveModel(width, patches, params.K, params.primitives)
            self.primitives.requires_grad_(False)
        self.register_load_state_dict_pre_hook(_note_stored_primitives)
        # `fitted` and `slice` have weights of the same shapes, so this buffer tells their state dicts apart.
        is_fitted = isinstance(params, UnitParams) and params.init == "fitted"
        self.register_buffer("fitted_start", torch.tensor(True) if is_fitted else None)
        self._released_params: Any = None
        self.register_load_state_dict_pre_hook(_follow_released_default)

    def forward(self, x: Tensor) -> Tensor:
        """Runs the blocks.

        Args:
            x: The earlier blocks' output, `(B, T, D)`.

        Returns:
            Tokens of the same shape.
        """
        masks, losses = self.masks(x), []
        for block in self.blocks:
            x, output = block(x, masks)
            losses += [] if output.loss is None else [output.loss]
        self.loss = torch.stack(losses).sum() if losses else None
        return x

    def masks(self, x: Tensor) -> Tensor | None:
        """Computes the primitives' masks.

        Args:
            x: These blocks' input, `(B, T, D)`.

        Returns:
            The masks `(B, N, K)`, or None for a variant without primitives.
        """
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

    def fit_primitives(self, patches: Tensor) -> Self:
        """Trains the primitives without labels, and freezes them.

        Args:
            patches: The patch tokens that enter these blocks, `(images, N, D)`.

        Returns:
            This module.
        """
        assert self.primitives is not None
        assert isinstance(self.params, MaskParams)
        model = self.primitives.requires_grad_(True)
        stage = Primitives(self.params.K, self.params.primitives)
        _train(
            stage, model, len(patches), lambda rows: Inputs(tokens=patches[rows].to(model.decoder.position))
        )
        model.requires_grad_(False)
        self._fitted = True
        return self

    def _fit_units(self, fit: UnitFit, pretrained: Sequence[Any], vit: Any, tokens: Tensor) -> None:
        def read(rows: Rows) -> Inputs:
            x = tokens[rows].to(pretrained[0].mlp.fc1.weight)
            return Inputs(tokens=x, masks=self.masks(x))

        model = Regression([], pretrained, self.blocks, vit.norm, whole=vit.global_pool != "token")
        _train(fit, model, len(tokens), read)


def _fit_of(params: Any) -> UnitFit | None:
    stages = registry.get("ffn", params.name).upstream(params, frozenset())
    return next((stage for stage in stages if isinstance(stage, UnitFit)), None)


@torch.enable_grad()
def _train(stage: Upstream, model: nn.Module, count: int, read: Callable[[Rows], Inputs]) -> None:
    """Trains a stage in memory. The user's images are its only views."""
    data, optimiser = UpstreamData(count, read, lambda rows, *_: read(rows)), stage.optimiser(model)
    for epoch in range(stage.epochs):
        stage.train_epoch(model, optimiser, data, epoch)


def _note_stored_primitives(module: ConsensusBlocks, state: dict[str, Any], prefix: str, *_: Any) -> None:
    module._fitted |= any(name.startswith(f"{prefix}primitives.") for name in state)


def _follow_released_default(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Makes a model with the default start compute as `slice`, if the state dict was saved with that start.

    `slice` was the default of gcdbench 0.1.0, so programs written for it do not name their start.
    """
    has_blocks = any(name.startswith(f"{prefix}blocks.") for name in state)
    if module._released_params is None or not has_blocks or f"{prefix}fitted_start" in state:
        return
    module.params, module.fitted_start = module._released_params, None
    for block in module.blocks:
        block.ffn.params = module.params
        if block.ffn.gate is not None:
            block.ffn.gate.limit = module.params.gate_limit


@contextmanager
def _evaluating(*models: nn.Module) -> Iterator[None]:
    """Switches stochastic depth and dropout off, and then gives every module its mode back."""
    modes = {part: part.training for model in models for part in model.modules()}
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@torch.no_grad()
def _tokens(vit: Any, depth: int, images: Images, most: int) -> Tensor:
    """Collects what enters block number `depth`, in 16 bits and in main memory."""
    weight, parts = vit.blocks[0].mlp.fc1.weight, list[Tensor]()
    for batch in images.split(_IMAGES_AT_ONCE) if isinstance(images, Tensor) else images:
        pixels = batch if isinstance(batch, Tensor) else batch[0]
        tokens = vit.blocks[:depth](vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels.to(weight)))))
        parts.append(tokens.half().cpu())
        if sum(map(len, parts)) >= most:
            break
    if not sum(map(len, parts)):
        raise InputError("images: there is none. Give a batch of normalised pixels, or a loader.")
    return torch.cat(parts)[:most]

"""ConGCD's consensus FFN, for models and training loops of one's own."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN, Context, FFNOutput, FFNParams, MaskParams, obstacle_to_variants
from gcdbench.components.ffn.fitting import FitSettings, Regression, UnitFit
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
_IMAGES_MEASURED = 512
_HELD_OUT_EVERY = 16
_LEAST_COSINE = 0.85
"""To the pretrained features, on images outside the fit. On its own images even a useless fit reaches 1."""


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
    vit: Any,
    images: Images | None = None,
    variant: str = "consensus",
    *,
    allow_changed_features: bool = False,
    **settings: Any,
) -> "ConsensusBlocks":
    """Puts ConGCD into the last blocks of a timm ViT, in place.

    Args:
        vit: A timm `VisionTransformer`.
        images: Normalised training images `(n, 3, H, W)`, or a loader of them. The primitives train on
            these without labels, and so do the units under `init="fitted"`. Leave them out only if you load
            a state dict next. Until then, the model gives its pretrained features and refuses to train.
        variant: `consensus`, one of its ablations, or `moe`.
        allow_changed_features: Whether to accept a model that has lost the pretrained features, which only
            a long training restores.
        **settings: The settings of `ffn` in a config, such as `K=4`. Here `init` is `fitted` by default,
            and the fit is prolonged if `fit.steps` are too few to keep the pretrained features. `beside`
            keeps them exactly. `slice` and `copy`, the paper's equations with no fit, seldom keep them.

    Returns:
        The module that now stands in for the last blocks, `vit.blocks[-1]`.

    Raises:
        InputError: If the variant does not suit the model, or the model would lose its pretrained
            features. It is then unchanged.

    Examples:
        >>> import timm
        >>> vit = timm.create_model("test_vit", img_size=32, num_classes=0)
        >>> images = torch.randn(4, 3, 32, 32)
        >>> blocks = add_consensus(vit, images, K=2, primitives={"epochs": 1}, fit={"steps": 1})
        >>> vit(images).shape
        torch.Size([4, 64])
    """
    from timm.models.vision_transformer import Block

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
    fit = _fit_of(params)
    primitives = params.primitives if isinstance(params, MaskParams) else None
    if is_doubtful := _changes_the_features(params) and not allow_changed_features:
        added._untrained.add("units")
    if images is not None and (fit or primitives or is_doubtful):
        with _evaluating(vit, added):
            limits = [each.max_images for each in (fit and fit.settings, primitives) if each]
            tokens = _tokens(vit, len(kept), images, max(limits, default=_IMAGES_MEASURED))
            if primitives:
                added.fit_primitives(tokens[: primitives.max_images, vit.num_prefix_tokens :])
            model = Regression([], replaced, added.blocks, vit.norm, whole=vit.global_pool != "token")
            if fit:
                added._fit_units(fit, model, tokens[: fit.max_images], must_keep=not allow_changed_features)
            elif is_doubtful and (cosine := added._cosine(model, tokens)) < _LEAST_COSINE:
                raise InputError(
                    f"init={settings['init']!r} keeps a cosine of only {cosine:.2f} to the pretrained "
                    "features, so the model was left unchanged. Keep them with init='fitted' or "
                    "init='beside', or give allow_changed_features=True if a long training follows."
                )
            added._untrained.discard("units")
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
        self.primitives = None
        if isinstance(params, MaskParams):
            width = blocks[0].mlp.fc1.in_features
            self.primitives = PrimitiveModel(width, patches, params.K, params.primitives)
            self.primitives.requires_grad_(False)
        self._untrained = {"primitives"} if self.primitives else set()
        self._untrained |= {"units"} if _fit_of(params) else set()
        self.register_load_state_dict_pre_hook(_note_loaded_parts)
        # `fitted` and `slice` have weights of the same shapes, so this buffer tells their state dicts apart.
        is_fitted = isinstance(params, UnitParams) and params.init == "fitted"
        self.register_buffer("fitted_start", torch.tensor(True) if is_fitted else None)

    def forward(self, x: Tensor) -> Tensor:
        """Runs the blocks.

        Args:
            x: The earlier blocks' output, `(B, T, D)`.

        Returns:
            Tokens of the same shape.
        """
        if self._untrained and isinstance(self.params, UnitParams):
            return self._as_pretrained(x)
        masks, losses = self.masks(x), []
        for block in self.blocks:
            x, output = block(x, masks)
            losses += [] if output.loss is None else [output.loss]
        self.loss = torch.stack(losses).sum() if losses else None
        return x

    def _as_pretrained(self, x: Tensor) -> Tensor:
        """Stands in until weights are loaded, since untrained masks or units would ruin the features."""
        cause = f"ConGCD's {' and '.join(sorted(self._untrained))} are untrained"
        fix = "Give add_consensus some images, or load a state dict."
        warnings.warn(f"{cause}, so the model computes as the pretrained one. {fix}", stacklevel=2)
        for block in self.blocks:
            x = x + block.ls1(block.attn(block.norm1(x)))
            x = x + block.ls2(block.ffn.units.without_selection(block.norm2(x)))

        def refuse(_: Tensor) -> None:
            raise InputError(f"{cause}, so this would train the model without ConGCD. {fix}")

        if x.requires_grad:
            x.register_hook(refuse)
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
        if "primitives" in self._untrained:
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
        _train(stage, model, _data(patches, lambda x: Inputs(tokens=x.to(model.decoder.position))))
        model.requires_grad_(False)
        self._untrained.discard("primitives")
        return self

    def _data(self, tokens: Tensor) -> UpstreamData:
        def inputs(x: Tensor) -> Inputs:
            x = x.to(next(self.blocks.parameters()))
            return Inputs(tokens=x, masks=self.masks(x))

        return _data(tokens, inputs)

    @torch.no_grad()
    def _cosine(self, model: Regression, tokens: Tensor) -> float:
        return model.cosine(self._data(tokens))

    def _fit_units(self, fit: UnitFit, model: Regression, tokens: Tensor, *, must_keep: bool) -> None:
        """Fits the units, with `must_keep` until they keep the features of images outside the fit."""
        is_held_out = torch.arange(len(tokens)) % _HELD_OUT_EVERY == 1
        held_out = tokens[is_held_out] if is_held_out.any() else tokens
        seen = self._data(tokens[~is_held_out])
        while True:
            _train(fit, model, seen)
            if not must_keep or (cosine := self._cosine(model, held_out)) >= _LEAST_COSINE:
                return
            if fit.settings.steps >= (usual := FitSettings().steps):
                raise InputError(
                    f"The fitted units keep a cosine of only {cosine:.2f} to the pretrained features, so the "
                    f"model was left unchanged. Give more images than these {len(tokens)}, raise fit.steps, "
                    "or keep the features exactly with init='beside'."
                )
            longer = fit.settings.model_copy(update={"steps": min(4 * fit.settings.steps, usual)})
            fit = UnitFit(fit.params, longer, fit.masks_from, fit.whole, fit.ignored)


def _changes_the_features(params: Any) -> bool:
    if not isinstance(params, UnitParams) or params.init not in ("slice", "copy"):
        return False
    return registry.get("ffn", params.name).changes_the_pretrained_output(params)


def _fit_of(params: Any) -> UnitFit | None:
    stages = registry.get("ffn", params.name).upstream(params, frozenset())
    return next((stage for stage in stages if isinstance(stage, UnitFit)), None)


def _data(tokens: Tensor, inputs: Callable[[Tensor], Inputs]) -> UpstreamData:
    """Serves tokens from memory. The user's images are their only views."""

    def read(rows: Rows, *_: Any) -> Inputs:
        return inputs(tokens[rows])

    return UpstreamData(len(tokens), read, read)


@torch.enable_grad()
def _train(stage: Upstream, model: nn.Module, data: UpstreamData) -> None:
    optimiser = stage.optimiser(model)
    for epoch in range(stage.epochs):
        stage.train_epoch(model, optimiser, data, epoch)


def _note_loaded_parts(module: ConsensusBlocks, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = (name.removeprefix(prefix) for name in state if name.startswith(prefix))
    module._untrained -= {part for name in own for part in name.split(".")}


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

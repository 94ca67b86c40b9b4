"""Any vision transformer that timm has."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import Field

from gcdbench.components.backbones.base import Architecture, BackboneParams
from gcdbench.components.backbones.dinov2 import gentle_rates
from gcdbench.components.backbones.pretrained import Pretrained, PretrainedParams, skeleton
from gcdbench.components.backbones.rotary import as_plain_vit
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.components.ffn.base import obstacle_to_variants
from gcdbench.core.errors import InputError, did_you_mean
from gcdbench.core.registry import register

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

_FAMILIES = ["vision_transformer", "deit", "eva"]


@register("backbone", "timm")
class TimmViT(Pretrained):
    """Any ViT of timm, with its own weights, normalisation and pooling."""

    citation = "Wightman, PyTorch Image Models, 2019, and the authors of the model"

    class Params(PretrainedParams):
        model: str = Field(
            description="timm's name for the model, such as vit_base_patch16_clip_quickgelu_224.openai."
        )

    params: Params

    def __init__(self, params: Params) -> None:
        self.timm_name = params.model.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
        self.architecture, repository = _describe(self.timm_name)
        if not (repository or params.weights):
            raise InputError(
                f"backbone.model: timm has no weights for {params.model!r}. Set backbone.weights."
            )
        self.published = HubWeights(repository)
        super().__init__(params)

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        return gentle_rates(params)

    def prepare(self, *, download: bool) -> None:
        if not self.params.weights and (better := _quickgelu_form(self.timm_name)):
            warnings.warn(
                f"backbone.model: these weights were trained with QuickGELU, but {self.timm_name!r} is built "
                f"with GELU, which changes the features. Use {better!r}.",
                stacklevel=1,
            )
        super().prepare(download=download)

    def unloaded(self) -> Any:
        model = super().unloaded()
        # No checkpoint holds buffers such as the rotations, so they cannot be left on the meta device.
        return skeleton(self.timm_name, self.params.image_size, "cpu") if list(model.buffers()) else model

    def load(self) -> "VisionTransformer":
        model = super().load()
        return as_plain_vit(model) if hasattr(model, "rope") else model


def _quickgelu_form(name: str) -> str | None:
    """timm offers some CLIP weights under two names, and only one has the activation that they need."""
    import timm

    settings = timm.get_pretrained_cfg(name)
    other = f"{name.partition('.')[0].replace('_clip_', '_clip_quickgelu_')}.{settings and settings.tag}"
    return other if "quickgelu" not in name and other in timm.list_pretrained("*quickgelu*") else None


@cache
def _describe(name: str) -> tuple[Architecture, str]:
    """Returns a model's architecture, and the repository of its weights if timm knows one."""
    import timm
    from timm.layers import PatchEmbed
    from timm.models.eva import EvaBlock
    from timm.models.vision_transformer import Block

    names = timm.list_models(module=_FAMILIES) + timm.list_models(module=_FAMILIES, include_tags=True)
    if name not in names:
        if timm.is_model(name) and name.partition(".")[0] not in names:
            raise InputError(f"backbone.model: {name!r} is not a plain ViT. See timm.list_models('vit_*').")
        raise InputError(f"backbone.model: timm has no ViT {name!r}.{did_you_mean(name, names)}")
    model = skeleton(name, None)
    block = model.blocks[-1]
    if type(block) not in (Block, EvaBlock) or not isinstance(model.patch_embed, PatchEmbed):
        raise InputError(
            f"backbone.model: {name!r} cannot be cut into frozen and trained blocks. Choose a model with a "
            "plain patch embedding, whose blocks apply a norm, attention, a norm and an FFN in that order."
        )
    settings = model.pretrained_cfg
    architecture = Architecture(
        patch_size=model.patch_embed.patch_size[0],
        width=model.embed_dim,
        depth=len(model.blocks),
        prefix_tokens=model.num_prefix_tokens,
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        obstacle_to_variants=obstacle_to_variants(model),
    )
    return architecture, settings.get("hf_hub_id") or ""

"""Any vision transformer that timm has."""

import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import Field

from gcdbench.components.backbones.base import Architecture, BackboneParams
from gcdbench.components.backbones.dinov2 import DinoV2, gentle_rates
from gcdbench.components.backbones.pretrained import Pretrained, PretrainedParams, skeleton
from gcdbench.components.backbones.rotary import as_plain_vit
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.components.ffn.base import obstacle_to_variants
from gcdbench.core.errors import InputError, did_you_mean
from gcdbench.core.registry import register

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

_MODULES = ["vision_transformer", "deit", "eva"]
_METAS_MODELS = {
    "dino": r"vit_(?P<size>[sb])[a-z]+_patch(?P<patch>\d+)_224\.dino",
    "dinov2": r"vit_(?P<size>[sblg])[a-z]+_patch(?P<patch>14)_(reg4_)?dinov2(\.lvd142m)?",
}
"""timm's names for the models of each family."""


@register("backbone", "timm")
class TimmViT(Pretrained):
    """Any ViT of timm, with its own weights, normalisation and pooling."""

    citation = "Wightman, PyTorch Image Models, 2019, and the authors of the model"

    class Params(PretrainedParams):
        model: str = Field(description="timm's name for the model, such as vit_base_patch16_clip_224.openai.")
        quick_gelu: bool = Field(
            False,
            description="Whether a CLIP model whose name says GELU is built with QuickGELU. By default it is "
            "if its weights were trained so, as OpenAI's were.",
        )

    params: Params

    def __init__(self, params: Params) -> None:
        self.timm_name = _timm_name(params)
        self.architecture, repository = _describe(self.timm_name)
        if params.quick_gelu and "quickgelu" not in self.timm_name:
            if not (other := _quick_gelu_form(self.timm_name)):
                raise InputError(
                    f"backbone.quick_gelu: {params.model!r} has no such form. Remove the setting."
                )
            self.timm_name = other
        if not (repository or params.weights):
            raise InputError(
                f"backbone.model: timm has no weights for {params.model!r}. Set backbone.weights."
            )
        self.published = HubWeights(repository)
        super().__init__(params)

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        if cls.family(params) == "dino":
            return {}
        name = _timm_name(params)
        if cls.family(params) == "dinov2" and "reg4" not in name:
            return DinoV2.recipe(params)
        return gentle_rates(params) | {"backbone": {"quick_gelu": _quick_gelu_form(name) is not None}}

    @classmethod
    def standard_name(cls, params: BackboneParams) -> str:
        name = _timm_name(params)
        for family, pattern in _METAS_MODELS.items():
            if match := re.fullmatch(pattern, name):
                return f"{family}-vit{match['size']}{match['patch']}" + "-reg" * ("reg4" in name)
        return params.name

    def unloaded(self) -> Any:
        model = super().unloaded()
        # No checkpoint holds buffers such as the rotations, so they cannot be left on the meta device.
        return skeleton(self.timm_name, self.params.image_size, "cpu") if list(model.buffers()) else model

    def load(self) -> "VisionTransformer":
        model = super().load()
        return as_plain_vit(model) if hasattr(model, "rope") else model


def _timm_name(params: Any) -> str:
    model = str(getattr(params, "model", ""))  # The standard name is asked for before validation.
    return model.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


@cache
def _quick_gelu_form(name: str) -> str | None:
    """timm offers some CLIP weights under two names, and only one has the activation that they need."""
    if "_clip_" not in name or "quickgelu" in name:
        return None
    import timm

    _describe(name)  # It explains a wrong name.
    settings = timm.get_pretrained_cfg(name)
    other = f"{name.partition('.')[0].replace('_clip_', '_clip_quickgelu_')}.{settings and settings.tag}"
    return other if other in timm.list_pretrained("*quickgelu*") else None


@cache
def _describe(name: str) -> tuple[Architecture, str]:
    """Returns a model's architecture, and the repository of its weights if timm knows one."""
    import timm
    from timm.layers import PatchEmbed
    from timm.models.eva import EvaBlock
    from timm.models.vision_transformer import Block

    names = timm.list_models(module=_MODULES) + timm.list_models(module=_MODULES, include_tags=True)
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

"""DINOv2 with Meta's weights, with and without registers."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from gcdbench.components.backbones.base import Architecture, BackboneParams
from gcdbench.components.backbones.pretrained import PAPERS_SIZE, Pretrained, PretrainedParams
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.core.registry import register


def gentle_rates(params: BackboneParams) -> dict[str, Any]:
    """Departs from the papers, whose one rate for all weights collapses two trained blocks of DINOv2.

    An FFN variant disturbs the pretrained features, and needs the higher of the two rates to mend them.
    """
    pretrained = 0.1 if params.trained_blocks <= 1 else 0.01
    return {"training": {"backbone_lr_scale": pretrained, "ffn_lr_scale": 0.1}}


class DinoV2(Pretrained):
    citation = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, TMLR 2024"

    class Params(PretrainedParams):
        antialias: bool = Field(
            False, description=f"smooth the position grid when it shrinks; on below {PAPERS_SIZE} pixels"
        )

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        # Meta's code does not antialias, which for small images samples the 37 x 37 grid too sparsely.
        return gentle_rates(params) | {"backbone": {"antialias": params.image_size < PAPERS_SIZE}}


class DinoV2WithRegisters(Pretrained):
    citation = "Darcet et al., Vision Transformers Need Registers, ICLR 2024"

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        return gentle_rates(params)


@register("backbone", "dinov2-vits14")
class DinoV2Small(DinoV2):
    """DINOv2 ViT-S/14, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=384, depth=12)
    timm_name = "vit_small_patch14_dinov2"
    published = HubWeights(
        "facebook/dinov2-small", "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    )


@register("backbone", "dinov2-vitb14")
class DinoV2Base(DinoV2):
    """DINOv2 ViT-B/14, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=768, depth=12)
    timm_name = "vit_base_patch14_dinov2"
    published = HubWeights(
        "facebook/dinov2-base", "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"
    )


@register("backbone", "dinov2-vits14-reg")
class DinoV2SmallWithRegisters(DinoV2WithRegisters):
    """DINOv2 ViT-S/14 with four register tokens, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=384, depth=12, prefix_tokens=5)
    timm_name = "vit_small_patch14_reg4_dinov2"
    published = HubWeights(
        "facebook/dinov2-with-registers-small",
        "78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
    )


@register("backbone", "dinov2-vitb14-reg")
class DinoV2BaseWithRegisters(DinoV2WithRegisters):
    """DINOv2 ViT-B/14 with four register tokens, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=768, depth=12, prefix_tokens=5)
    timm_name = "vit_base_patch14_reg4_dinov2"
    published = HubWeights(
        "facebook/dinov2-with-registers-base",
        "7a6f7b3b9fa4b8732e707476a03cd6cdce210048582f21aafb7991c17d98e362",
    )

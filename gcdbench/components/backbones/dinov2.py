"""DINOv2 with Meta's weights, with and without registers."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from gcdbench.components.backbones.base import Architecture, BackboneParams
from gcdbench.components.backbones.pretrained import PAPERS_SIZE, Pretrained, PretrainedParams
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.core.registry import register


def gentle_rates(params: BackboneParams) -> dict[str, Any]:
    """Returns lower learning rates than the papers', whose single one collapses two trained blocks of DINOv2.

    `backbone_lr_scale` covers the pretrained weights, and the units that start from them. `ffn_lr_scale`
    covers an FFN's other new weights, and `adapter_lr_scale` covers LoRA, which diverges at the papers' rate.
    """
    pretrained = 0.1 if params.trained_blocks <= 1 else 0.01
    return {"training": {"backbone_lr_scale": pretrained, "ffn_lr_scale": 0.1, "adapter_lr_scale": 0.1}}


class DinoV2(Pretrained):
    """The position grid is resampled as in `transformers`, without the offset of 0.1 in Meta's code."""

    citation = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, TMLR 2024"

    class Params(PretrainedParams):
        antialias: bool = Field(
            False,
            description="Whether to smooth the position embeddings when they shrink. By default it is on "
            f"below {PAPERS_SIZE} pixels.",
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

    title = "DINOv2 ViT-S/14"
    architecture = Architecture(patch_size=14, width=384, depth=12)
    timm_name = "vit_small_patch14_dinov2"
    published = HubWeights(
        "facebook/dinov2-small",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    )


@register("backbone", "dinov2-vitb14")
class DinoV2Base(DinoV2):
    """DINOv2 ViT-B/14, pretrained on LVD-142M."""

    title = "DINOv2 ViT-B/14"
    architecture = Architecture(patch_size=14, width=768, depth=12)
    timm_name = "vit_base_patch14_dinov2"
    published = HubWeights(
        "facebook/dinov2-base",
        sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    )


@register("backbone", "dinov2-vits14-reg")
class DinoV2SmallWithRegisters(DinoV2WithRegisters):
    """DINOv2 ViT-S/14 with four register tokens, pretrained on LVD-142M."""

    title = "DINOv2 ViT-S/14 with registers"
    architecture = Architecture(patch_size=14, width=384, depth=12, prefix_tokens=5)
    timm_name = "vit_small_patch14_reg4_dinov2"
    published = HubWeights(
        "facebook/dinov2-with-registers-small",
        sha256="78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
        revision="0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    )


@register("backbone", "dinov2-vitb14-reg")
class DinoV2BaseWithRegisters(DinoV2WithRegisters):
    """DINOv2 ViT-B/14 with four register tokens, pretrained on LVD-142M."""

    title = "DINOv2 ViT-B/14 with registers"
    architecture = Architecture(patch_size=14, width=768, depth=12, prefix_tokens=5)
    timm_name = "vit_base_patch14_reg4_dinov2"
    published = HubWeights(
        "facebook/dinov2-with-registers-base",
        sha256="7a6f7b3b9fa4b8732e707476a03cd6cdce210048582f21aafb7991c17d98e362",
        revision="a1d738ccfa7ae170945f210395d99dde8adb1805",
    )

"""DINO, the backbone of most GCD papers. Meta's weights come from timm's copies, which are safetensors."""

from gcdbench.components.backbones.base import Architecture
from gcdbench.components.backbones.pretrained import Pretrained
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.core.registry import register

_CITATION = "Caron et al., Emerging Properties in Self-Supervised Vision Transformers, ICCV 2021"


@register("backbone", "dino-vits16")
class DinoSmall(Pretrained):
    """DINO ViT-S/16, pretrained on ImageNet-1k without labels."""

    title = "DINO ViT-S/16"
    citation = _CITATION
    architecture = Architecture(patch_size=16, width=384, depth=12)
    timm_name = "vit_small_patch16_224.dino"
    published = HubWeights(
        f"timm/{timm_name}",
        sha256="8d4795b8e4e327c6d841e15a2e3e6d88c45346256a43f8cdae8c26d92c806f7a",
        revision="10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
    )


@register("backbone", "dino-vitb16")
class DinoBase(Pretrained):
    """DINO ViT-B/16, pretrained on ImageNet-1k without labels."""

    title = "DINO ViT-B/16"
    citation = _CITATION
    architecture = Architecture(patch_size=16, width=768, depth=12)
    timm_name = "vit_base_patch16_224.dino"
    published = HubWeights(
        f"timm/{timm_name}",
        sha256="93181583427d6de3e18ab0e6ee4df35736cfc51a3c1bf9ae0e9b53b1316598dc",
        revision="4735e392aa9f07d74d9aa296f7be800da73699df",
    )

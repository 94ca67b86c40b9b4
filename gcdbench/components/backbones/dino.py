"""DINO, the backbone of most GCD papers. Meta's weights come from timm's copies, which are safetensors."""

from gcdbench.components.backbones.base import Architecture
from gcdbench.components.backbones.pretrained import Pretrained
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.core.registry import register

_CITATION = "Caron et al., Emerging Properties in Self-Supervised Vision Transformers, ICCV 2021"


@register("backbone", "dino-vits16")
class DinoSmall(Pretrained):
    """DINO ViT-S/16, pretrained on ImageNet-1k without labels."""

    citation = _CITATION
    architecture = Architecture(patch_size=16, width=384, depth=12)
    timm_name = "vit_small_patch16_224.dino"
    published = HubWeights(f"timm/{timm_name}")


@register("backbone", "dino-vitb16")
class DinoBase(Pretrained):
    """DINO ViT-B/16, pretrained on ImageNet-1k without labels."""

    title = "DINO ViT-B/16"
    citation = _CITATION
    architecture = Architecture(patch_size=16, width=768, depth=12)
    timm_name = "vit_base_patch16_224.dino"
    published = HubWeights(f"timm/{timm_name}")

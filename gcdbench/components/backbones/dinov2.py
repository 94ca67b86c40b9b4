"""DINOv2 with Meta's weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import Field
from safetensors.torch import load_file

from gcdbench.components.backbones.base import Architecture, Backbone, BackboneParams
from gcdbench.components.backbones.hub import HubWeights, to_timm_names
from gcdbench.registry import register

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

_PAPERS_SIZE = 224


class DinoV2(Backbone):
    citation = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, TMLR 2024"
    timm_name: ClassVar[str]
    weights: ClassVar[HubWeights]

    class Params(BackboneParams):
        antialias: bool = Field(
            False, description=f"smooth the position grid when it shrinks; on below {_PAPERS_SIZE} pixels"
        )

    params: Params

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        # Departs from the papers, whose one rate for all weights collapses two trained blocks of DINOv2.
        # An FFN variant disturbs the pretrained features, and needs the higher of the two rates to mend them.
        pretrained = 0.1 if params.trained_blocks <= 1 else 0.01
        return {
            "training": {"backbone_lr_scale": pretrained, "ffn_lr_scale": 0.1},
            # Meta's code does not antialias, which for small images samples the 37 x 37 grid too sparsely.
            "backbone": {"antialias": params.image_size < _PAPERS_SIZE},
        }

    def fingerprint(self) -> str:
        return self.weights.sha256

    def fetch(self) -> None:
        self.weights.path()

    def load(self) -> "VisionTransformer":
        import timm  # takes seconds, which validating a config should not
        from timm.layers import resample_abs_pos_embed

        with torch.device("meta"):
            model: Any = timm.create_model(self.timm_name, img_size=self.params.image_size, num_classes=0)
        state = to_timm_names(load_file(self.weights.path()))
        state["pos_embed"] = resample_abs_pos_embed(
            state["pos_embed"], list(model.patch_embed.grid_size), antialias=self.params.antialias
        )
        model.load_state_dict(
            {name: value.clone() for name, value in state.items()}, strict=True, assign=True
        )
        return model.eval()


@register("backbone", "dinov2-vits14")
class DinoV2Small(DinoV2):
    """DINOv2 ViT-S/14, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=384, depth=12)
    timm_name = "vit_small_patch14_dinov2"
    weights = HubWeights(
        "facebook/dinov2-small", "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    )


@register("backbone", "dinov2-vitb14")
class DinoV2Base(DinoV2):
    """DINOv2 ViT-B/14, pretrained on LVD-142M."""

    architecture = Architecture(patch_size=14, width=768, depth=12)
    timm_name = "vit_base_patch14_dinov2"
    weights = HubWeights(
        "facebook/dinov2-base", "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"
    )

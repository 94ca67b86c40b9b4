from typing import Any

import torch

from gcdbench.extend import Architecture, Backbone, BackboneParams, Field, register


@register("backbone", "new-component")
class NewComponent(Backbone):
    """A small ViT with random weights, which shows the scores without pretraining."""

    # For a ViT that timm has, no plugin is needed: use `backbone: {name: timm, model: ..., weights: ...}`.
    architecture = Architecture(patch_size=14, width=96, depth=4)

    # Each parameter is a config key and can be a grid axis, as backbone.seed.
    class Params(BackboneParams):
        seed: int = Field(0, ge=0, description="Seed of the random weights.")

    params: Params

    def fingerprint(self) -> str:
        # This text must change whenever the weights do. For a file of weights, return its SHA-256.
        return f"random, seed {self.params.seed}"

    def load(self) -> Any:
        # Return a new timm VisionTransformer at each call. timm is slow to import, so it is imported here.
        from timm.models.vision_transformer import VisionTransformer

        shape = self.architecture
        with torch.random.fork_rng():
            torch.manual_seed(self.params.seed)
            model = VisionTransformer(
                img_size=self.params.image_size,
                patch_size=shape.patch_size,
                embed_dim=shape.width,
                depth=shape.depth,
                num_heads=3,
                num_classes=0,
            )
        return model.eval()

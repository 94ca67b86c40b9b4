from dataclasses import replace

from torch import nn

from gcdbench.extend import Addon, register


@register("addon", "pooled-parts")
class PooledParts(Addon):
    """Adds the patches that the class token attends to, to the feature that is classified and clustered."""

    reads = frozenset({"class_token", "patch_outputs", "attention"})

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.fuse = nn.Linear(setup.width, setup.width)

    def change_encoded(self, encoded):
        patches = encoded.patches  # (rows, N, D)
        parts = encoded.attention[..., -patches.shape[1] :] @ patches  # one for each head: (rows, heads, D)
        return replace(encoded, features=encoded.features + self.fuse(parts.mean(dim=1)))

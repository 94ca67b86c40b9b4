from collections.abc import Mapping

import torch.nn.functional as F

from gcdbench import losses
from gcdbench.extend import Batch, Encoded, Field, SimGCD, Term, register


@register("method", "patch-match")
class PatchMatch(SimGCD):
    """SimGCD that also pulls each patch towards its best match in the other view."""

    reads = frozenset({"class_token", "patch_outputs"})  # so the last block computes every token

    class Params(SimGCD.Params):
        patch_weight: float = Field(0.5, ge=0, description="Weight of the loss on patches.")

    params: Params

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        patches = F.normalize(encoded.patches, dim=-1)  # (rows, patches, width)
        best_match = (patches @ losses.other_view(patches).detach().mT).amax(dim=-1)
        return {
            **super().loss(encoded, batch),
            "patches": Term(self.params.patch_weight, 1 - best_match.mean()),
        }

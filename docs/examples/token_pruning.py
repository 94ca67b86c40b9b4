import torch
import torch.nn.functional as F
from torch import nn

from gcdbench.extend import Addon, Field, register


class Pruned(nn.Module):
    def __init__(self, block, first, kept):
        super().__init__()
        self.block, self.first, self.kept = block, first, kept

    def forward(self, x, masks):
        scores = F.cosine_similarity(x[:, self.first :], x[:, :1], dim=-1)
        best = scores.topk(round(self.kept * scores.shape[1])).indices[..., None]
        x = torch.cat([x[:, : self.first], x[:, self.first :].take_along_dim(best, dim=1)], dim=1)
        return self.block(x, None if masks is None else masks.take_along_dim(best, dim=1))


@register("addon", "token-pruning")
class TokenPruning(Addon):
    """Hides the patches that are least like the class token from the last block."""

    class Params(Addon.Params):
        kept: float = Field(0.75, gt=0, le=1, description="Share of the patches that are kept.")

    def __init__(self, params, setup):
        super().__init__(params, setup)
        blocks = setup.encoder.tail.blocks
        blocks[-1] = Pruned(blocks[-1], setup.encoder.prefix_tokens, params.kept)

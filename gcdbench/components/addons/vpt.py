"""Visual prompt tuning, written with public names alone, as a plugin would be."""

import torch
from torch import Tensor, nn

from gcdbench.extend import Addon, ComponentSpec, FFNOutput, Field, Paper, Setup, register


class Prompted(nn.Module):
    """Wraps a trained block, which then also attends to some learned tokens. Their outputs are dropped."""

    def __init__(self, block: nn.Module, prompts: Tensor) -> None:
        super().__init__()
        self.block, self.prompts = block, nn.Parameter(prompts)

    def forward(self, x: Tensor, masks: Tensor | None) -> tuple[Tensor, FFNOutput]:
        prompts = self.prompts.to(x.dtype).expand(len(x), -1, -1)
        tokens, ffn_output = self.block(torch.cat([x, prompts], dim=1), masks)
        return tokens[:, : x.shape[1]], ffn_output


@register("addon", "vpt")
class VPT(Addon):
    """VPT-deep: learned prompt tokens in every trained block."""

    title = "VPT"
    citation = "Jia et al., Visual Prompt Tuning, ECCV 2022"
    allows_replay = True
    has_adapters = True

    class Params(ComponentSpec):
        tokens: int = Field(5, ge=1, le=1024, description="Number of prompt tokens in each block.")
        freeze: bool = Field(True, description="Whether the blocks' pretrained weights are frozen.")

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        for weight in setup.encoder.pretrained_weights() if params.freeze else ():
            weight.requires_grad_(False)
        blocks = setup.encoder.tail.blocks
        bound = (6 / (3 * setup.patch_size**2 + setup.width)) ** 0.5  # Xavier's, as for the patch embedding
        for index, block in enumerate(blocks):
            blocks[index] = Prompted(block, torch.empty(params.tokens, setup.width).uniform_(-bound, bound))

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """None of the papers whose recipes gcdbench has uses prompt tokens."""
        return Paper(unknown=["addons.vpt.tokens", "training.adapter_lr_scale"])

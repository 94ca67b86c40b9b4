import torch
from torch import nn

from gcdbench.extend import Addon, register


def append_prompts(block, arguments):
    x, masks = arguments
    return torch.cat([x, block.prompts.to(x.dtype).expand(len(x), -1, -1)], dim=1), masks


def drop_prompts(block, arguments, results):
    tokens, ffn_output = results
    return tokens[:, : -len(block.prompts)], ffn_output


@register("addon", "prompt-hooks")
class PromptHooks(Addon):
    """Five prompt tokens in every trained block, by hooks. The built-in `vpt` wraps the blocks instead."""

    has_adapters = True

    def __init__(self, params, setup):
        super().__init__(params, setup)
        for block in setup.encoder.tail.unwrapped:
            block.prompts = nn.Parameter(0.02 * torch.randn(5, setup.width))
            block.register_forward_pre_hook(append_prompts)
            block.register_forward_hook(drop_prompts)

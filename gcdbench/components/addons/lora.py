"""Low-rank adapters on the trained blocks."""

from typing import Any, Literal

from pydantic import Field
from torch import nn

from gcdbench.components.addons.base import Addon
from gcdbench.components.hooks import Setup
from gcdbench.components.network.low_rank import LowRankLinear
from gcdbench.core.errors import TrainingError
from gcdbench.core.papers import Paper
from gcdbench.core.registry import ComponentSpec, register


@register("addon", "lora")
class LoRA(Addon):
    """Low-rank adapters on the linear layers of the trained blocks' attention and FFN.

    ConGCD's units and gates are not linear layers. They get no adapter, and train as they would without it.
    """

    title = "LoRA"
    allows_replay = True
    citation = "Hu et al., LoRA: Low-Rank Adaptation of Large Language Models, ICLR 2022"
    has_adapters = True

    class Params(ComponentSpec):
        rank: int = Field(8, ge=1, le=4096, description="Rank of each adapter.")
        alpha: float = Field(8.0, gt=0, description="An adapter's output is multiplied by alpha / rank.")
        layers: Literal["both", "attention", "ffn"] = Field(
            "both", description="The layers that get adapters."
        )
        freeze: bool = Field(True, description="Whether the blocks' pretrained weights are frozen.")

    params: Params

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        if params.freeze:
            for weight in setup.encoder.pretrained_weights():
                weight.requires_grad_(False)
        parts: list[Any] = []
        for block in setup.encoder.tail.unwrapped:
            parts += {"both": [block.attn, block.ffn], "attention": [block.attn], "ffn": [block.ffn]}[
                params.layers
            ]
        places = [
            (parent, name, layer)
            for part in parts
            for parent in part.modules()
            for name, layer in parent.named_children()
            if isinstance(layer, nn.Linear)
        ]
        if not places:
            raise TrainingError("addons.lora.layers: this FFN has no linear layer to adapt. Use `attention`.")
        for parent, name, layer in places:
            setattr(parent, name, LowRankLinear(layer, params.rank, params.alpha))

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """None of the papers whose recipes gcdbench has uses LoRA."""
        return Paper(unknown=["addons.lora.rank", "addons.lora.alpha", "training.adapter_lr_scale"])

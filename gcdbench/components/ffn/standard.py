"""The unchanged FFN, which is the baseline of every ablation."""

from typing import TYPE_CHECKING

from torch import Tensor

from gcdbench.components.ffn.base import FFN, Context, FFNOutput
from gcdbench.core.registry import ComponentSpec, register

if TYPE_CHECKING:
    from timm.layers import Mlp


@register("ffn", "standard")
class Standard(FFN):
    """The pretrained FFN, unchanged."""

    title = "Standard"
    allows_replay = True
    citation = "Dosovitskiy et al., An Image is Worth 16x16 Words, ICLR 2021"
    Params = ComponentSpec
    _treats_each_image_alone = True

    def __init__(self, params: ComponentSpec, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        self.mlp = mlp

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        return FFNOutput(self.mlp(z))

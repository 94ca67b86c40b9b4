from typing import Any

from torch import Tensor, nn

from gcdbench.extend import FFN, Context, FFNOutput, FFNParams, Field, register


@register("ffn", "new-component")
class NewComponent(FFN):
    """The pretrained FFN with a narrow adapter beside it."""

    # Each parameter is a config key and can be a grid axis, as ffn.rank.
    class Params(FFNParams):
        rank: int = Field(16, ge=1, description="Hidden size of the adapter.")

    params: Params

    def __init__(self, params: Params, mlp: Any) -> None:
        super().__init__(params, mlp)
        # timm's Mlp, with fc1, act and fc2. Its weights train at the backbone's learning rate.
        self.mlp = mlp
        self.down = nn.Linear(mlp.fc1.in_features, params.rank)
        self.up = nn.Linear(params.rank, mlp.fc2.out_features, bias=False)
        nn.init.zeros_(self.up.weight)  # so that training starts from the pretrained network

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        # z is (images, tokens, width). In the last block it is the class token alone.
        # FFNOutput also takes a loss of the FFN's own, and values to log.
        return FFNOutput(self.mlp(z) + self.up(self.down(z).relu()))

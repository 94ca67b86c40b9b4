import copy

import torch
from torch import Tensor, nn

from gcdbench.extend import FFN, Context, FFNOutput, FFNParams, Field, register


@register("ffn", "top2")
class Top2(FFN):
    """Copies of the pretrained FFN, of which each token uses two, with a loss that balances their load."""

    citation = "Lepikhin et al., GShard, ICLR 2021"
    reads = frozenset({"patch_outputs"})  # the load is over all tokens, in the last block too

    class Params(FFNParams):
        experts: int = Field(4, ge=2, description="Number of copies of the FFN.")
        balance_weight: float = Field(0.01, ge=0, description="Weight of the load-balancing loss.")

    params: Params

    def __init__(self, params: Params, mlp: nn.Module) -> None:
        super().__init__(params, mlp)
        self.experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(params.experts))
        self.router = nn.Linear(mlp.fc1.in_features, params.experts, bias=False)

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        shares = self.router(z).float().softmax(dim=-1)
        chosen = torch.zeros_like(shares).scatter(-1, shares.topk(2).indices, 1.0)
        gates = shares * chosen / (shares * chosen).sum(dim=-1, keepdim=True)
        tokens = sum(gates[..., [index]] * expert(z) for index, expert in enumerate(self.experts))
        load = chosen.mean(dim=(0, 1)) / 2
        balance = len(self.experts) * (load * shares.mean(dim=(0, 1))).sum()
        return FFNOutput(tokens, loss=self.params.balance_weight * balance, logs={"load": load})

"""The "conventional MoE" that ConGCD is compared with."""

from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from gcdbench.components.ffn.base import FFN, MOST_UNITS, Context, FFNOutput
from gcdbench.components.ffn.units import CONGCD, Gate, UnitParams, Units
from gcdbench.core.registry import register
from gcdbench.core.settings import problem

if TYPE_CHECKING:
    from timm.layers import Mlp


@register("ffn", "moe")
class MixtureOfExperts(FFN):
    """The same K + M units and gate as `consensus`, with no masks or thresholds."""

    citation = CONGCD

    class Params(UnitParams):
        K: int = Field(8, ge=1, le=MOST_UNITS, description="with M, the number of units")
        M: int = Field(2, ge=1, le=MOST_UNITS, description="with K, the number of units")
        top_k: int | None = Field(None, ge=1, description="units that a token uses; unset for all")
        balance_weight: float = Field(0.01, ge=0, description="with `top_k`, the weight of the balance loss")

        @model_validator(mode="after")
        def _enough_units(self) -> Self:
            if (self.top_k or 0) > (units := self.K + self.M):
                raise problem(f"there are only {units} units. The nearest valid value is {units}.", "top_k")
            return self

    params: Params

    def __init__(self, params: Params, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        self.units = Units(mlp, params.K + params.M, params)
        tied = params.init == "copy" or params.top_k is not None
        self.gate = Gate(self.units.input_width, params.K + params.M, tied=tied)

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        gates, loss = self.gate(z), None
        if top_k := self.params.top_k:
            chosen = torch.zeros_like(gates).scatter(-1, gates.topk(top_k).indices, 1.0)
            # Switch Transformer's loss, on class tokens: the only ones that every block computes.
            load, importance = chosen[:, 0].mean(dim=0) / top_k, gates[:, 0].mean(dim=0)
            loss = self.params.balance_weight * gates.shape[-1] * (load * importance).sum()
            # A detached sum keeps the gate learning even with one unit a token.
            gates = gates * chosen / (gates * chosen).sum(dim=-1, keepdim=True).detach()
        projections = [F.linear(z, weight) for weight in self.units.first_layers()]
        return FFNOutput(self.units(z, projections, gates), loss, {"gate": gates[:, 0].mean(dim=0)})

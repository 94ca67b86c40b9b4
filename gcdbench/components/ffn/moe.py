"""The "conventional MoE" that ConGCD is compared with."""

from typing import TYPE_CHECKING, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from gcdbench.components.ffn.base import MOST_UNITS, Context, FFNOutput
from gcdbench.components.ffn.units import Gate, GatedUnitsFFN, GateParams, LrScale, UnitParams, Units
from gcdbench.core.registry import register
from gcdbench.core.settings import problem

if TYPE_CHECKING:
    from timm.layers import Mlp


@register("ffn", "moe")
class MixtureOfExperts(GatedUnitsFFN):
    """The same K + M units and gate as `consensus`, with no masks and no thresholds."""

    title = "MoE"
    allows_replay = True
    unpublished = ("M",)

    class Params(GateParams):
        K: int = Field(8, ge=1, le=MOST_UNITS, description="There are K + M units, as in `consensus`.")
        M: int = Field(2, ge=1, le=MOST_UNITS, description="There are K + M units, as in `consensus`.")
        top_k: int | None = Field(
            None, ge=1, description="Number of units that a token uses. By default it uses all of them."
        )
        balance_weight: float = Field(0.01, ge=0, description="With `top_k`, the weight of the balance loss.")
        # These units see their whole input, where those of `consensus` see a part. At the same rate a step
        # would move the output further, and some runs diverge.
        unit_lr_scale: LrScale = Field(0.3, description=UnitParams.model_fields["unit_lr_scale"].description)

        @model_validator(mode="after")
        def _enough_units(self) -> Self:
            if (self.top_k or 0) > (units := self.K + self.M):
                raise problem(f"there are only {units} units. The nearest valid value is {units}.", "top_k")
            return self

    params: Params
    gate: Gate

    def __init__(self, params: Params, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        count, random_start = params.K + params.M, params.init == "copy" or params.top_k is not None
        self.top_k, self.balance_weight = params.top_k, params.balance_weight
        self.units = Units(mlp, count, params)
        self.gate = Gate(self.units.w1.shape[1], count, params.gate_limit, random_start=random_start)
        self._treats_each_image_alone = params.top_k is None  # the balance loss is one of the whole batch

    @classmethod
    def remark(cls, params: Params) -> str:
        return "beside the FFN" if params.init == "beside" else ""

    @classmethod
    def changes_the_pretrained_output(cls, params: Params) -> bool:
        # Under equal gates, a dense mixture of slices is the pretrained FFN already.
        return params.top_k is not None

    def _units_for_a_token(self) -> int:
        return self.top_k or super()._units_for_a_token()

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        gates, loss = self.gate(z), None
        if top_k := self.top_k:
            chosen = torch.zeros_like(gates).scatter(-1, gates.topk(top_k).indices, 1.0)
            # The Switch Transformer's balance loss. It reads class tokens, as the last block has no others.
            load, importance = chosen[:, 0].mean(dim=0) / top_k, gates[:, 0].mean(dim=0)
            loss = self.balance_weight * gates.shape[-1] * (load * importance).sum()
            # The sum is detached, or a gate that picks one unit would always be 1 and get no gradient.
            gates = gates * chosen / (gates * chosen).sum(dim=-1, keepdim=True).detach()
        return FFNOutput(
            self.units(z, self.units.activations(z), gates), loss, {"gate": gates[:, 0].mean(dim=0)}
        )

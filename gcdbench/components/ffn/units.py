"""The units E_u that a gate mixes, and the ways they start from a pretrained FFN."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFNParams
from gcdbench.components.precision import full_precision

if TYPE_CHECKING:
    from timm.layers import Mlp

CONGCD = (
    "Dissecting Generalized Category Discovery: Multiplex Consensus under Self-Deconstruction, "
    "arXiv 2508.10731"
)


class UnitParams(FFNParams):
    init: Literal["slice", "copy", "beside"] = Field(
        "slice", description="a unit is a share of the pretrained FFN, a copy of it, or new beside it"
    )
    beside_width: float = Field(
        0.02, gt=0, le=1, description="under `beside`, a unit's share of the pretrained hidden width"
    )


class Units(nn.Module):
    """Two-layer MLPs stored side by side, as one wide MLP. Gates sum to 1, so they share the output bias."""

    def __init__(self, mlp: "Mlp", count: int, params: UnitParams) -> None:
        super().__init__()
        pretrained = mlp.state_dict()
        w1, b1, w2, b2 = (pretrained[name] for name in ("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"))
        hidden, width = w1.shape
        self.input_width = width
        self.activation = mlp.act
        self.kept = mlp if params.init == "beside" else None
        # Scaled by their number, slices at equal gates add up to the pretrained FFN.
        self.output_scale = count if params.init == "slice" else 1
        match params.init:
            case "slice":
                self.widths = [hidden // count + (unit < hidden % count) for unit in range(count)]
            case "copy":
                self.widths = [hidden] * count
                w1, b1, w2 = w1.repeat(count, 1), b1.repeat(count), w2.repeat(1, count)
            case "beside":
                self.widths = [max(1, round(hidden * params.beside_width))] * count
                total = sum(self.widths)
                w1 = nn.init.normal_(w1.new_empty(total, width), std=0.02)
                b1, w2, b2 = b1.new_zeros(total), w2.new_zeros(width, total), torch.zeros_like(b2)
        self.w1, self.b1, self.w2, self.b2 = (nn.Parameter(tensor.clone()) for tensor in (w1, b1, w2, b2))

    def first_layers(self) -> Sequence[Tensor]:
        return self.w1.split(self.widths)

    def forward(self, z: Tensor, projections: Sequence[Tensor], gates: Tensor) -> Tensor:
        """The sum over u of gates[u] * E_u, given each unit's input times its first layer."""
        weights = (gates * self.output_scale).to(projections[0].dtype).split(1, dim=-1)
        biases = self.b1.to(projections[0].dtype).split(self.widths)
        hidden = [
            self.activation(projection + bias) * weight
            for projection, bias, weight in zip(projections, biases, weights, strict=True)
        ]
        mixed = F.linear(torch.cat(hidden, dim=-1), self.w2, self.b2)
        return mixed if self.kept is None else self.kept(z) + mixed


class Gate(nn.Module):
    """softmax(W z) over the units.

    It starts at equal weights, unless units would then be `tied` for good: copies under equal gates get equal
    gradients, and a top-k over equal gates picks the same units for every token.
    """

    def __init__(self, width: int, units: int, *, tied: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(units, width) * 0.02 if tied else torch.zeros(units, width))

    @full_precision
    def forward(self, z: Tensor) -> Tensor:
        return F.linear(z, self.weight).softmax(dim=-1)

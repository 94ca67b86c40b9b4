"""The units E_u that a gate mixes, and the ways in which they start from a pretrained FFN."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN, FFNParams
from gcdbench.components.ffn.fitting import FitSettings, UnitFit
from gcdbench.components.precision import full_precision
from gcdbench.components.upstream import MaskStage, Upstream
from gcdbench.core.papers import ON_LEAKY_SELEX, Paper
from gcdbench.core.registry import Read
from gcdbench.core.settings import problem

if TYPE_CHECKING:
    from timm.layers import Mlp

CONGCD = (
    "Dissecting Generalized Category Discovery: Multiplex Consensus under Self-Deconstruction, "
    "arXiv 2508.10731"
)

_ALIGNMENT = 16
"""A GPU's matrix products are fastest if their sizes are multiples of this."""

_AT_THE_BLOCKS_RATE = {"unit_lr_scale": "backbone", "gate_lr_scale": "backbone"}
"""Units that hold pretrained neurons collapse at ten times the learning rate of their block."""
_PAPERS_EQUATIONS = {"schedule": "literal", "gate_limit": None}
_DEFAULTS_BY_START: Mapping[str, Mapping[str, Any]] = {
    "slice": _AT_THE_BLOCKS_RATE | _PAPERS_EQUATIONS,
    "copy": _AT_THE_BLOCKS_RATE | _PAPERS_EQUATIONS,
    "fitted": _AT_THE_BLOCKS_RATE,
}
_START_THAT_READS = {"beside_width": "beside", "lr_reference_units": "beside", "fit": "fitted"}


def _check_lr_scale(value: Any) -> Any:
    if value in ("backbone", "ffn") or (type(value) in (int, float) and 0 <= value < float("inf")):
        return value if isinstance(value, str) else float(value)
    raise problem(f"expected a number from 0, 'backbone' or 'ffn', got {value!r}.")


LrScale = Annotated[float | Literal["backbone", "ffn"], BeforeValidator(_check_lr_scale)]


class UnitParams(FFNParams):
    """The parameters that `moe`, `consensus` and its ablations share."""

    init: Literal["beside", "fitted", "slice", "copy"] = Field(
        "beside",
        description="How the units start. `slice` splits the pretrained FFN's neurons among them, and `copy` "
        "gives each all of them. `fitted` first trains the slices to reproduce the pretrained network. "
        "`beside` keeps the pretrained FFN and adds new units to it, which departs from Eq. 10. The default "
        "is `slice` on DINO and `beside` elsewhere. The start sets the defaults of `schedule`, `gate_limit` "
        "and the learning rates.",
    )
    beside_width: float = Field(
        1 / 16,
        gt=0,
        le=1,
        description="With `init: beside`, each unit's number of neurons, as a share of the pretrained FFN's.",
    )
    fit: FitSettings = Field(FitSettings(), description="With `init: fitted`, how the units are fitted.")
    unit_lr_scale: LrScale = Field(
        1.0,
        description="Multiplies training.lr for the units. `backbone` stands for training.backbone_lr_scale, "
        "and `ffn` for training.ffn_lr_scale.",
    )
    lr_reference_units: int = Field(
        10,
        ge=1,
        description="With `init: beside`, numeric values of `unit_lr_scale` and `gate_lr_scale` are "
        "multiplied by U / lr_reference_units for U units, so that few units learn no faster than many.",
    )

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_start(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = _DEFAULTS_BY_START.get(str(values.get("init", cls.model_fields["init"].default)), {})
        return {name: value for name, value in defaults.items() if name in cls.model_fields} | values

    def identity(self) -> dict[str, Any]:
        """Leaves out the settings that only another start reads."""
        values = super().identity().items()
        return {name: value for name, value in values if _START_THAT_READS.get(name, self.init) == self.init}


class GateParams(UnitParams):
    """The parameters of a variant that learns the gate G."""

    gate_limit: float | None = Field(
        1.0, gt=0, description="Keeps the gate's logits within ± this value. With null the gate is unbounded."
    )
    gate_lr_scale: LrScale = Field(
        1.0, description="Multiplies training.lr for the gate. It takes the values of `unit_lr_scale`."
    )


class Units(nn.Module):
    """Two-layer MLPs that are stored side by side, as one wide MLP.

    They are computed in batches of u units with W neurons each. Under `torch.compile` all U units are one
    batch, which the compiler fuses into a few kernels. Otherwise each unit is a batch of its own, because
    small intermediate values are faster on a CPU.

    The gates sum to 1, so all units can share one output bias.

    Args:
        mlp: The block's pretrained FFN.
        count: The number of units.
        params: Says how they start.
    """

    def __init__(self, mlp: "Mlp", count: int, params: UnitParams) -> None:
        super().__init__()
        pretrained = mlp.state_dict()
        w1, b1, w2, b2 = (pretrained[name] for name in ("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"))
        hidden, width = w1.shape
        self.activation = mlp.act
        self.kept = mlp if params.init == "beside" else None
        self.output_scale = 1
        match params.init:
            case "slice" | "fitted":
                self.widths = [hidden // count + (unit < hidden % count) for unit in range(count)]
                # Under equal gates, the scaled slices add up to the pretrained FFN.
                self.output_scale = count
            case "copy":
                self.widths = [hidden] * count
                w1, b1, w2 = w1.repeat(count, 1), b1.repeat(count), w2.repeat(1, count)
            case "beside":
                self.widths = [max(1, round(hidden * params.beside_width))] * count
                total = sum(self.widths)
                w1 = nn.init.normal_(w1.new_empty(total, width), std=0.02)
                b1, w2, b2 = b1.new_zeros(total), w2.new_zeros(width, total), torch.zeros_like(b2)
        self.w1, self.b1, self.w2, self.b2 = (nn.Parameter(tensor.clone()) for tensor in (w1, b1, w2, b2))

    def in_batches(self, per_unit: Tensor) -> Sequence[Tensor]:
        """Splits a tensor whose last axis has one entry for each unit into the batches of units."""
        return per_unit.split(len(self.widths) if torch.compiler.is_compiling() else 1, dim=-1)

    def first_layers(self) -> list[Tensor]:
        """Each batch's first weight matrices, (u, W, D)."""
        return self._batches_of(self.w1)

    def biases(self) -> list[Tensor]:
        """Each batch's first biases, (u, W)."""
        return self._batches_of(self.b1)

    def project(self, z: Tensor) -> list[Tensor]:
        """Applies all first layers, without biases, to the same z. Returns (B, T, u, W) for each batch."""
        return self._split(F.linear(z, self._padded(self.w1)), dim=2)

    def activations(self, z: Tensor) -> list[Tensor]:
        """Each batch's hidden activations (B, T, u, W), if every unit gets the whole of z."""
        return [
            self.activation(each + bias) for each, bias in zip(self.project(z), self.biases(), strict=True)
        ]

    def forward(self, z: Tensor, activations: Sequence[Tensor], gates: Tensor) -> Tensor:
        """Computes the sum over u of G_u · E_u, and adds the pretrained FFN's output if that is kept.

        Args:
            z: The FFN's input, (B, T, D).
            activations: Each batch's hidden activations, (B, T, u, W).
            gates: The units' weights G, (B, T, U).

        Returns:
            The FFN's output, (B, T, D).
        """
        weights = self.in_batches((gates * self.output_scale).to(activations[0].dtype))
        hidden = [
            (each * gate[..., None]).flatten(2) for each, gate in zip(activations, weights, strict=True)
        ]
        mixed = F.linear(torch.cat(hidden, dim=-1), self._padded(self.w2, dim=1), self.b2)
        return mixed if self.kept is None else self.kept(z) + mixed

    def without_selection(self, z: Tensor) -> Tensor:
        """The output at equal gates, with no thresholds or masks. It starts as the pretrained FFN's."""
        return self(z, self.activations(z), z.new_full((len(self.widths),), 1 / len(self.widths)))

    def _batches_of(self, weight: Tensor) -> list[Tensor]:
        if torch.is_autocast_enabled(weight.device.type):
            weight = weight.to(torch.get_autocast_dtype(weight.device.type))
        return self._split(self._padded(weight), dim=0)

    def _padded(self, weight: Tensor, dim: int = 0) -> Tensor:
        """Gives the units of one batch equal widths, with zero weights that add nothing to the output."""
        if not torch.compiler.is_compiling():
            return weight
        width = math.ceil(max(self.widths) / _ALIGNMENT) * _ALIGNMENT
        later_axes = (0, 0) * (weight.ndim - 1 - dim)
        parts = weight.split(self.widths, dim)
        return torch.cat([F.pad(part, (*later_axes, 0, width - part.shape[dim])) for part in parts], dim)

    def _split(self, neurons: Tensor, dim: int) -> list[Tensor]:
        """Splits an axis that runs over all neurons, padding included, into (u, W) for each batch."""
        if torch.compiler.is_compiling():
            return [neurons.unflatten(dim, (len(self.widths), -1))]
        return [part.unsqueeze(dim) for part in neurons.split(self.widths, dim)]


class Gate(nn.Module):
    """Computes softmax(W z) over the units.

    Args:
        width: The size D of z.
        units: The number of units.
        limit: If given, logits pass through limit · tanh(· / limit). No unit can then get more than
            exp(2 · limit) times another's weight, whatever the learning rate and the batch size.
        random_start: Starts from small random weights, not from equal gates. Copies of one FFN need that,
            as they would otherwise get equal gradients for ever. So does a top-k choice.
    """

    def __init__(
        self, width: int, units: int, limit: float | None = None, *, random_start: bool = False
    ) -> None:
        super().__init__()
        self.limit = limit
        self.weight = nn.Parameter(
            torch.randn(units, width) * 0.02 if random_start else torch.zeros(units, width)
        )

    @full_precision
    def forward(self, z: Tensor) -> Tensor:
        logits = F.linear(z, self.weight)
        if self.limit is not None:
            logits = self.limit * torch.tanh(logits / self.limit)
        return logits.softmax(dim=-1)


class GatedUnitsFFN(FFN):
    """An FFN made of units and, optionally, a gate. It declares their fit and their learning rates."""

    citation = CONGCD
    published_settings: ClassVar[Mapping[str, Any]] = {"init": "slice"}
    params: UnitParams
    units: Units
    gate: Gate | None

    @classmethod
    def defaults(cls, family: str) -> Mapping[str, Any]:
        # The paper's equations train well on the paper's backbone. On DINOv2 they lose several points.
        return cls.published_settings if family == "dino" else {}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The paper scores every method with one evaluator."""
        paper = super().paper(dataset, backbone, method)
        settings = {**paper.settings, "evaluator": "balanced-ss-kmeans"}
        return Paper(settings, paper.unknown, obstacle=ON_LEAKY_SELEX if method == "selex" else "")

    @classmethod
    def remark(cls, params: Any) -> str:
        return "not Eq. 10" if params.init == "beside" else ""

    @classmethod
    def upstream(cls, params: Any, reads: frozenset[Read]) -> Sequence[Upstream]:
        stages = list(super().upstream(params, reads))
        if params.init == "fitted" and cls.changes_the_pretrained_output(params):
            masks = next((stage for stage in stages if isinstance(stage, MaskStage)), None)
            stages.append(
                UnitFit(params, params.fit, masks, "patch_outputs" in reads, _not_in_the_fit(params))
            )
        return stages

    @classmethod
    def changes_the_pretrained_output(cls, params: Any) -> bool:
        """Whether slices of the pretrained FFN give another output than it, so that a fit has work to do."""
        return True

    def _units_for_a_token(self) -> int:
        """The number of units whose gates sum to 1."""
        return len(self.units.widths)

    def lr_scales(self, backbone: float, ffn: float) -> Mapping[Tensor, float]:
        # Each of U units has a gate near 1/U in its output and again in its gradient, so a step moves their
        # sum by U / U². Unless the rate grows with U, fewer units learn faster, and two of them diverge.
        is_beside = self.params.init == "beside"
        growth = self._units_for_a_token() / self.params.lr_reference_units if is_beside else 1

        def number(scale: float | str) -> float:
            return {"backbone": backbone, "ffn": ffn}[scale] if isinstance(scale, str) else scale * growth

        scales: dict[Tensor, float] = dict.fromkeys(
            self.units.parameters(recurse=False), number(self.params.unit_lr_scale)
        )
        if not isinstance(self.params.unit_lr_scale, str):
            # A gate of 1/U slows every other weight of a unit by U². The shared bias has no gate, so at a
            # learning rate that suits the rest it would shift all features.
            scales[self.units.b2] = backbone
        if self.gate is not None and isinstance(self.params, GateParams):
            scales[self.gate.weight] = number(self.params.gate_lr_scale)
        return scales


def _not_in_the_fit(params: UnitParams) -> set[str]:
    """Names the settings that cannot change a fit. eta moves its ratios only under Eq. 9's literal form."""
    unused = {"unit_lr_scale", "gate_lr_scale", "gradient_window", "balance_weight"}
    return unused if getattr(params, "schedule", None) == "literal" else unused | {"eta"}

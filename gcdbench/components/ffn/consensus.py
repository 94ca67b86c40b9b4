"""ConGCD's consensus FFN (Eq. 6-10), and the three ablations of its Table 4.

Shapes are written with B images, T tokens, N patches, D channels and U = K + M units.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from gcdbench.components.ffn.base import MOST_UNITS, Context, FFNOutput, MaskParams
from gcdbench.components.ffn.thresholds import (
    project_selected,
    select_within_token,
    sort_descending,
    whole_rank,
)
from gcdbench.components.ffn.units import Gate, GatedUnitsFFN, GateParams, UnitParams, Units
from gcdbench.core.registry import Read, register
from gcdbench.core.settings import AddedLater, problem

if TYPE_CHECKING:
    from timm.layers import Mlp


class ThresholdParams(UnitParams):
    """The parameters of the thresholds, which every consensus variant has."""

    r: float = Field(
        0.5,
        gt=0,
        le=1,
        description="Ratio r: the threshold's rank, as a share of the values that are ranked.",
    )
    r_per_unit: Annotated[tuple[float, ...] | None, AddedLater(None)] = Field(
        None, description="A ratio for each unit in place of `r`, with the dominant units first."
    )
    rank: Literal["channel", "token", "within-token"] = Field(
        "channel",
        description="What is ranked: each input channel over an image's patches, whole patches by their "
        "mean, or a unit's hidden activations within each token.",
    )

    @property
    def dominant_units(self) -> int:
        """K, or 0 for the variant without dominant units."""
        return getattr(self, "K", 0)

    @property
    def unit_count(self) -> int:
        """U = K + M."""
        return self.dominant_units + getattr(self, "M", 0)

    @model_validator(mode="after")
    def _one_ratio_for_each_unit(self) -> Self:
        if self.r_per_unit is None:
            return self
        if len(self.r_per_unit) != self.unit_count or not all(0 < r <= 1 for r in self.r_per_unit):
            raise problem(
                f"expected {self.unit_count} ratios above 0 and up to 1, one for each unit, got "
                f"{list(self.r_per_unit)}.",
                "r_per_unit",
            )
        if self.r != type(self).model_fields["r"].default:
            raise problem("has no effect beside ffn.r_per_unit. Set only one of the two.", "r")
        return self


class ContextualParams(ThresholdParams):
    """The parameters of a variant with contextual units."""

    M: int = Field(2, ge=1, le=MOST_UNITS, description="Number M of contextual units.")


class SchedulerParams(ThresholdParams, GateParams):
    """The parameters of a variant with the scheduler, which learns the gate and the ratios."""

    eta: float = Field(
        0.5, ge=0, description="Factor η: how far the scheduler can move a unit's ratio from r."
    )
    schedule: Annotated[Literal["centred", "literal"], AddedLater("literal")] = Field(
        "centred",
        description="`literal` is Eq. 9, which starts every ratio at r + η/U for U units. `centred` "
        "subtracts η/U, so that every variant starts at r.",
    )
    gradient_window: float = Field(
        0.1,
        gt=0,
        le=1,
        description="The rank R gets its gradient from this share of the ranked values on either side of it.",
    )


class ConsensusFFN(GatedUnitsFFN):
    """Computes f(z) = Σ_u G(z)_u · E_u(the activations that unit u selects), as in Eq. 10.

    A dominant unit keeps the activations at or above its threshold, under its primitive's mask. A contextual
    unit keeps those at or below its threshold. The scheduler learns G and each threshold's rank. A variant
    lacks the parts for which its `Params` have no settings.
    """

    reads: frozenset[Read] = frozenset({"patch_inputs", "masks"})
    params: ThresholdParams
    _treats_each_image_alone = True

    def __init__(self, params: ThresholdParams, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        count = params.unit_count
        self.units, self.gate = Units(mlp, count, params), None
        width = self.units.w1.shape[1]
        if isinstance(params, SchedulerParams):
            self.gate = Gate(width, count, params.gate_limit, random_start=params.init == "copy")
            self.separation = Gate(width, count)  # W_ASR of Eq. 9, which moves each unit's ratio
        ratios = torch.tensor(params.r_per_unit or [params.r] * count, dtype=torch.float64)
        self.register_buffer("r", ratios, persistent=False)
        if params.rank == "within-token":
            self.reads = self.reads - {"patch_inputs"}

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        gates, ratios = self._schedule(z)
        if self.params.rank == "within-token":
            activations = self._rank_within_tokens(z, ratios, context)
            by_unit = zip(self.units.widths, ratios.T, strict=True)
            realised = torch.stack([whole_rank(width * ratio, width) / width for width, ratio in by_unit], 1)
        else:
            assert context.patch_inputs is not None
            activations, patches = self._rank_over_patches(z, ratios, context), context.patch_inputs.shape[1]
            realised = whole_rank(patches * ratios, patches) / patches
        logs = {"gate": gates[:, 0].mean(dim=0), "ratio": realised.mean(dim=0)}
        return FFNOutput(self.units(z, activations, gates), logs=logs)

    def _schedule(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 8 and 9: each token's gate G (B, T, U), and each image's ratios R*/N (B, U)."""
        params, count = self.params, self.params.unit_count
        r = self.get_buffer("r")
        if self.gate is None or not isinstance(params, SchedulerParams):
            return z.new_full((len(z), 1, count), 1 / count), r.to(z.dtype).expand(len(z), -1)
        shares = self.separation(z[:, 0])
        if params.schedule == "centred":
            shares = shares - shares.new_zeros(count).softmax(dim=0)  # 1/U, rounded exactly as the shares are
        return self.gate(z), r.to(shares.dtype) + params.eta * shares

    def _rank_over_patches(self, z: Tensor, ratios: Tensor, context: Context) -> list[Tensor]:
        """Each unit's hidden activations, when the threshold applies to its input (Eq. 6 and 7)."""
        assert context.patch_inputs is not None
        patches = context.patch_inputs.shape[1]
        scores, ranked = self._scores(z), sort_descending(self._scores(context.patch_inputs))
        projections = project_selected(
            z,
            self.units.w1,
            self.units.widths,
            scores,
            ranked,
            patches * ratios,
            dominant=self.params.dominant_units,
            window=self._window(patches),
        )
        return [self.units.activation(each) for each in self._pre_activations(projections, context)]

    def _rank_within_tokens(self, z: Tensor, ratios: Tensor, context: Context) -> list[Tensor]:
        """Each unit's hidden activations, when the threshold applies to those, token by token."""
        projections = F.linear(z, self.units.w1).split(self.units.widths, dim=-1)
        activations = []
        for unit, values in enumerate(self._pre_activations(projections, context)):
            width, dominant = values.shape[-1], unit < self.params.dominant_units
            kept = select_within_token(
                values, width * ratios[:, unit], above=dominant, window=self._window(width)
            )
            activations.append(self.units.activation(values) * kept)
        return activations

    def _pre_activations(self, projections: Sequence[Tensor], context: Context) -> list[Tensor]:
        """Applies masks and biases. A mask is one number for each token, so it can follow the weights."""
        masked = list(projections)
        if context.masks is not None:
            # The class token and the registers belong to every primitive.
            masks = F.pad(context.masks, (0, 0, context.prefix_tokens, 0), value=1).to(masked[0].dtype)
            for unit in range(self.params.dominant_units):
                masked[unit] = masked[unit] * masks[..., unit, None]
        return self.units.add_biases(masked)

    def _scores(self, z: Tensor) -> Tensor:
        """The values that are ranked over the patches."""
        return z.detach() if self.params.rank == "channel" else z.detach().mean(dim=-1, keepdim=True)

    def _window(self, ranked: int) -> int:
        return max(1, round(getattr(self.params, "gradient_window", 0) * ranked))

    def received(self, z: Tensor, context: Context) -> Mapping[str, Tensor]:
        """The mean length of what each kind of unit selects of each patch, before any mask."""
        if (patches := context.patch_inputs) is None:
            return {}
        ratios = self._schedule(z)[1]
        if self.params.rank == "within-token":
            selected = self._rank_within_tokens(patches, ratios, Context(0))
        else:
            scores = self._scores(patches)
            ranks, ranked = whole_rank(patches.shape[1] * ratios, patches.shape[1]), sort_descending(scores)
            selected = []
            for unit in range(self.params.unit_count):
                threshold = ranked[range(len(z)), :, ranks[:, unit] - 1][:, None]
                dominant = unit < self.params.dominant_units
                selected.append(patches * (scores >= threshold if dominant else scores <= threshold))
        lengths = defaultdict(list)
        for unit, values in enumerate(selected):
            lengths["dominant" if unit < self.params.dominant_units else "weak"].append(values.norm(dim=-1))
        return {name: torch.stack(each).mean(dim=0) for name, each in lengths.items()}


@register("ffn", "consensus")
class Consensus(ConsensusFFN):
    """ConGCD: a scheduler mixes K units for strong, masked activations with M units for weak ones."""

    title = "ConGCD"
    allows_replay = True

    class Params(SchedulerParams, ContextualParams, MaskParams):
        pass


@register("ffn", "consensus-no-dominant")
class NoDominant(ConsensusFFN):
    """ConGCD without dominant units, and so without primitives."""

    title = "ConGCD w/o dominant"
    allows_replay = True
    reads = frozenset({"patch_inputs"})

    class Params(SchedulerParams, ContextualParams):
        pass


@register("ffn", "consensus-no-contextual")
class NoContextual(ConsensusFFN):
    """ConGCD without contextual units."""

    title = "ConGCD w/o contextual"
    allows_replay = True

    class Params(SchedulerParams, MaskParams):
        pass


@register("ffn", "consensus-no-scheduler")
class NoScheduler(ConsensusFFN):
    """ConGCD without the scheduler: the units have equal weights, and the ratio stays at r."""

    title = "ConGCD w/o scheduler"
    allows_replay = True

    class Params(ContextualParams, MaskParams):
        pass

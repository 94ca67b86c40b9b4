"""ConGCD's consensus FFN (Eq. 6-10), and the three ablations of its Table 4.

Shapes are written with B images, T tokens, N patches, D channels and U = K + M units.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from gcdbench.components.ffn.base import MOST_UNITS, Context, FFNOutput, MaskParams
from gcdbench.components.ffn.thresholds import (
    Thresholds,
    project_selected,
    project_unit_by_unit,
    select_over_patches,
    select_within_tokens,
    thresholds_over_patches,
    whole_rank,
)
from gcdbench.components.ffn.units import Gate, GatedUnitsFFN, GateParams, UnitParams, Units
from gcdbench.core.registry import Read, register
from gcdbench.core.settings import problem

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
    r_per_unit: tuple[float, ...] | None = Field(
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
    schedule: Literal["centred", "literal"] = Field(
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
    r: Tensor
    eta: Tensor
    signs: Tensor
    widths: Tensor
    windows: Tensor
    _treats_each_image_alone = True

    def __init__(self, params: ThresholdParams, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        count = params.unit_count
        # A compiler cannot trace all of pydantic, so the forward pass reads no `params`.
        self.ranking, self.dominant = params.rank, params.dominant_units
        self.centred, self.window_share = False, 0.0
        self.units, self.gate = Units(mlp, count, params), None
        width = self.units.w1.shape[1]
        if isinstance(params, SchedulerParams):
            self.gate = Gate(width, count, params.gate_limit, random_start=params.init == "copy")
            self.separation = Gate(width, count)  # W_ASR of Eq. 9, which moves each unit's ratio
            self.centred, self.window_share = params.schedule == "centred", params.gradient_window
        if params.rank == "within-token":
            self.reads = self.reads - {"patch_inputs"}
        # As buffers, these need no upload in a step, and runs that differ in r or η share compiled code.
        constants = {
            "r": torch.tensor(params.r_per_unit or [params.r] * count, dtype=torch.float64),
            "eta": torch.tensor(getattr(params, "eta", 0), dtype=torch.float64),
            "signs": torch.where(torch.arange(count) < params.dominant_units, 1.0, -1.0),
            "widths": torch.tensor(self.units.widths),
            "windows": torch.tensor([self._window(each) for each in self.units.widths]),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        gates, ratios = self._schedule(z)
        ranked: Tensor | int
        if self.ranking == "within-token":
            activations, ranked = self._rank_within_tokens(z, ratios, context), self.widths
        else:
            assert context.patch_inputs is not None
            activations, ranked = self._rank_over_patches(z, ratios, context), context.patch_inputs.shape[1]
        realised = whole_rank(ranked * ratios, ranked) / ranked
        logs = {"gate": gates[:, 0].mean(dim=0), "ratio": realised.mean(dim=0)}
        return FFNOutput(self.units(z, activations, gates), logs=logs)

    def _schedule(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 8 and 9: each token's gate G (B, T, U), and each image's ratios R*/N (B, U)."""
        count = len(self.r)
        if self.gate is None:
            return z.new_full((len(z), 1, count), 1 / count), self.r.to(z.dtype).expand(len(z), -1)
        shares = self.separation(z[:, 0])
        if self.centred:
            shares = shares - shares.new_zeros(count).softmax(dim=0)  # 1/U, rounded exactly as the shares are
        return self.gate(z), self.r.to(shares.dtype) + self.eta.to(shares.dtype) * shares

    def _rank_over_patches(self, z: Tensor, ratios: Tensor, context: Context) -> list[Tensor]:
        """Each batch's hidden activations, when the threshold applies to a unit's input (Eq. 6 and 7)."""
        assert context.patch_inputs is not None
        thresholds, layers = self._thresholds(context.patch_inputs, ratios), self.units.first_layers()
        if torch.compiler.is_compiling():
            projections = [project_selected(z, layers[0], self._scores(z), thresholds, self.signs)]
        else:
            projections = project_unit_by_unit(z, layers, self._scores(z), thresholds, self.dominant)
        return [self.units.activation(each) for each in self._pre_activations(projections, context)]

    def _rank_within_tokens(self, z: Tensor, ratios: Tensor, context: Context) -> list[Tensor]:
        """Each batch's hidden activations, when the threshold applies to those, token by token."""
        per_unit = (self.widths * ratios, self.widths, self.windows, self.signs)
        values = self._pre_activations(self.units.project(z), context)
        return [
            self.units.activation(each) * select_within_tokens(each, *settings)
            for each, *settings in zip(values, *map(self.units.in_batches, per_unit), strict=True)
        ]

    def _pre_activations(self, projections: list[Tensor], context: Context) -> list[Tensor]:
        """Applies masks and biases. A mask is one number for each token, so it can follow the weights."""
        if context.masks is not None and self.dominant:
            # The class token and the registers belong to every primitive. Contextual units have no mask.
            masks = F.pad(context.masks, (0, len(self.r) - self.dominant, context.prefix_tokens, 0), value=1)
            batches = zip(projections, self.units.in_batches(masks.to(projections[0].dtype)), strict=True)
            projections = [
                each * mask[..., None] if index < self.dominant else each
                for index, (each, mask) in enumerate(batches)
            ]
        return [each + bias for each, bias in zip(projections, self.units.biases(), strict=True)]

    def _thresholds(self, patches: Tensor, ratios: Tensor) -> Thresholds:
        count = patches.shape[1]
        return thresholds_over_patches(self._scores(patches), count * ratios, self._window(count))

    def _scores(self, z: Tensor) -> Tensor:
        """The values that are ranked over the patches."""
        return z.detach() if self.ranking == "channel" else z.detach().mean(dim=-1, keepdim=True)

    def _window(self, ranked: int) -> int:
        return max(1, round(self.window_share * ranked))

    def received(self, z: Tensor, context: Context) -> Mapping[str, Tensor]:
        """The mean length of what each kind of unit selects of each patch, before any mask."""
        if (patches := context.patch_inputs) is None:
            return {}
        ratios, dominant = self._schedule(z)[1], self.dominant
        if self.ranking == "within-token":
            activations = self._rank_within_tokens(patches, ratios, Context(0))
            lengths = torch.cat([each.norm(dim=-1) for each in activations], dim=-1).movedim(-1, 0)
        else:
            thresholds = self._thresholds(patches, ratios)
            lengths = (patches * select_over_patches(self._scores(patches), thresholds, self.signs)).norm(
                dim=-1
            )
        groups = {"dominant": lengths[:dominant], "weak": lengths[dominant:]}
        return {name: each.mean(dim=0) for name, each in groups.items() if len(each)}


@register("ffn", "consensus")
class Consensus(ConsensusFFN):
    """ConGCD: a scheduler mixes K units for strong, masked activations with M units for weak ones."""

    title = "ConGCD"
    allows_replay = True
    unpublished = ("r", "eta", "M", "primitives.iterations")

    class Params(SchedulerParams, ContextualParams, MaskParams):
        pass


@register("ffn", "consensus-no-dominant")
class NoDominant(ConsensusFFN):
    """ConGCD without dominant units, and so without primitives."""

    title = "ConGCD w/o dominant"
    allows_replay = True
    unpublished = ("r", "eta", "M")
    reads = frozenset({"patch_inputs"})

    class Params(SchedulerParams, ContextualParams):
        pass


@register("ffn", "consensus-no-contextual")
class NoContextual(ConsensusFFN):
    """ConGCD without contextual units."""

    title = "ConGCD w/o contextual"
    allows_replay = True
    unpublished = ("r", "eta", "primitives.iterations")

    class Params(SchedulerParams, MaskParams):
        pass


@register("ffn", "consensus-no-scheduler")
class NoScheduler(ConsensusFFN):
    """ConGCD without the scheduler: the units have equal weights, and the ratio stays at r."""

    title = "ConGCD w/o scheduler"
    allows_replay = True
    unpublished = ("r", "M", "primitives.iterations")

    class Params(ContextualParams, MaskParams):
        pass

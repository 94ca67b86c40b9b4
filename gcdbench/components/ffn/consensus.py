"""ConGCD's consensus FFN (Eq. 6-10), and the three ablations of its Table 4."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.ffn.base import FFN, MOST_UNITS, Context, FFNOutput, MaskParams
from gcdbench.components.ffn.thresholds import project_selected, sort_descending, whole_rank
from gcdbench.components.ffn.units import CONGCD, Gate, UnitParams, Units
from gcdbench.core.registry import Read, register

if TYPE_CHECKING:
    from timm.layers import Mlp


class ThresholdParams(UnitParams):
    r: float = Field(0.5, gt=0, le=1, description="the threshold's rank, as a share of the patches")
    rank: Literal["channel", "token"] = Field(
        "channel", description="rank each channel over the patches, or whole tokens by their mean"
    )


class ContextualParams(ThresholdParams):
    M: int = Field(2, ge=1, le=MOST_UNITS, description="contextual units")


class SchedulerParams(ThresholdParams):
    eta: float = Field(0.5, ge=0, description="how far the scheduler can raise a unit's ratio above r")
    gradient_window: float = Field(
        0.1, gt=0, le=1, description="share of the patches, to either side of R, that gives R its gradient"
    )


class ConsensusFFN(FFN):
    """Has the parts that its parameters have: dominant units, contextual units and the scheduler."""

    citation = CONGCD
    reads: ClassVar[frozenset[Read]] = frozenset({"patch_inputs", "masks"})
    params: ThresholdParams

    def __init__(self, params: ThresholdParams, mlp: "Mlp") -> None:
        super().__init__(params, mlp)
        self.dominant = params.K if isinstance(params, MaskParams) else 0
        self.count = self.dominant + (params.M if isinstance(params, ContextualParams) else 0)
        self.units = Units(mlp, self.count, params)
        if isinstance(params, SchedulerParams):
            self.gate = Gate(self.units.input_width, self.count, tied=params.init == "copy")
            self.separation = Gate(self.units.input_width, self.count)  # W_ASR

    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        assert context.patch_inputs is not None
        patches = context.patch_inputs.shape[1]
        gates, ratios, window = self._schedule(z)
        scores, ranked = self._scores(z), sort_descending(self._scores(context.patch_inputs))
        # The class token and registers belong to every primitive.
        masks = (
            None if context.masks is None else F.pad(context.masks, (0, 0, context.prefix_tokens, 0), value=1)
        )

        projections = []
        for unit, weight in enumerate(self.units.first_layers()):
            dominant = unit < self.dominant
            projection = project_selected(
                z,
                weight,
                scores,
                ranked,
                patches * ratios[:, unit],
                above=dominant,
                window=max(1, round(window * patches)),
            )
            if dominant and masks is not None:
                # A mask is one number a token, so it can follow the first layer, which is narrower than z.
                projection = projection * masks[..., unit, None].to(projection.dtype)
            projections.append(projection)

        realised = whole_rank(patches * ratios, patches) / patches
        logs = {"gate": gates[:, 0].mean(dim=0), "ratio": realised.mean(dim=0)}
        return FFNOutput(self.units(z, projections, gates), logs=logs)

    def received(self, z: Tensor, context: Context) -> Mapping[str, Tensor]:
        """The mean length of the selected activations, before any mask."""
        assert context.patch_inputs is not None
        patches, scores = context.patch_inputs, self._scores(context.patch_inputs)
        ranked, ranks = (
            sort_descending(scores),
            whole_rank(patches.shape[1] * self._schedule(z)[1], patches.shape[1]),
        )
        lengths = defaultdict(list)
        for unit in range(self.count):
            threshold = ranked[range(len(z)), :, ranks[:, unit] - 1][:, None]
            name, chosen = (
                ("dominant", scores >= threshold) if unit < self.dominant else ("weak", scores <= threshold)
            )
            lengths[name].append((patches * chosen).norm(dim=-1))
        return {name: torch.stack(each).mean(dim=0) for name, each in lengths.items()}

    def _schedule(self, z: Tensor) -> tuple[Tensor, Tensor, float]:
        """A unit's weight for each token, its ratio R*/N for each image, and the gradient's window."""
        params = self.params
        if isinstance(params, SchedulerParams):
            return self.gate(z), params.r + params.eta * self.separation(z[:, 0]), params.gradient_window
        return (
            z.new_full((len(z), 1, self.count), 1 / self.count),
            z.new_full((len(z), self.count), params.r),
            0,
        )

    def _scores(self, z: Tensor) -> Tensor:
        return z.detach() if self.params.rank == "channel" else z.detach().mean(dim=-1, keepdim=True)


@register("ffn", "consensus")
class Consensus(ConsensusFFN):
    """ConGCD: K dominant units on masked strong activations, M contextual units on weak ones, scheduled."""

    class Params(SchedulerParams, ContextualParams, MaskParams):
        pass


@register("ffn", "consensus-no-dominant")
class NoDominant(ConsensusFFN):
    """ConGCD without dominant units, and so without primitives."""

    reads = frozenset({"patch_inputs"})

    class Params(SchedulerParams, ContextualParams):
        pass


@register("ffn", "consensus-no-contextual")
class NoContextual(ConsensusFFN):
    """ConGCD without contextual units."""

    class Params(SchedulerParams, MaskParams):
        pass


@register("ffn", "consensus-no-scheduler")
class NoScheduler(ConsensusFFN):
    """ConGCD with equal unit weights and the fixed rank N * r."""

    class Params(ContextualParams, MaskParams):
        pass

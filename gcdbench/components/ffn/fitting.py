"""The `fitted` start: a variant's units and gate are regressed on the pretrained network, without labels."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFNParams
from gcdbench.components.ffn.standard import Standard
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import TailBlock
from gcdbench.components.upstream import MaskStage, Upstream, UpstreamData
from gcdbench.core import registry
from gcdbench.core.keys import stream
from gcdbench.core.settings import Seed, Settings

_STEPS_PER_EPOCH = 20
"""A fit is counted in steps. An epoch here is only the interval at which it can be saved."""
_WARMUP_SHARE = 0.3
_BATCHES_MEASURED = 8
_LEAST_COSINE = 0.9


class FitSettings(Settings):
    """The settings under `ffn.fit`."""

    steps: int = Field(400, ge=1, le=1_000_000, description="Number of Adam steps.")
    batch_size: int = Field(32, ge=1, le=65_536, description="Number of images in a step.")
    lr: float = Field(
        1e-3, gt=0, description="Peak learning rate, after a warm-up and before a cosine decay."
    )
    views: int = Field(
        2, ge=0, le=64, description="Stored augmented views of each image, used beside its centre crop."
    )
    max_images: int = Field(10_000, ge=1, description="The fit uses at most this many images.")
    seed: Seed | None = Field(
        None,
        description="Seed of the fit. By default it is the run's. With a number, all seeds share one fit.",
    )


class Regression(nn.Module):
    """The last blocks twice over: a student with the variant's FFNs, and the pretrained teacher.

    Args:
        shared: Blocks that keep their FFN, and so come before both.
        teacher: The timm blocks whose FFN is replaced.
        student: The same blocks with the variant's FFNs.
        norm: The network's final norm.
        whole: Whether the last block's patch tokens matter too, and not just its class token.
    """

    def __init__(
        self,
        shared: Sequence[Any],
        teacher: Sequence[Any],
        student: Sequence[TailBlock],
        norm: Any,
        whole: bool,
    ) -> None:
        super().__init__()
        self.shared, self.norm, self.whole = nn.Sequential(*shared), norm, whole
        self.student: Any = nn.ModuleList(student)
        self.teacher: Any = nn.ModuleList(
            TailBlock(block, Standard(Standard.Params(name="standard"), block.mlp), student[0].prefix_tokens)
            for block in teacher
        )

    def forward(self, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        """The student's and the teacher's tokens after each block. The last pair is after the final norm."""
        with torch.no_grad():
            tokens = self.shared(inputs.tokens)
            targets = self._outputs(self.teacher, tokens, None)
        return list(zip(self._outputs(self.student, tokens, inputs.masks), targets, strict=True))

    def cosine(self, data: UpstreamData) -> float:
        """The mean cosine between the student's and the teacher's class token, on the first images."""
        cosines = []
        for inputs in islice(data.all_centre_crops(), _BATCHES_MEASURED):
            with data.autocast():
                output, target = self(inputs)[-1]
            cosines.append(F.cosine_similarity(output[:, 0].float(), target[:, 0].float()))
        return float(torch.cat(cosines).mean())

    def _outputs(self, blocks: Any, x: Tensor, masks: Tensor | None) -> list[Tensor]:
        *earlier, last = blocks
        outputs = []
        for block in earlier:
            outputs.append(x := block(x, masks)[0])
        x = (last(x, masks) if self.whole or not last.allows_class_token_alone else last.class_token(x))[0]
        return [*outputs, self.norm(x if self.whole else x[:, :1])]


class UnitFit(Upstream):
    """Trains the units and the gate G so that the variant's blocks reproduce the pretrained ones.

    The loss is the sum over the replaced blocks of the squared error, divided by the target's variance.
    The scheduler's weights for the ratios (W_ASR) stay zero, so every variant starts from the same ratios.

    Args:
        params: The variant's parameters.
        settings: The fit's own settings.
        masks_from: The primitives, if the variant reads masks.
        whole: Whether the run reads the last block's patch tokens.
        ignored: The variant's parameters that cannot change the fit.
    """

    kind = "fit"

    def __init__(
        self,
        params: FFNParams,
        settings: FitSettings,
        masks_from: MaskStage | None,
        whole: bool,
        ignored: set[str],
    ) -> None:
        self.params, self.settings, self.whole, self.ignored = params, settings, whole, ignored
        self.masks_from, self.seed, self.max_images = masks_from, settings.seed or 0, settings.max_images
        self.follows_run_seed = settings.seed is None
        self.views, self.epochs = settings.views, math.ceil(settings.steps / _STEPS_PER_EPOCH)

    def __str__(self) -> str:
        return f"fitted units for {self.params.name}"

    def identity(self) -> Any:
        own = {name: value for name, value in self.params.identity().items() if name not in self.ignored}
        return [own, registry.get("ffn", self.params.name).version, self.whole]

    def uses(self) -> Sequence[tuple[str, str]]:
        return [("ffn", self.params.name)]

    def build(self, backbone: Backbone) -> Regression:
        vit: Any = backbone.load()
        tail, prefix_tokens = list(vit.blocks)[backbone.cut :], backbone.architecture.prefix_tokens
        shared, replaced = tail[: -self.params.blocks], tail[-self.params.blocks :]
        student = [
            TailBlock(block, registry.build("ffn", self.params, block.mlp), prefix_tokens)
            for block in replaced
        ]
        return Regression(
            shared, replaced, student, vit.norm, self.whole or vit.global_pool != "token"
        ).eval()

    def optimiser(self, model: Regression) -> torch.optim.Optimizer:
        parts = [part for block in model.student for part in (block.ffn.units, block.ffn.gate) if part]
        return torch.optim.Adam([weight for part in parts for weight in part.parameters()], self.settings.lr)

    def train_epoch(
        self, model: Regression, optimiser: torch.optim.Optimizer, data: UpstreamData, epoch: int
    ) -> float:
        settings, (group,), losses = self.settings, optimiser.param_groups, []
        random = stream(self.seed, "fit", epoch)
        for step in range(epoch * _STEPS_PER_EPOCH, min((epoch + 1) * _STEPS_PER_EPOCH, settings.steps)):
            rows = random.choice(data.count, min(settings.batch_size, data.count), replace=False)
            # The centre crop counts as one more view.
            centred = step % (self.views + 1) == 0
            inputs = data.centre_crops(rows) if centred else data.augmented_views(rows, random, 1)
            with data.autocast():
                pairs = model(inputs)
            loss = torch.stack([_relative_error(output, target) for output, target in pairs]).sum()
            loss.backward(inputs=group["params"])
            group["lr"] = settings.lr * _one_cycle((step + 0.5) / settings.steps)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return float(torch.stack(losses).mean())

    def weights(self, model: Regression) -> Mapping[str, Tensor]:
        state = model.state_dict().items()
        return {name: value for name, value in state if name.startswith("student.") and ".ffn." in name}

    def initialise(self, encoder: Any, weights: Mapping[str, Tensor]) -> None:
        for index, block in enumerate(encoder.tail.blocks[-self.params.blocks :]):
            prefix = f"student.{index}.ffn."
            own = {
                name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)
            }
            block.ffn.load_state_dict(own)

    def diagnostics(self, model: Regression, data: UpstreamData) -> dict[str, float]:
        """The mean cosine between the fitted and the pretrained class token, on the fit's own images."""
        return {"fit_cosine": model.cosine(data)}

    def warnings(self, diagnostics: Mapping[str, float]) -> dict[str, str]:
        if (cosine := diagnostics["fit_cosine"]) >= _LEAST_COSINE:
            return {}
        return {
            "poor-fit": f"The fitted units keep a cosine of only {cosine:.2f} to the pretrained features. "
            "Raise ffn.fit.steps."
        }


def _relative_error(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output.float(), target.float()) / target.float().var()


def _one_cycle(progress: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then a cosine down to 0."""
    if progress < _WARMUP_SHARE:
        return progress / _WARMUP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARMUP_SHARE) / (1 - _WARMUP_SHARE))) / 2

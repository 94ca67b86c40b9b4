"""The model's optimiser and its schedule, beside the optimisers that the method and the add-ons bring."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gcdbench.components.ffn.base import FFN
from gcdbench.config.spec import TrainingSpec
from gcdbench.core.errors import TrainingError, suggest
from gcdbench.engine.train.model import Model
from gcdbench.methods.base import MODEL, Turn

_PAPERS_BATCH_SIZE = 128


class Optimisers:
    """All optimisers of a run by name, and whether each has taken a step."""

    def __init__(self, model: Model, settings: TrainingSpec) -> None:
        self.settings = settings
        own = dict(model.method.own_optimisers())
        if MODEL in own:
            raise TrainingError(f"The name '{MODEL}' belongs to the engine's optimiser. Rename the method's.")
        of_addons = {
            f"{addon_name}/{name}": optimiser
            for addon_name, addon in model.addons.items()
            for name, optimiser in addon.own_optimisers().items()
        }
        taken = {weight for optimiser in (own | of_addons).values() for weight in _weights(optimiser)}
        self.model = _model_optimiser(_by_lr_scale(model, settings, taken), settings)
        self.by_name = {MODEL: self.model, **own, **of_addons}
        self.has_stepped = dict.fromkeys(self.by_name, False)
        self._with_the_model = list(of_addons)

    def state(self) -> dict[str, Any]:
        return {name: [each.state_dict(), self.has_stepped[name]] for name, each in self.by_name.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, optimiser in self.by_name.items():
            saved, self.has_stepped[name] = state[name]
            optimiser.load_state_dict(saved)

    def schedule(self, epoch: int, share_of_epoch: float) -> None:
        """Sets the model's learning rates for the step that ends at `share_of_epoch`."""
        lr = learning_rate(self.settings, epoch, share_of_epoch)
        for group in self.model.param_groups:
            group["lr"] = lr * group["scale"]

    @contextmanager
    def stepping(self, turn: Turn) -> Iterator[Sequence[Tensor]]:
        """Surrounds a forward and a backward pass, and then lets the turn's optimisers step.

        Meanwhile the weights of the other optimisers are frozen. Yields the weights that train in this step.
        """
        named = self._named(turn)
        active = list(dict.fromkeys([*named, *(self._with_the_model if MODEL in named else ())]))
        training = dict.fromkeys(weight for name in active for weight in _weights(self.by_name[name]))
        resting = [
            weight
            for each in self.by_name.values()
            for weight in _weights(each)
            if weight not in training and weight.requires_grad
        ]
        if turn.lr is not None:
            for group in (group for name in named for group in self.by_name[name].param_groups):
                group["lr"] = turn.lr
        for name in active:
            self.by_name[name].zero_grad()
        for weight in resting:
            weight.requires_grad_(False)
        try:
            yield list(training)
        finally:
            for weight in resting:
                weight.requires_grad_(True)
        if self.settings.clip_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(list(training), self.settings.clip_grad_norm)
        for name in active:
            self.by_name[name].step()
            self.has_stepped[name] = True

    def _named(self, turn: Turn) -> Sequence[str]:
        if turn.optimiser is None:
            return list(self.by_name)
        names = [turn.optimiser] if isinstance(turn.optimiser, str) else turn.optimiser
        if unknown := [name for name in names if name not in self.by_name]:
            raise TrainingError(
                f"The method's turn() names the optimiser '{unknown[0]}', which own_optimisers() does not "
                f"give. {suggest(unknown[0], self.by_name)}"
            )
        return names


def learning_rate(settings: TrainingSpec, epoch: int, share_of_epoch: float = 1.0) -> float:
    """Follows a cosine that changes once an epoch, as in the papers. The warm-up rises at every step."""
    power = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[settings.lr_scaling]
    peak = settings.lr * (settings.batch_size / _PAPERS_BATCH_SIZE) ** power
    warmup, final = settings.warmup_epochs, peak * settings.final_lr_fraction
    if epoch < warmup:
        return peak * (epoch + share_of_epoch) / warmup
    return (
        final + (peak - final) * (1 + math.cos(math.pi * (epoch - warmup) / (settings.epochs - warmup))) / 2
    )


def _by_lr_scale(model: Model, settings: TrainingSpec, taken: set[Tensor]) -> dict[float, list[Tensor]]:
    """Groups the weights that no other optimiser holds by their factor on `training.lr`."""
    encoder, backbone, ffn = model.encoder, settings.backbone_lr_scale, settings.ffn_lr_scale
    head = settings.head_lr_scale * math.prod(addon.head_lr_scale for addon in model.addons.values())
    usual = {"pretrained": backbone, "ffn": ffn, "head": head}
    origins: dict[Tensor, str] = dict.fromkeys(encoder.tail.parameters(), "adapter")
    origins |= dict.fromkeys(encoder.trained_weights(new=False), "pretrained")
    origins |= dict.fromkeys(encoder.trained_weights(new=True), "ffn")
    chosen_by_ffn = {
        weight: scale
        for layer in encoder.tail.modules()
        if isinstance(layer, FFN)
        for weight, scale in layer.lr_scales(backbone, ffn).items()
    }
    groups: dict[float, list[Tensor]] = {}
    for weight in model.trained_weights().values():
        if weight not in taken:
            origin = origins.get(weight, "head")
            scale = chosen_by_ffn.get(weight, usual.get(origin, settings.adapter_lr_scale))
            groups.setdefault(scale, []).append(weight)
    return groups


def _model_optimiser(by_scale: Mapping[float, list[Tensor]], settings: TrainingSpec) -> torch.optim.Optimizer:
    vector_decay = settings.weight_decay if settings.decay_biases_and_norms else 0.0
    groups = [
        {
            "params": [weight for weight in weights if (weight.ndim > 1) == is_matrix],
            "scale": scale,
            "weight_decay": settings.weight_decay if is_matrix else vector_decay,
        }
        for scale, weights in (
            by_scale or {1.0: []}
        ).items()  # an optimiser needs a group, if only an empty one
        for is_matrix in (True, False)
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=settings.lr, betas=(settings.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum, fused=True)
    # The fused step cannot start the momentum of a weight whose first gradient comes later than the rest.
    for weight in _weights(sgd):
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _weights(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]

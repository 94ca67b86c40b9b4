"""The model's SGD with its schedule, beside any optimisers that the method brings."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gcdbench.config.spec import TrainingSpec
from gcdbench.engine.train.model import Model
from gcdbench.methods.base import Turn


class Optimisers:
    def __init__(self, model: Model, settings: TrainingSpec) -> None:
        self.settings = settings
        own = model.method.own_optimisers()
        taken = {weight for optimiser in own.values() for weight in _weights(optimiser)}
        heads = [
            weight for weight in model.method.parameters() if weight.requires_grad and weight not in taken
        ]
        by_scale = [
            (settings.backbone_lr_scale, model.encoder.trained_weights(new=False)),
            (settings.ffn_lr_scale, model.encoder.trained_weights(new=True)),
            (settings.head_lr_scale, heads),
        ]
        vector_decay = settings.weight_decay if settings.decay_biases_and_norms else 0.0
        groups = [
            {
                "params": [weight for weight in weights if (weight.ndim > 1) == is_matrix],
                "scale": scale,
                "weight_decay": settings.weight_decay if is_matrix else vector_decay,
            }
            for scale, weights in by_scale
            for is_matrix in (True, False)
        ]
        self.model = torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum, fused=True)
        # The fused step cannot start the momentum of a weight whose first gradient comes later than the rest.
        for weight in _weights(self.model):
            self.model.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.by_name = {Turn().optimiser: self.model, **own}
        self.steps_taken = dict.fromkeys(self.by_name, 0)

    def state(self) -> dict[str, Any]:
        return {name: [each.state_dict(), self.steps_taken[name]] for name, each in self.by_name.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, optimiser in self.by_name.items():
            saved, self.steps_taken[name] = state[name]
            optimiser.load_state_dict(saved)

    def start_epoch(self, epoch: int) -> None:
        for group in self.model.param_groups:
            group["lr"] = learning_rate(self.settings, epoch) * group["scale"]

    @contextmanager
    def stepping(self, turn: Turn) -> Iterator[None]:
        """Around a forward and backward pass: freezes the weights of the other optimisers, and then steps."""
        active = self.by_name[turn.optimiser]
        resting = [
            weight for each in self.by_name.values() if each is not active for weight in _weights(each)
        ]
        if turn.lr is not None:
            for group in active.param_groups:
                group["lr"] = turn.lr
        active.zero_grad()
        for weight in resting:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in resting:
                weight.requires_grad_(True)
        active.step()
        self.steps_taken[turn.optimiser] += 1


def learning_rate(settings: TrainingSpec, epoch: int) -> float:
    """A cosine that changes once an epoch."""
    final = settings.lr * settings.final_lr_fraction
    return final + (settings.lr - final) * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2


def _weights(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]

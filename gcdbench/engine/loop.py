"""The one training loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.encoder import Encoder
from gcdbench.engine import arrays, hardware
from gcdbench.engine.sources import Source
from gcdbench.engine.stage import Progress
from gcdbench.errors import TrainingError
from gcdbench.keys import stream_seed
from gcdbench.methods.base import Batch, Epoch, Method
from gcdbench.spec import TrainingSpec

Outputs = dict[str, Tensor]
Monitor = Callable[[Outputs], Mapping[str, Any]]
"""Scores outputs for the history. It alone holds the truth, and nothing that it gives reaches the method."""


@dataclass(frozen=True)
class Trainer:
    encoder: Encoder
    method: Method
    source: Source
    labels: Tensor
    settings: TrainingSpec
    seed: int

    def train(self, monitor: Monitor, progress: Progress) -> list[dict[str, Any]]:
        """Gives the history, one entry an epoch."""
        epochs, every = self.settings.epochs, self.settings.eval_every
        if not epochs:
            return []
        optimiser = self.optimiser()
        self._set_training(True)
        history: list[dict[str, Any]] = []
        for epoch in range(epochs):
            rate = learning_rate(self.settings, epoch)
            for group in optimiser.param_groups:
                group["lr"] = rate * group["scale"]
            logs: defaultdict[str, list[Tensor]] = defaultdict(list)
            with hardware.torch_stream(self.seed, "method", epoch):
                self.method.before_epoch(Epoch(epoch, self.labels.to(hardware.device()), self.embed_all))
                for step, batch in enumerate(self.batches(epoch), start=1):
                    for name, value in self.step(batch, optimiser).items():
                        logs[name].append(value.detach())
                    progress((epoch + step / self.steps) / epochs)

            means = {name: torch.stack(values).float().mean(dim=0) for name, values in logs.items()}
            if not means["loss"].isfinite():
                raise TrainingError(f"The loss is not finite in epoch {epoch}. Try a lower training.lr.")
            history.append(
                {"epoch": epoch, "lr": rate} | {name: mean.tolist() for name, mean in means.items()}
            )
            if every and (epoch + 1) % every == 0:
                with hardware.torch_stream(self.seed, "monitor"):
                    history[-1] |= monitor(self.embed_all())
        return history

    @property
    def steps(self) -> int:
        """In an epoch. The incomplete batch is dropped."""
        return max(1, len(self.labels) // self.settings.batch_size)

    def batches(self, epoch: int) -> Iterator[Batch]:
        """Drawn with replacement, from streams that depend on the seed and the epoch alone."""
        sampler = np.random.default_rng(stream_seed(self.seed, "sampler", epoch))
        views = np.random.default_rng(stream_seed(self.seed, "views", epoch))
        weights = self.method.sampling_weights(self.labels >= 0).double().numpy()
        shape = (self.steps, self.settings.batch_size)
        for rows in sampler.choice(len(weights), shape, p=weights / weights.sum()):
            images = torch.from_numpy(rows).repeat(len(self.method.views))
            yield Batch(
                self.source.training_views(rows, views),
                images.to(hardware.device()),
                self.labels[images].to(hardware.device()),
                epoch,
            )

    def step(self, batch: Batch, optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
        with hardware.autocast(self.settings.precision):
            encoded = self.encoder(batch.inputs)
            terms = self.method.loss(encoded, batch)
        logs = {name: term.value for name, term in terms.items()}
        loss = torch.stack([term.weight * term.value for term in terms.values()]).sum()
        if encoded.ffn_loss is not None:
            logs["ffn_loss"] = encoded.ffn_loss
            loss = loss + encoded.ffn_loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        self.method.after_step(self.encoder)
        return {"loss": loss, **logs, **encoded.ffn_logs}

    def weight_groups(self) -> list[tuple[float, list[torch.nn.Parameter]]]:
        """The trained weights, by the multiplier of their rate."""
        settings = self.settings
        return [
            (settings.backbone_lr_scale, self.encoder.trained_weights(new=False)),
            (settings.ffn_lr_scale, self.encoder.trained_weights(new=True)),
            (settings.head_lr_scale, [weight for weight in self.method.parameters() if weight.requires_grad]),
        ]

    def optimiser(self) -> torch.optim.SGD:
        settings = self.settings
        vector_decay = settings.weight_decay if settings.decay_biases_and_norms else 0.0
        groups = [
            {
                "params": [weight for weight in weights if (weight.ndim > 1) == is_matrix],
                "scale": scale,
                "weight_decay": settings.weight_decay if is_matrix else vector_decay,
            }
            for scale, weights in self.weight_groups()
            for is_matrix in (True, False)
        ]
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)

    @torch.no_grad()
    def embed_all(self) -> Outputs:
        """The method's outputs for the centre crop of every image."""
        self._set_training(False)
        parts = []
        for rows in arrays.chunks(len(self.labels)):
            inputs = self.source.centre_crops(rows)
            with hardware.autocast(self.settings.precision):
                outputs = self.method.predict(self.encoder(inputs), inputs)
            # A copy, since a view of the class token would keep every patch alive.
            parts.append({name: value.to(torch.float32, copy=True) for name, value in outputs.items()})
        self._set_training(True)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _set_training(self, mode: bool) -> None:
        self.encoder.tail.train(mode)
        self.method.train(mode)


def learning_rate(settings: TrainingSpec, epoch: int) -> float:
    """A cosine that changes once an epoch."""
    final = settings.lr * settings.final_lr_fraction
    return final + (settings.lr - final) * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2

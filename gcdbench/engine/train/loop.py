"""The one training loop."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gcdbench.config.spec import TrainingSpec
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import stream
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import State
from gcdbench.engine.stage import Progress
from gcdbench.engine.train.model import Model, steps_an_epoch
from gcdbench.engine.train.optimisers import Optimisers, learning_rate
from gcdbench.engine.train.tensorboard import scalars
from gcdbench.engine.views.feeding import prefetched
from gcdbench.engine.views.sources import Source
from gcdbench.methods.base import Batch, Epoch, Outputs

Monitor = Callable[[Outputs], Mapping[str, Any]]
"""Scores outputs for the history. It alone holds the truth, and nothing that it gives reaches the method."""


class Trainer:
    def __init__(
        self, model: Model, source: Source, labels: Tensor, settings: TrainingSpec, seed: int
    ) -> None:
        self.model, self.source, self.labels, self.settings, self.seed = model, source, labels, settings, seed
        self.steps = steps_an_epoch(len(labels), settings)
        self.history: list[dict[str, Any]] = []
        self._reached: dict[str, Tensor | bool] = {}

    @cached_property
    def optimisers(self) -> Optimisers:
        return Optimisers(self.model, self.settings)

    def train(
        self, monitor: Monitor, progress: Progress, after_epoch: Callable[[], None] = lambda: None
    ) -> list[dict[str, Any]]:
        """Trains the epochs that the history lacks, and gives all of it."""
        epochs, every = self.settings.epochs, self.settings.eval_every
        self.model.set_training(True)
        for epoch in range(len(self.history), epochs):
            self.optimisers.start_epoch(epoch)
            logs: defaultdict[str, list[Tensor]] = defaultdict(list)
            with hardware.torch_stream(self.seed, "method", epoch):
                self.model.method.before_epoch(self.epoch(epoch))
                # On a CPU, reading ahead would only take cores from the step.
                for batch in prefetched(self.batches(epoch)) if hardware.gpus() else self.batches(epoch):
                    for name, value in self.step(batch).items():
                        logs[name].append(value.detach())
                    progress((epoch + (batch.step + 1) / self.steps) / epochs)

            means = {name: torch.stack(values).float().mean(dim=0) for name, values in logs.items()}
            if not means["loss"].isfinite():
                raise TrainingError(f"The loss is not finite in epoch {epoch}. Try a lower training.lr.")
            entry: dict[str, Any] = {"epoch": epoch, "lr": learning_rate(self.settings, epoch)}
            entry |= {name: mean.tolist() for name, mean in means.items()}
            if every and (epoch + 1) % every == 0:
                with hardware.torch_stream(self.seed, "monitor"):
                    entry |= monitor(self.embed_centre_crops())
            self.history.append(entry)
            after_epoch()
            progress((epoch + 1) / epochs, metrics=scalars(entry))
        return self.history

    def state(self) -> State:
        """Between two epochs. The rate and the random streams follow from the epoch's number."""
        return {
            "model": self.model.state(),
            "optimisers": self.optimisers.state(),
            "history": self.history,
            "reached": {name: bool(reached) for name, reached in self._reached.items()},
        }

    def restore(self, state: State) -> None:
        self.model.load(state["model"])
        self.optimisers.restore(state["optimisers"])
        self.history, self._reached = state["history"], state["reached"]

    def epoch(self, index: int) -> Epoch:
        views, own = (stream(self.seed, name, index) for name in ("embedded views", "method"))

        def embed_views(count: int) -> Outputs:
            return self.model.embed(
                len(self.labels), lambda rows: self.source.training_views(rows, views, count)
            )

        return Epoch(index, self.labels.to(hardware.device()), own, self.embed_centre_crops, embed_views)

    def batches(self, epoch: int) -> Iterator[Batch]:
        """Drawn with replacement, from streams that depend on the seed and the epoch alone."""
        method, sampler, views = (
            self.model.method,
            stream(self.seed, "sampler", epoch),
            stream(self.seed, "views", epoch),
        )
        weights = method.sampling_weights(self.labels >= 0).double().numpy()
        shape = (self.steps, self.settings.batch_size)
        for step, rows in enumerate(sampler.choice(len(weights), shape, p=weights / weights.sum())):
            images = torch.from_numpy(rows).repeat(len(method.views))
            yield Batch(
                self.source.training_views(rows, views, len(method.views)),
                hardware.upload(images),
                hardware.upload(self.labels[images]),
                epoch,
                step,
            )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        method = self.model.method
        with self.optimisers.stepping(method.turn(batch)):
            with hardware.autocast(self.settings.precision):
                encoded = self.model.encode(batch.inputs, batch)
                terms = method.loss(encoded, batch)
            logs = {name: term.value for name, term in terms.items()}
            loss = torch.stack([term.weight * term.value for term in terms.values()]).sum()
            if encoded.ffn_loss is not None:
                logs["ffn_loss"] = encoded.ffn_loss
                loss = loss + encoded.ffn_loss
            loss.backward()
        method.after_step(self.model.encoder)
        for name, term in terms.items():
            if term.weight:
                self._reached[name] = (term.value != 0) | self._reached.get(name, False)
        return {"loss": loss, **logs, **encoded.ffn_logs}

    def unreached(self) -> list[str]:
        """The loss terms that were 0 at every step so far, and the optimisers that took none."""
        if not self._reached:
            return []
        idle = [f"the {name}'s turn" for name, steps in self.optimisers.steps_taken.items() if not steps]
        return [f"the term '{name}'" for name, reached in self._reached.items() if not reached] + idle

    def embed_centre_crops(self) -> Outputs:
        return self.model.embed(len(self.labels), self.source.centre_crops)

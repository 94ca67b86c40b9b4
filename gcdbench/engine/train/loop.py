"""The one training loop, which every method and add-on runs in."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gcdbench.components.addons.base import Addon
from gcdbench.components.hooks import Learner
from gcdbench.components.losses import batch_layout
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.config.spec import TrainingSpec
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import stream
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import State
from gcdbench.engine.group import When
from gcdbench.engine.replay import Replay, graphs_if_on
from gcdbench.engine.stage import Progress, unwatched
from gcdbench.engine.train.activity import Activity
from gcdbench.engine.train.feed import Feed
from gcdbench.engine.train.model import Model, changed_by, steps_an_epoch
from gcdbench.engine.train.optimisers import Optimisers, learning_rate
from gcdbench.engine.train.tensorboard import scalars
from gcdbench.engine.train.terms import Terms
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.pixels import Pick
from gcdbench.engine.views.sources import Source
from gcdbench.methods.base import Batch, Epoch, Outputs, Term

Monitor = Callable[[Outputs], Mapping[str, Any]]
"""Scores outputs for the history. It holds the hidden labels, so the method never sees its result."""
_BEFORE_THE_STEPS, _THE_STEPS, _AFTER_THE_STEPS = range(3)
_STEPS_WORTH_COMPILING = 2000
"""Compiling takes up to a minute, and saves some tens of milliseconds in each step."""


def is_long(images: int, settings: TrainingSpec) -> bool:
    """Tells whether a GPU compiles a run's blocks. That changes the rounding, so no group has a say."""
    return settings.epochs * steps_an_epoch(images, settings) >= _STEPS_WORTH_COMPILING


class Trainer:
    """Trains a model.

    Every random draw comes from a stream that depends only on the seed, the purpose and the epoch. So a run
    can resume after any epoch, and runs with the same seed see the same batches.

    Args:
        model: What is trained.
        source: Gives the views of images.
        labels: Every image's class, or -1 if it is unlabelled.
        settings: The run's `training` settings.
        seed: The run's seed.
        groups: Every image's group, if the method or an add-on reads the groups.
    """

    def __init__(
        self,
        model: Model,
        source: Source,
        labels: Tensor,
        settings: TrainingSpec,
        seed: int,
        groups: Tensor | None = None,
    ) -> None:
        self.model, self.source, self.labels, self.settings, self.seed = model, source, labels, settings, seed
        self.groups = None if groups is None else groups.to(hardware.device())
        self.steps = steps_an_epoch(len(labels), settings)
        self.history: list[dict[str, Any]] = []
        self.activity = Activity(model.trained_weights())
        self.feed = Feed(model, source)
        if hardware.gpus() and is_long(len(labels), settings):
            self.compile()
        self.replay = Replay(graphs) if (graphs := graphs_if_on()) and model.allows_replay else None

    def compile(self) -> None:
        """Makes the frozen and the trained blocks take their compiled paths."""
        self.feed.compiles = True
        self.model.encoder.prefix.compiles = self.model.is_built_in
        for block in self.model.encoder.tail.unwrapped:
            # A plugin may do with their gradient what compiled code cannot, such as differentiate it.
            block.compiles = self.model.is_built_in or self.model.allows_replay

    @cached_property
    def optimisers(self) -> Optimisers:
        return Optimisers(self.model, self.settings)

    def train(
        self, monitor: Monitor, progress: Progress, after_epoch: Callable[[], None] = lambda: None
    ) -> list[dict[str, Any]]:
        """Trains the remaining epochs, and returns the whole history, with one entry for each epoch."""
        epochs, eval_every = self.settings.epochs, self.settings.eval_every
        self.model.set_training(True)
        told = {""}
        for epoch in range(len(self.history), epochs):
            entry: dict[str, Any] = {"epoch": epoch, "lr": learning_rate(self.settings, epoch)}
            entry |= self._train_epoch(epoch, progress)
            if eval_every and (epoch + 1) % eval_every == 0:
                with hardware.torch_stream(self.seed, "monitor"):
                    entry |= monitor(self._embed((epoch, _AFTER_THE_STEPS), Pick))
            self.history.append(entry)
            after_epoch()
            notes = [
                self.activity.missing_gradients() if epoch == 0 else "",
                self.feed.compiling_failure(),
                self.replay.failure if self.replay else "",
            ]
            note = " ".join(each for each in notes if each not in told)
            told.update(notes)
            progress((epoch + 1) / epochs, note=note, metrics=scalars(entry))
        return self.history

    def _train_epoch(self, epoch: int, progress: Progress) -> dict[str, Any]:
        """Returns the epoch's mean of the loss and of everything else that the steps log."""
        logs: defaultdict[str, list[Tensor]] = defaultdict(list)
        with hardware.torch_stream(self.seed, "method", epoch):
            self.before_epoch(epoch)
            # During the warm-up the learning rate changes at every step, and a graph would hold it fixed.
            step = self._replayed_step if self.replay and epoch >= self.settings.warmup_epochs else self.step
            for batch in self.batches(epoch):
                for name, value in step(batch).items():
                    logs[name].append(value.detach())
                progress((epoch + (batch.step + 1) / self.steps) / self.settings.epochs)
            if self.replay:
                self.replay.end_epoch()
        means = {name: torch.stack(values).float().mean(dim=0) for name, values in logs.items()}
        if not means["loss"].isfinite():
            raise TrainingError(f"The loss is not finite in epoch {epoch}. Try a lower training.lr.")
        return {name: mean.tolist() for name, mean in means.items()}

    def before_epoch(self, index: int) -> None:
        """Calls that hook of the method and of every add-on, after `start_stage` where that is due."""

        def prepare(learner: Learner, epoch: Epoch) -> None:
            if index == 0 and self.model.stage:
                with torch.no_grad():
                    learner.start_stage(epoch)
            learner.before_epoch(epoch)

        prepare(self.model.method, self.epoch(index))
        for name, addon in self.model.addons.items():
            with hardware.torch_stream(self.seed, "addon", name, "before epoch", index):
                prepare(addon, self.epoch(index, "addon", name))

    def epoch(self, index: int, *owner: str) -> Epoch:
        """What a `before_epoch` hook is given. `owner` keeps an add-on's draws apart from the method's."""
        views, own = (stream(self.seed, *owner, purpose, index) for purpose in ("embedded views", "method"))

        when = (index, _BEFORE_THE_STEPS)

        def embed_views(count: int) -> Outputs:
            return self._embed(when, lambda rows: self.source.draw(rows, views, count))

        labels = self.labels.to(hardware.device())
        return Epoch(index, labels, own, partial(self._embed, when, Pick), embed_views, self.groups)

    def batches(self, epoch: int) -> Iterator[Batch]:
        """Draws an epoch's batches by the method's sampling weights, or in a continual run by shuffling."""
        method = self.model.method
        sampler, views = stream(self.seed, "sampler", epoch), stream(self.seed, "views", epoch)
        shape = self.steps, self.settings.batch_size
        if self.model.stage is None:
            weights = method.sampling_weights(self.labels >= 0).double().numpy()
            rows = sampler.choice(len(weights), shape, p=weights / weights.sum())
        else:
            rows = sampler.choice(len(self.labels), shape, replace=False)
        picks = [self.source.draw(each, views, len(method.views)) for each in rows]
        numbers = torch.from_numpy(rows).repeat(1, len(method.views))
        images, labels = hardware.upload(numbers), hardware.upload(self.labels[numbers])
        for step, inputs in enumerate(self.feed.read(picks, (epoch, _THE_STEPS))):
            yield Batch(inputs, images[step], labels[step], epoch, step, self.groups)

    def _replayed_step(self, batch: Batch) -> Mapping[str, Tensor]:
        assert self.replay is not None
        given = {name: value for name, value in vars(batch.inputs).items() if value is not None}

        def step(images: Tensor, labels: Tensor, *values: Tensor) -> dict[str, Tensor]:
            inputs = Inputs(**dict(zip(given, values, strict=True)))
            return self.step(replace(batch, inputs=inputs, images=images, labels=labels))

        optimisers = list(self.optimisers.by_name.values())
        return self.replay(step, [batch.images, batch.labels, *given.values()], optimisers)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Takes one optimisation step. Returns the loss, its unweighted terms and the FFNs' logs."""
        model = self.model
        self.optimisers.schedule(batch.epoch, (batch.step + 1) / self.steps)
        with self.optimisers.stepping(model.method.turn(batch)) as weights:
            layout = batch_layout(views=len(model.method.views), rows=len(batch.labels))
            with hardware.autocast(self.settings.precision), layout:
                encoded = model.run_network(batch.inputs, batch)
                terms = self._loss_terms(encoded, batch)
            logs = {name: term.value for name, term in terms.items()}
            loss = torch.stack([term.weight * term.value for term in terms.values()]).sum()
            if encoded.ffn_loss is not None:
                logs["ffn_loss"] = encoded.ffn_loss
                loss = loss + encoded.ffn_loss
            loss.backward()
            self.activity.record(terms, weights)
        model.method.after_step(model.encoder)
        for name, addon in model.addons.items():
            with self._addon_stream(name, "after step", batch.epoch, batch.step):
                addon.after_step(model.encoder)
        return {"loss": loss, **logs, **encoded.ffn_logs}

    def _loss_terms(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        """The method's terms as the add-ons have changed them, followed by the add-ons' own."""
        method, changed = self.model.method, encoded
        for name, addon in self.model.addons.items():
            if encoded.features.requires_grad:
                features = encoded.features.detach()
                encoded.features.register_hook(partial(self._change_gradient, name, addon, features, batch))
            with self._addon_stream(name, "features", batch.epoch, batch.step):
                changed = changed_by(addon, changed)
        terms = dict(method.loss(changed, batch))
        outputs = _LazyOutputs(lambda: method.predict(changed, batch.inputs))
        for name, addon in self.model.addons.items():
            if type(addon).change_terms is not Addon.change_terms:
                with self._addon_stream(name, "terms", batch.epoch, batch.step):
                    copy = Terms(terms, name)
                    after = copy.checked(addon.change_terms(copy, changed, outputs, batch))
                self.activity.record_change(name, terms, after)
                terms = after
        for name, addon in self.model.addons.items():
            with self._addon_stream(name, "loss", batch.epoch, batch.step):
                terms |= {
                    f"{name}/{term}": value for term, value in addon.loss(encoded, outputs, batch).items()
                }
        if not terms:
            raise TrainingError("The loss has no term. Return at least one from loss(), and keep one.")
        return terms

    def _change_gradient(
        self, name: str, addon: Addon, features: Tensor, batch: Batch, gradient: Tensor
    ) -> Tensor:
        with self._addon_stream(name, "gradient", batch.epoch, batch.step):
            return addon.change_gradient(gradient, features, batch).to(gradient.dtype)

    def _addon_stream(self, name: str, *position: str | int) -> AbstractContextManager[None]:
        # A graph cannot hold a change of seed, and a step that allows replay draws nothing.
        return nullcontext() if self.replay else hardware.torch_stream(self.seed, "addon", name, *position)

    def embed_centre_crops(self, progress: Progress = unwatched) -> Outputs:
        return self._embed((len(self.history), _BEFORE_THE_STEPS), Pick, progress)

    def _embed(self, when: When, pick: Callable[[Rows], Pick], progress: Progress = unwatched) -> Outputs:
        return self.model.embed(
            len(self.labels), lambda batches: self.feed.read(list(map(pick, batches)), when), progress
        )

    def state(self) -> State:
        """What a checkpoint holds between two epochs."""
        saved = {"model": self.model.state(), "optimisers": self.optimisers.state(), "history": self.history}
        return saved | self.activity.state()

    def restore(self, state: State) -> None:
        self.model.load(state["model"])
        self.optimisers.restore(state["optimisers"])
        self.history = state["history"]
        self.activity.restore(state)

    def warnings(self) -> dict[str, str]:
        """Names the loss terms, optimisers and weights that have taken no part in training."""
        if not self.history:
            return {}
        found = {"no-gradient": self.activity.missing_gradients()}
        if terms := " or ".join(f"the term '{name}'" for name in self.activity.idle_terms()):
            found["unreached"] = f"Training never reached {terms}. Raise training.epochs."
        if idle_addons := self.activity.idle_changes():
            found["unchanged-terms"] = (
                f"change_terms() of the add-on '{idle_addons[0]}' never changed a term. Compare the names "
                "that it looks for with those in the run's history."
            )
        if idle := [name for name, stepped in self.optimisers.has_stepped.items() if not stepped]:
            found["idle-optimiser"] = (
                f"The optimiser '{idle[0]}' never took a step, so its weights did not train. The method's "
                "turn() did not name it at any step of this run."
            )
        return {name: message for name, message in found.items() if message}


class _LazyOutputs(Mapping[str, Tensor]):
    """The method's outputs for a batch, which are computed only if an add-on reads them."""

    def __init__(self, predict: Callable[[], Mapping[str, Tensor]]) -> None:
        self._predict = predict

    @cached_property
    def _outputs(self) -> Mapping[str, Tensor]:
        return self._predict()

    def __getitem__(self, name: str) -> Tensor:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

"""A tiny run around a method or an FFN, on the real engine."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gcdbench.checks import stand_ins
from gcdbench.checks.contract import Subject
from gcdbench.components.network.encoder import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.config.paths import nest
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.train.loop import Trainer
from gcdbench.methods.base import Batch, Term
from gcdbench.store.records import OutputFolder

EPOCHS = 3
_SETTINGS = {
    "dataset.name": stand_ins.NAME,
    "backbone.name": stand_ins.NAME,
    "backbone.image_size": stand_ins.SIZE,
    "backbone.trained_blocks": 2,
    "method.name": "simgcd",
    "ffn.name": "standard",
    "training.epochs": EPOCHS,
    "training.batch_size": 20,
    "training.precision": "float32",
    "training.lr": 0.02,
}
_SMALLER = {
    "method.hidden_width": 48,
    "method.output_width": 64,
    "method.projection_width": 24,
    "ffn.primitives.epochs": 1,
    "ffn.primitives.decoder_width": 16,
}
"""For a component that has them."""


def spec_of(subject: Subject, changes: Mapping[str, Any] | None = None) -> RunSpec:
    values: dict[str, Any] = (
        _SETTINGS | {f"{subject.kind}.name": subject.name} | subject.settings | dict(changes or {})
    )
    own = {
        f"{kind}.{path}"
        for kind in ("method", "ffn")
        for path in registry.get(kind, values[f"{kind}.name"]).Params.leaves()
    }
    method = registry.get("method", values["method.name"])
    views = {"training.views": "live" if "pixels" in method.reads else max(2, len(method.views))}
    return RunSpec.parse(
        nest({path: value for path, value in _SMALLER.items() if path in own} | views | values)
    )


def run_of(subject: Subject, changes: Mapping[str, Any] | None = None, out: str = "out") -> Evaluation:
    return bind([spec_of(subject, changes)], OutputFolder(subject.folder / out), subject.folder / "cache")[0]


def trainer_of(subject: Subject, changes: Mapping[str, Any] | None = None) -> Trainer:
    stage = run_of(subject, changes).training
    for need in stage.needs:
        need.ensure(unwatched)
    return stage.trainer()


def finish(trainer: Trainer, after_epoch: Callable[[], None] = lambda: None) -> dict[str, Tensor]:
    """Train what is left, and give the weights and the outputs."""
    trainer.train(lambda outputs: {}, unwatched, after_epoch)
    return trainer.model.state() | {
        f"the output '{name}'": each for name, each in trainer.embed_centre_crops().items()
    }


def watch(trainer: Trainer, inspect: Callable[[Any, Encoded, Batch], None]) -> None:
    """Train, showing what `loss` gives at each step. Even a loss without gradient gets through."""
    loss = trainer.model.method.loss

    def watched(encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        inspect(terms := loss(encoded, batch), encoded, batch)
        return {**terms, "": Term(0, torch.zeros((), requires_grad=True))}

    trainer.model.method.loss = watched  # type: ignore[method-assign]
    trainer.train(lambda outputs: {}, unwatched)


def first_step(
    trainer: Trainer, change: Callable[[Batch], Batch] = lambda batch: batch, seed: int = 0
) -> dict[str, Tensor]:
    """Its loss terms, and the gradient of all weights as one."""
    torch.manual_seed(seed)
    trainer.model.set_training(True)
    trainer.optimisers.start_epoch(0)
    trainer.model.method.before_epoch(trainer.epoch(0))
    logs = trainer.step(change(next(trainer.batches(0))))
    gradients = [
        weight.grad.flatten() for weight in trained_weights(trainer).values() if weight.grad is not None
    ]
    return {f"'{name}'": value.detach() for name, value in logs.items()} | {
        "the gradient": torch.cat(gradients)
    }


def trained_weights(trainer: Trainer) -> dict[str, Tensor]:
    named = [*trainer.model.encoder.named_parameters(), *trainer.model.method.named_parameters()]
    return {name: weight for name, weight in named if weight.requires_grad}


def leaves(value: Tensor) -> Iterator[Tensor]:
    """The tensors that would get a gradient from it."""
    pending: list[Any] = [value.grad_fn]
    seen = set()
    yield from [value] if value.is_leaf and value.requires_grad else []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def rows_of(inputs: Inputs, rows: Tensor) -> Inputs:
    return Inputs(**{name: None if each is None else each[rows] for name, each in vars(inputs).items()})


def reordered(batch: Batch, views: int) -> Batch:
    """The same images in another order, still view-major."""
    order = torch.randperm(len(batch.labels) // views, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(batch.labels)).view(views, -1)[:, order].flatten()
    return replace(
        batch, inputs=rows_of(batch.inputs, rows), images=batch.images[rows], labels=batch.labels[rows]
    )

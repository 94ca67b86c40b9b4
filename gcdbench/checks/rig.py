"""Trains a method, an FFN or an add-on in a tiny run on the real engine, and lets a check observe it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.checks import stand_ins
from gcdbench.checks.contract import NotApplicableError, Subject
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.config.paths import nest, section_of
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import Splits, bind
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.train.loop import Trainer
from gcdbench.methods.base import Batch, Term
from gcdbench.store.records import OutputFolder

_SETTINGS = {
    "dataset.name": stand_ins.NAME,
    "backbone.name": stand_ins.NAME,
    "backbone.image_size": stand_ins.SIZE,
    "backbone.trained_blocks": 2,
    "method.name": "simgcd",
    "ffn.name": "standard",
    "training.epochs": 3,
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
    "ffn.fit.steps": 2,
    "addons.eagc.reference_epochs": 1,
}
"""These settings are used only for a component that has them."""
CONTINUAL = {
    "continual.stages": 2,
    "continual.epochs": 3,
    "continual.earlier_images": 2,
    "dataset.known_classes": 2,
    "training.batch_size": 14,
}
"""With these, the checks observe the last of three stages, each of which brings two classes."""


def is_continual_only(method: Any) -> bool:
    return "static" not in getattr(method, "protocols", ["static"])


def spec_of(subject: Subject, changes: Mapping[str, Any] | None = None) -> RunSpec:
    """Builds the run's spec. If `changes` names a component, the user's settings of that kind are dropped."""
    changes = dict(changes or {})
    typed = {key: own for key, own in subject.settings.items() if f"{section_of(key)}.name" not in changes}
    values: dict[str, Any] = _SETTINGS | typed
    if subject.kind == "addon":
        values["addons"] = tuple(sorted({subject.name, *typed.get("addons", ())}))
    else:
        values[f"{subject.kind}.name"] = subject.name
    values |= changes

    method = registry.get("method", values["method.name"])
    values |= (CONTINUAL | typed | changes) if is_continual_only(method) else {}
    learners = [method, *(registry.get("addon", name) for name in values.get("addons", ()))]
    reads_pixels = any("pixels" in learner.reads for learner in learners)
    views = {"training.views": "live" if reads_pixels else max(2, len(method.views))}
    existing = {
        f"{kind}.{path}"
        for kind in ("method", "ffn")
        for path in registry.get(kind, values[f"{kind}.name"]).Params.leaves()
    }
    existing |= {
        f"addons.{name}.{path}"
        for name in values.get("addons", ())
        for path in registry.get("addon", name).Params.leaves()
    }
    smaller = {path: value for path, value in _SMALLER.items() if path in existing}
    if method.parent_method:
        of_the_parent = registry.get("method", method.parent_method).Params.leaves()
        smaller |= {
            f"method.parent.method.{name}": value
            for name in of_the_parent
            if (value := _SMALLER.get(f"method.{name}")) and f"method.{name}" not in existing
        }
    return RunSpec.parse(nest(smaller | views | values))


def run_of(subject: Subject, changes: Mapping[str, Any] | None = None, out: str = "out") -> Evaluation:
    return bind([spec_of(subject, changes)], OutputFolder(subject.folder / out), subject.folder / "cache")[0]


def scrambled_run(subject: Subject) -> Evaluation:
    """Returns the run with other true classes for its unlabelled images."""
    if not (spec := spec_of(subject)).continual:
        return run_of(subject, {"dataset.scrambled": True}, "scrambled")
    # The stages are drawn by class, so their classes can be scrambled only afterwards.
    split: Any = (splits := Splits()).of(spec)
    for hidden in (*split.stages[1:], split.held_out):
        np.random.default_rng(0).shuffle(hidden.truth)
    return bind([spec], OutputFolder(subject.folder / "scrambled"), subject.folder / "cache", splits=splits)[
        0
    ]


def trainer_of(subject: Subject, changes: Mapping[str, Any] | None = None) -> Trainer:
    """Makes the stages that the run needs, and returns its trainer before the first step."""
    stage = run_of(subject, changes).training
    for need in stage.needs:
        need.ensure(unwatched)
    return stage.trainer()


def trainer_or_skip(subject: Subject) -> Trainer:
    """Returns the same as `trainer_of`, but skips the check if the method does not train."""
    if not (trainer := trainer_of(subject)).model.method.trains:
        raise NotApplicableError("it does not train")
    return trainer


def finish(trainer: Trainer, after_epoch: Callable[[], None] = lambda: None) -> dict[str, Tensor]:
    """Trains the remaining epochs, and returns the weights together with the model's outputs."""
    trainer.train(lambda outputs: {}, unwatched, after_epoch)
    return trainer.model.state() | {
        f"the output '{name}'": each for name, each in trainer.embed_centre_crops().items()
    }


def watch(trainer: Trainer, inspect: Callable[[Any, Encoded, Batch], None]) -> None:
    """Trains, and calls `inspect` with what each `loss` returns, and with the terms that add-ons replace.

    An add-on's own terms are named `ADDON/NAME`, as in the history.
    """

    def watched(loss: Callable[..., Any], prefix: str) -> Callable[..., Any]:
        def call(encoded: Encoded, *others: Any) -> Mapping[str, Term]:
            shown = terms = loss(encoded, *others)
            if isinstance(terms, Mapping):
                shown = {f"{prefix}{name}": term for name, term in terms.items()}
            inspect(shown, encoded, others[-1])
            # This term lets a loss without a gradient through the backward pass, so that it can be named.
            return {**terms, "": Term(0, torch.zeros((), requires_grad=True))}

        return call

    def watched_changes(change: Callable[..., Any]) -> Callable[..., Any]:
        def call(terms: dict[str, Term], encoded: Encoded, *others: Any) -> Any:
            before, spare = dict(terms), {"": terms.pop("")}
            if not isinstance(after := change(terms, encoded, *others), Mapping):
                return after
            inspect(
                {name: own for name, own in after.items() if own is not before.get(name)}, encoded, others[-1]
            )
            return {**after, **spare}

        return call

    learners: dict[str, Any] = {f"{name}/": addon for name, addon in trainer.model.addons.items()}
    learners[""] = trainer.model.method
    for prefix, learner in learners.items():
        learner.loss = watched(learner.loss, prefix)
        if prefix:
            learner.change_terms = watched_changes(learner.change_terms)
    trainer.train(lambda outputs: {}, unwatched)


def first_step(
    trainer: Trainer, change: Callable[[Batch], Batch] = lambda batch: batch, seed: int = 0
) -> dict[str, Tensor]:
    """Takes one step, and returns its loss terms and the gradient of all weights as one vector.

    Args:
        trainer: A trainer that has not trained yet.
        change: Changes the batch before the step.
        seed: Changes the random numbers that the step draws, but not its batch.
    """
    torch.manual_seed(seed)
    trainer.model.set_training(True)
    trainer.before_epoch(0)
    batch = change(next(trainer.batches(0)))
    trainer.seed += seed  # the add-ons' random streams follow this one
    logs = {f"'{name}'": value.detach() for name, value in trainer.step(batch).items()}
    weights = trainer.model.trained_weights().values()
    gradients = [weight.grad.flatten() for weight in weights if weight.grad is not None]
    return logs | {"the gradient": torch.cat(gradients)}


def leaves(value: Tensor) -> Iterator[Tensor]:
    """Yields the tensors that would get a gradient from `value.backward()`."""
    pending: list[Any] = [value.grad_fn]
    seen = set()
    yield from [value] if value.is_leaf and value.requires_grad else []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def reordered(batch: Batch, views: int) -> Batch:
    """Returns the batch with its images in another order. All first views still come first."""
    order = torch.randperm(len(batch.labels) // views, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(batch.labels)).view(views, -1)[:, order].flatten()
    inputs = {name: None if each is None else each[rows] for name, each in vars(batch.inputs).items()}
    return replace(batch, inputs=Inputs(**inputs), images=batch.images[rows], labels=batch.labels[rows])

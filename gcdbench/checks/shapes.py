"""Checks that the hooks of a method, an FFN or an add-on return values of the right type and shape."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.checks import rig
from gcdbench.checks.contract import Subject, describe, require
from gcdbench.components.ffn.base import FFNOutput
from gcdbench.components.network.tail import Encoded, TailBlock
from gcdbench.engine.train.loop import Trainer
from gcdbench.methods.base import Batch, Term


class _FirstStepDoneError(Exception):
    """Ends a training of which only the first step is needed."""


def shapes(subject: Subject) -> None:
    trainer = rig.trainer_of(subject)
    model = trainer.model
    for learner in model.heads().values():
        require(
            {model.encoder.prefix, model.encoder.tail}.isdisjoint(learner.modules()),
            "It keeps the encoder itself as an attribute. For a teacher, keep "
            "`setup.encoder.gradient_free_copy()`.",
        )
    for block in model.encoder.tail.unwrapped:
        block.ffn.register_forward_hook(_inspect_ffn)
    for outer in model.encoder.tail.blocks:
        _require_patches_in_place(outer, model.encoder.prefix_tokens)
    for addon in model.addons.values():
        for hook in ("change_encoded", "change_features", "change_gradient"):
            _require_same_shape(addon, hook)

    def inspect(terms: Any, encoded: Encoded, batch: Batch) -> None:
        if batch.step or batch.epoch:
            raise _FirstStepDoneError
        _inspect_terms(terms, may_be_empty=bool(model.addons))

    if model.method.trains:
        with suppress(_FirstStepDoneError):
            rig.watch(trainer, inspect)
    outputs = predict(trainer, torch.arange(5))
    require(isinstance(outputs, Mapping), f"predict() returned {describe(outputs)}. Return {{name: tensor}}.")
    require(
        set(outputs) == set(model.method.outputs),
        f"predict() returns {sorted(outputs)}, but `outputs` declares {sorted(model.method.outputs)}. Make "
        "them agree.",
    )
    for name, output in outputs.items():
        fits = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 5
        require(fits, f"The output '{name}' has {describe(output)} for 5 images. Return one row per image.")


@torch.no_grad()
def predict(trainer: Trainer, rows: Tensor) -> Any:
    """Returns the method's outputs for the centre crops of some images, as one batch."""
    trainer.model.set_training(False)
    inputs = trainer.source.centre_crops(rows.numpy())
    return trainer.model.method.predict(trainer.model.encode(inputs), inputs)


def _inspect_terms(terms: Any, *, may_be_empty: bool) -> None:
    require(
        isinstance(terms, Mapping) and (terms or may_be_empty),
        f"loss() returned {describe(terms)}. Return {{name: Term(weight, value)}}.",
    )
    for name, term in terms.items():
        require(
            name not in ("loss", "epoch", "lr", "ffn_loss"),
            f"The history has its own '{name}'. Rename the term.",
        )
        require(
            isinstance(term, Term), f"The term '{name}' is {describe(term)}. Wrap it as Term(weight, value)."
        )
        require(
            isinstance(term.weight, Real),
            f"The weight of '{name}' is not a number. Write Term(weight, value).",
        )
        require(
            _is_scalar(term.value),
            f"The term '{name}' has {describe(term.value)}. Take a mean, to get one number.",
        )


def _inspect_ffn(ffn: nn.Module, given: tuple[Any, ...], output: Any) -> None:
    require(
        isinstance(output, FFNOutput), f"forward() returned {describe(output)}. Wrap it as FFNOutput(tokens)."
    )
    require(
        output.tokens.shape == given[0].shape,
        f"forward() returned {describe(output.tokens)} for an input of {describe(given[0])}. Keep the shape.",
    )
    require(output.loss is None or _is_scalar(output.loss), "The FFN's loss is not one number. Take a mean.")


def _require_same_shape(addon: nn.Module, hook: str) -> None:
    """Wraps an add-on's hook, so that it must return a tensor in the shape of its first argument."""
    original = getattr(addon, hook)

    def checked(argument: Any, *others: Any) -> Any:
        given, result = argument, (returned := original(argument, *others))
        if isinstance(argument, Encoded):
            if not isinstance(returned, Encoded):
                return returned  # the engine refuses it
            given, result = argument.features, returned.features
        require(
            isinstance(result, Tensor) and result.shape == given.shape,
            f"{hook}() returned {describe(result)} for an input of {describe(given)}. Return a tensor of the "
            "same shape.",
        )
        return returned

    setattr(addon, hook, checked)


def _require_patches_in_place(outer: nn.Module, first: int) -> None:
    """Hooks a block, to notice extra tokens in front of the patches. Masks would then be misplaced."""
    given: list[Tensor] = []

    def inspect(block: nn.Module, arguments: tuple[Tensor, ...], result: Any) -> None:
        patches, x = given[-1][:, first:], (arguments or given)[0]
        require(
            x.shape[1] <= given[-1].shape[1] or not torch.equal(x[:, -patches.shape[1] :], patches),
            "A block gets extra tokens in front of its patches. Append them at the end.",
        )

    outer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0]), prepend=True)
    for block in outer.modules():
        if isinstance(block, TailBlock):
            block.register_forward_hook(inspect)


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0

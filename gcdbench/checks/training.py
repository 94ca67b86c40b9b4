"""The contracts of methods and FFN variants."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.checks import rig
from gcdbench.checks.contract import (
    BreachError,
    Check,
    NotApplicableError,
    Subject,
    describe,
    differing,
    in_another_process,
    require,
)
from gcdbench.components.ffn.base import FFNOutput
from gcdbench.components.network.tail import Encoded
from gcdbench.core import registry
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.loop import Trainer
from gcdbench.methods.base import Batch, Term

_ROUNDING, _SIXTEEN_BITS = 1e-3, 0.02
_KEEP_STATE = (
    "Keep all that outlasts an epoch in parameters or in buffers of fixed shape (self.register_buffer)."
)


def shapes(subject: Subject) -> None:
    def inspect(terms: Any, encoded: Encoded, batch: Batch) -> None:
        require(
            isinstance(terms, Mapping) and terms,
            f"loss() gave {describe(terms)}. Give {{name: Term(weight, value)}}.",
        )
        for name, term in terms.items():
            require(
                name not in ("loss", "epoch", "lr", "ffn_loss"),
                f"The history has its own '{name}'. Rename the term.",
            )
            require(
                isinstance(term, Term),
                f"The term '{name}' is {describe(term)}. Wrap it as Term(weight, value).",
            )
            require(
                isinstance(term.weight, Real),
                f"The weight of '{name}' is no number. Write Term(weight, value).",
            )
            require(
                _is_scalar(term.value),
                f"The term '{name}' has {describe(term.value)}. Take a mean, to get one number.",
            )
        raise _SeenError

    def inspect_ffn(ffn: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        require(
            isinstance(output, FFNOutput), f"forward() gave {describe(output)}. Wrap it as FFNOutput(tokens)."
        )
        require(
            output.tokens.shape == given[0].shape,
            f"forward() gave {describe(output.tokens)} for an input of {describe(given[0])}. Keep the shape.",
        )
        require(
            output.loss is None or _is_scalar(output.loss), "The FFN's loss is not one number. Take a mean."
        )

    trainer = rig.trainer_of(subject)
    model = trainer.model
    require(
        set(model.method.parameters()).isdisjoint(model.encoder.parameters()),
        "The method keeps the encoder itself. Keep `setup.encoder.gradient_free_copy()`, or nothing.",
    )
    for block in model.encoder.tail.blocks:
        block.ffn.register_forward_hook(inspect_ffn)
    if model.method.trains:
        with suppress(_SeenError):
            rig.watch(trainer, inspect)
    outputs = _predict(trainer, torch.arange(5))
    require(isinstance(outputs, Mapping), f"predict() gave {describe(outputs)}. Give {{name: tensor}}.")
    require(
        set(outputs) == set(model.method.outputs),
        f"predict() gives {sorted(outputs)}, and `outputs` declares {sorted(model.method.outputs)}. Make "
        "them agree.",
    )
    for name, output in outputs.items():
        fits = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 5
        require(fits, f"The output '{name}' has {describe(output)} for 5 images. Give one row an image.")


def finite_loss(subject: Subject) -> None:
    def inspect(terms: Mapping[str, Term], encoded: Encoded, batch: Batch) -> None:
        require(encoded.features.isfinite().all(), f"The network's output is not finite. {_MEND_NAN}")
        when = f"in epoch {batch.epoch}, step {batch.step}"
        for name, value in _values(terms, encoded).items():
            require(value.isfinite(), f"The term '{name}' is {value.item()} {when}. {_MEND_NAN}")
            reached = list(rig.leaves(value))
            gradients = (
                torch.autograd.grad(value, reached, retain_graph=True, materialize_grads=True)
                if reached
                else ()
            )
            require(
                all(each.isfinite().all() for each in gradients),
                f"The gradient of '{name}' is not finite {when}. {_MEND_NAN}",
            )

    rig.watch(_training(subject), inspect)


def gradients(subject: Subject) -> None:
    trainer, reached, attached, active = _training(subject), set[Tensor](), set[str](), set[str]()
    encoder = trainer.model.encoder
    trained = rig.trained_weights(trainer)
    frozen = {
        name: weight.clone()
        for name, weight in encoder.named_parameters()
        if not name.startswith("tail.blocks.")
    }

    def inspect(terms: Mapping[str, Term], encoded: Encoded, batch: Batch) -> None:
        for name, value in _values(
            {name: term for name, term in terms.items() if term.weight}, encoded
        ).items():
            reached.update(rig.leaves(value))
            attached.update([name] if value.requires_grad else [])
            active.update([name] if value else [])

    rig.watch(trainer, inspect)
    if detached := sorted(active - attached):
        raise BreachError(
            f"The term '{detached[0]}' has no gradient. Remove the .detach(), .item(), torch.tensor() or "
            "no_grad() on its path, or give it weight 0 if it is only to be logged."
        )
    require(
        reached & set(encoder.parameters()),
        "No gradient reaches the backbone. Compute the loss from `encoded`, without .detach().",
    )
    moved = differing(frozen, dict(encoder.named_parameters()))
    unfrozen = [
        name for name, weight in encoder.named_parameters() if name in frozen and weight.requires_grad
    ]
    require(
        not moved + unfrozen,
        f"Frozen weights are changed, such as {min(moved + unfrozen, default='')}. Use "
        "backbone.trained_blocks.",
    )
    require(
        reached <= set(trained.values()),
        "A tensor gets a gradient but is never trained. Make it an nn.Parameter or a module that is an "
        "attribute, in an nn.ModuleList if there are several.",
    )
    if idle := [name for name, weight in trained.items() if weight not in reached]:
        raise BreachError(
            f"No gradient reaches {', '.join(idle[:3])} in {trainer.settings.epochs} epochs. Use it, remove "
            "it or call requires_grad_(False). If it starts late, shorten the wait with --set."
        )


def repeatability(subject: Subject) -> None:
    results = []
    for process in (1, 2):
        with in_another_process(process):
            trainer = rig.trainer_of(subject)
            results.append(rig.finish(trainer))
    require(
        not (names := differing(results[0], results[1])),
        f"Two runs of one seed differ in {min(names, default='')}. Draw from torch's own generator or from "
        "`epoch.random`, not from `random`, `np.random` or a new generator, and draw nothing in predict().",
    )


def resuming(subject: Subject) -> None:
    whole, checkpoints = _training(subject), Checkpoints(subject.folder / "state.checkpoint", "")
    before: dict[str, str] = {}

    def stop_here() -> None:
        if len(whole.history) == max(1, whole.settings.epochs - 1):
            checkpoints.save(whole.state())
            before.update(_attributes(whole))

    expected, resumed = rig.finish(whole, stop_here), rig.trainer_of(subject)
    resumed.restore(checkpoints.load(unwatched) or {})
    lost = [name for name, value in before.items() if _attributes(resumed).get(name) != value]
    suspects = f" Not restored: {', '.join(lost)}." if lost else ""
    require(
        not differing(expected, rig.finish(resumed)), f"A resumed run ends elsewhere.{suspects} {_KEEP_STATE}"
    )

    loaded = rig.trainer_of(subject)
    loaded.model.load(whole.model.state())
    require(
        not differing(whole.embed_centre_crops(), loaded.embed_centre_crops()),
        f"A saved model predicts otherwise once it is loaded.{suspects} {_KEEP_STATE}",
    )


def batches_without_labels(subject: Subject) -> None:
    for label, said in ((-1, "no labelled image"), (0, "one class and no unlabelled image")):

        def relabelled(batch: Batch, label: int = label) -> Batch:
            return replace(batch, labels=torch.full_like(batch.labels, label))

        values = rig.first_step(_training(subject), relabelled)
        broken = [name for name, value in values.items() if not value.isfinite().all() and name != "'loss'"]
        require(
            not broken,
            f"On a batch with {said}, {next(iter(broken), '')} is not finite. A mean over no rows is NaN: "
            "use gcdbench.losses.mean_where, which gives 0.",
        )


def every_ffn_variant(subject: Subject) -> None:
    _training(subject)
    for name in registry.names("ffn"):
        if ("ffn", name) not in registry.plugins():  # another plugin's fault is not this one's
            values = rig.first_step(rig.trainer_of(subject, {"ffn.name": name}))
            require(
                all(value.isfinite().all() for value in values.values()),
                f"With the FFN '{name}' the loss is not finite. {_MEND_NAN}",
            )


def fast_path(subject: Subject) -> None:
    fast, full = _training(subject), rig.trainer_of(subject)
    full.model.encoder.tail.blocks[-1].has_plain_attention = False
    names = differing(rig.first_step(fast), rig.first_step(full), _ROUNDING)
    require(
        not names,
        f"With the class token alone in the last block, {next(iter(names), '')} differs from the whole "
        "block's. There an FFN's input is that one token: take its loss and logs from z[:, :1], read the "
        "patches from `context.patch_inputs`, or add 'patch_outputs' to `reads` to get every token.",
    )
    live = rig.trainer_of(subject, {"training.views": "live"})
    if subject.kind == "method":  # an FFN may have thresholds, which 16-bit tokens can cross
        require(
            not differing(
                live.embed_centre_crops(), rig.trainer_of(subject).embed_centre_crops(), _SIXTEEN_BITS
            ),
            "The outputs differ between live views and a token bank. Use `encoded`, and give `inputs` only "
            "to a copy of the encoder, or add 'pixels' to `reads`.",
        )
    rig.first_step(live)


def hidden_labels(subject: Subject) -> None:
    results = []
    for scrambled in (False, True):
        run = rig.run_of(subject, {"dataset.scrambled": scrambled}, out=f"scrambled-{scrambled}")
        run.ensure(unwatched)
        results.append(run.training.outputs())
    require(
        not differing(results[0], results[1]),
        "The outputs change with the true classes of unlabelled images. Use no label but `batch.labels`.",
    )


def row_order(subject: Subject) -> None:
    trainer, rows = rig.trainer_of(subject), torch.tensor([7, 2, 5])
    among_all = {name: output[rows] for name, output in _predict(trainer, torch.arange(12)).items()}
    require(
        not differing(among_all, _predict(trainer, rows), _ROUNDING),
        "An image's prediction depends on the other images of its batch. Treat each row alone outside "
        "training.",
    )
    if not trainer.model.method.trains:
        return
    plain, views = rig.first_step(trainer), len(trainer.model.method.views)
    if differing(plain, rig.first_step(rig.trainer_of(subject), seed=1)):
        raise NotApplicableError("the loss is random, so only the predictions were compared")
    names = differing(
        plain, rig.first_step(rig.trainer_of(subject), lambda batch: rig.reordered(batch, views)), _ROUNDING
    )
    require(
        not names,
        f"{next(iter(names), '')} changes with the order of the batch's images. Find labelled rows by "
        "`batch.labels >= 0` and an image's other view by gcdbench.losses.other_view, not by position.",
    )


class _SeenError(Exception):
    """Ends a training whose first step was all that was wanted."""


_MEND_NAN = "Look for a log, a square root or a division at 0, and for a mean over no rows."


def _training(subject: Subject) -> Trainer:
    if not (trainer := rig.trainer_of(subject)).model.method.trains:
        raise NotApplicableError("it does not train")
    return trainer


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _values(terms: Mapping[str, Term], encoded: Encoded) -> dict[str, Tensor]:
    own = {} if encoded.ffn_loss is None else {"ffn_loss": encoded.ffn_loss}
    return {name: term.value for name, term in terms.items()} | own


@torch.no_grad()
def _predict(trainer: Trainer, rows: Tensor) -> Any:
    trainer.model.set_training(False)
    inputs = trainer.source.centre_crops(rows.numpy())
    return trainer.model.method.predict(trainer.model.encode(inputs), inputs)


def _attributes(trainer: Trainer) -> dict[str, str]:
    """The plain ones, which no checkpoint holds."""
    ffns = [block.ffn for block in trainer.model.encoder.tail.blocks]
    return {
        f"{type(module).__name__}.{name}": repr(value)
        for root in (trainer.model.method, *ffns)
        for module in root.modules()
        for name, value in vars(module).items()
        if name not in vars(nn.Module()) and " at 0x" not in repr(value)
    }


_FIRST = [
    Check(
        "shapes",
        shapes,
        "Mend that line. If the patches, attention or masks are None, add them to `reads`.",
        blocks=True,
    ),
    Check("finite loss", finite_loss, blocks=True),
    Check("gradients on the trained weights only", gradients, blocks=True),
    Check("repeatability", repeatability, blocks=True),
    Check("save and resume", resuming, _KEEP_STATE),
]
_LAST = [
    Check(
        "fast and full path",
        fast_path,
        "`batch.inputs` has tokens with a bank and pixels without: allow both.",
    ),
    Check("hidden labels", hidden_labels),
    Check("row order", row_order),
]
METHOD = [
    *_FIRST,
    Check("batches with no label", batches_without_labels, "Allow for a batch in which every label is -1."),
    Check("every FFN variant", every_ffn_variant, "Do not rely on what is inside the encoder's blocks."),
    *_LAST,
]
FFN = [*_FIRST, *_LAST]

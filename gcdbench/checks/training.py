"""The contracts of methods, FFN variants and add-ons."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.checks import rig
from gcdbench.checks.contract import (
    Check,
    CheckFailedError,
    NotApplicableError,
    Subject,
    differing,
    gpu_check,
    in_another_process,
    require,
)
from gcdbench.checks.recording import Recordings
from gcdbench.checks.shapes import predict, shapes
from gcdbench.components.network.tail import Encoded
from gcdbench.core import registry
from gcdbench.engine import hardware, host
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.replay import CudaGraphs, Replay, is_on
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.train.terms import MissingTermError
from gcdbench.methods.base import Batch, Term

_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 0.02
_KEEP_STATE = (
    "Keep all state that outlasts an epoch in parameters, or in buffers of fixed shape "
    "(self.register_buffer). For a row for each image, their number is `setup.num_images`."
)
_FIND_NAN = "Look for a log, a square root or a division at 0, and for a mean over no rows."


def finite_loss(subject: Subject) -> None:
    def inspect(terms: Mapping[str, Term], encoded: Encoded, batch: Batch) -> None:
        require(encoded.features.isfinite().all(), f"The network's output is not finite. {_FIND_NAN}")
        when = f"in epoch {batch.epoch}, step {batch.step}"
        for name, value in _values(terms, encoded).items():
            require(value.isfinite(), f"The term '{name}' is {value.item()} {when}. {_FIND_NAN}")
            if not (reached := list(rig.leaves(value))):
                continue
            gradients = torch.autograd.grad(value, reached, retain_graph=True, materialize_grads=True)
            require(
                all(each.isfinite().all() for each in gradients),
                f"The gradient of '{name}' is not finite {when}. {_FIND_NAN}",
            )

    rig.watch(rig.trainer_or_skip(subject), inspect)


def gradients(subject: Subject) -> None:
    trainer = rig.trainer_or_skip(subject)
    encoder, trained = trainer.model.encoder, trainer.model.trained_weights()
    frozen = {
        name: weight.clone()
        for name, weight in encoder.named_parameters()
        if not name.startswith("tail.blocks.")
    }
    reached, with_gradient, non_zero = set[Tensor](), set[str](), set[str]()

    def inspect(terms: Mapping[str, Term], encoded: Encoded, batch: Batch) -> None:
        for name, value in _values({name: own for name, own in terms.items() if own.weight}, encoded).items():
            reached.update(rig.leaves(value))
            with_gradient.update([name] if value.requires_grad else [])
            non_zero.update([name] if value else [])

    rig.watch(trainer, inspect)
    if detached := sorted(non_zero - with_gradient):
        raise CheckFailedError(
            f"The term '{detached[0]}' has no gradient. Remove the .detach(), .item(), torch.tensor() or "
            "no_grad() on its path, or give it weight 0 if it is only to be logged."
        )
    of_the_encoder = set(encoder.parameters()) & set(trained.values())
    require(
        reached & of_the_encoder or not of_the_encoder,
        "No gradient reaches the backbone. Compute the loss from the features, without .detach().",
    )
    changed = differing(frozen, dict(encoder.named_parameters()))
    changed += [name for name in frozen if name in trained]
    require(
        not changed,
        f"Frozen weights are changed, such as {min(changed, default='')}. To train more blocks, raise "
        "backbone.trained_blocks.",
    )
    require(
        reached <= set(trained.values()),
        "A tensor gets a gradient but is never trained. Make it an nn.Parameter, or part of a module that is "
        "an attribute. Keep several modules in an nn.ModuleList.",
    )
    if idle := [name for name, weight in trained.items() if weight not in reached]:
        raise CheckFailedError(
            f"No gradient reaches {', '.join(idle[:3])} in {trainer.settings.epochs} epochs. Use it, remove "
            "it or call requires_grad_(False). If it starts late, shorten the wait with --set."
        )


def repeatability(subject: Subject) -> None:
    results = []
    for process in (1, 2):
        with in_another_process(process):
            results.append(rig.finish(rig.trainer_of(subject)))
    require(
        not (names := differing(results[0], results[1])),
        f"Two runs with the same seed differ in {min(names, default='')}. Draw from torch's own generator or "
        "from `epoch.random`, not from `random`, `np.random` or a new generator. Draw nothing in prediction.",
    )


def resuming(subject: Subject) -> None:
    whole, checkpoints = rig.trainer_or_skip(subject), Checkpoints(subject.folder / "state.checkpoint", "")
    at_checkpoint: dict[str, str] = {}

    def save_before_the_last_epoch() -> None:
        if len(whole.history) == max(1, whole.settings.epochs - 1):
            checkpoints.save(whole.state())
            at_checkpoint.update(plain_attributes(whole))

    expected, resumed = rig.finish(whole, save_before_the_last_epoch), rig.trainer_of(subject)
    resumed.restore(checkpoints.load(unwatched) or {})
    restored = plain_attributes(resumed)
    lost = [name for name, value in at_checkpoint.items() if restored.get(name) != value]
    advice = f"Not restored: {', '.join(lost)}. {_KEEP_STATE}" if lost else _KEEP_STATE
    require(
        not differing(expected, rig.finish(resumed)),
        f"A resumed run ends with other weights than an uninterrupted one. {advice}",
    )

    loaded = rig.trainer_of(subject)
    loaded.model.load(whole.model.state())
    require(
        not differing(whole.embed_centre_crops(), loaded.embed_centre_crops()),
        f"The model's predictions change when it is saved and loaded. {advice}",
    )


def batches_without_labels(subject: Subject) -> None:
    for label, content in ((-1, "no labelled image"), (0, "one class and no unlabelled image")):

        def relabelled(batch: Batch, label: int = label) -> Batch:
            return replace(batch, labels=torch.full_like(batch.labels, label))

        values = rig.first_step(rig.trainer_or_skip(subject), relabelled)
        broken = [name for name, value in values.items() if not value.isfinite().all() and name != "'loss'"]
        require(
            not broken,
            f"On a batch with {content}, {next(iter(broken), '')} is not finite. A mean over no rows is NaN: "
            "use gcdbench.losses.mean_where, which gives 0.",
        )


def every_ffn_variant(subject: Subject) -> None:
    rig.trainer_or_skip(subject)
    for name in _built_ins("ffn"):
        _step_with(subject, "ffn", name, "Do not rely on what is inside a block's FFN.")


def every_method(subject: Subject) -> None:
    """An add-on may need what only some methods have, such as logits. That is reported, and is no failure."""
    trainer = rig.trainer_or_skip(subject)
    needed, unsuitable = _outputs_read(trainer, subject.name), []
    for name in _built_ins("method"):
        if not (method := registry.get("method", name)).trains or rig.is_continual_only(method):
            continue
        if missing := needed - method.outputs:
            unsuitable.append(f"{name}, which has no output '{min(missing)}'")
            continue
        try:
            _step_with(subject, "method", name, "Do not rely on one method.")
        except CheckFailedError as error:
            if isinstance(cause := error.__cause__, MissingTermError):
                unsuitable.append(f"{name}, which has no term '{cause.term}'")
            elif not method.uses_class_count and "class count" in str(error):
                unsuitable.append(f"{name}, which trains without the class count")
            else:
                raise
    if unsuitable:
        raise NotApplicableError(f"it works with all but {'; '.join(unsuitable)}")


def fast_path(subject: Subject) -> None:
    fast, full = rig.trainer_or_skip(subject), rig.trainer_of(subject)
    # A block with a hook never takes the class-token shortcut.
    full.model.encoder.tail.blocks[-1].register_forward_hook(lambda *_: None)
    names = differing(rig.first_step(fast), rig.first_step(full), _FLOAT32_TOLERANCE)
    require(
        not names,
        f"When the last block computes the class token alone, {next(iter(names), '')} differs from the full "
        "block's. The input of that block's FFN is then one token: take its loss and logs from z[:, :1], "
        "read the patches from `context.patch_inputs`, or add 'patch_outputs' to `reads` to get every token.",
    )
    live = rig.trainer_of(subject, {"training.views": "live"})
    if rig.spec_of(subject).ffn.name == "standard":  # a bank's 16-bit tokens could cross another's thresholds
        banked = rig.trainer_of(subject)
        live.model.load(banked.model.state())  # a parent has trained on the one or the other
        require(
            not differing(live.embed_centre_crops(), banked.embed_centre_crops(), _FLOAT16_TOLERANCE),
            "The outputs differ between live views and a token bank. Use `encoded`, and pass `inputs` only "
            "to a copy of the encoder, or add 'pixels' to `reads`.",
        )
    rig.first_step(live)


def replay(subject: Subject) -> None:
    eager, replayed = rig.trainer_or_skip(subject), rig.trainer_of(subject)
    eager.replay, replayed.replay = None, Replay(CudaGraphs() if hardware.gpus() else Recordings())
    fix = "or remove `allows_replay`."
    try:
        found = rig.finish(replayed)
    finally:
        require(not replayed.replay.failure, f"{replayed.replay.failure}. Change that, {fix}")
    names = differing(rig.finish(eager), found, _FLOAT16_TOLERANCE if hardware.gpus() else 0)
    require(
        not names,
        f"When its steps are replayed, {min(names, default='')} ends with another value. A replay runs no "
        f"Python: change buffers in place, and let nothing depend on `batch.step` or on a counter, {fix}",
    )


def hidden_labels(subject: Subject) -> None:
    results = []
    for run in (rig.run_of(subject, out="unscrambled"), rig.scrambled_run(subject)):
        run.ensure(unwatched)
        results.append(run.training.outputs())
    require(
        not differing(results[0], results[1]),
        "The outputs change with the true classes of unlabelled images. Use no label but `batch.labels`.",
    )


def row_order(subject: Subject) -> None:
    trainer, rows = rig.trainer_of(subject), torch.tensor([7, 2, 5])
    among_all = {name: output[rows] for name, output in predict(trainer, torch.arange(12)).items()}
    require(
        not differing(among_all, predict(trainer, rows), _FLOAT32_TOLERANCE),
        "An image's prediction depends on the other images of its batch. Treat each row alone outside "
        "training.",
    )
    if not trainer.model.method.trains:
        return
    usual, views = rig.first_step(trainer), len(trainer.model.method.views)
    if differing(usual, rig.first_step(rig.trainer_of(subject), seed=1)):
        raise NotApplicableError("the loss is random, so only the predictions were compared")
    reordered = rig.first_step(rig.trainer_of(subject), lambda batch: rig.reordered(batch, views))
    require(
        not (names := differing(usual, reordered, _FLOAT32_TOLERANCE)),
        f"{next(iter(names), '')} changes with the order of the batch's images. Find labelled rows by "
        "`batch.labels >= 0` and an image's other view by gcdbench.losses.other_view, not by position.",
    )


def whole_run(subject: Subject) -> None:
    """Makes every stage again, at the precision that a real run would have on this device."""
    subject = replace(subject, folder=subject.folder / "whole-run")
    precision = {"training.precision": host.best_precision()}
    for views in ({}, {"training.views": "live"}):
        rig.run_of(subject, precision | views).ensure(unwatched)
    if is_on() and _allows_replay(subject):
        replay(subject)


def _allows_replay(subject: Subject) -> bool:
    return bool(vars(subject.component).get("allows_replay"))


def _built_ins(kind: str) -> list[str]:
    """Other plugins are left out, since their faults would be blamed on this one."""
    return [name for name in registry.names(kind) if (kind, name) not in registry.plugins()]


def _step_with(subject: Subject, kind: str, name: str, advice: str) -> None:
    """Takes one step with another FFN or method, which a failure then names."""
    partner = f"With the {'FFN' if kind == 'ffn' else kind} '{name}'"
    try:
        values = rig.first_step(rig.trainer_of(subject, {f"{kind}.name": name}))
    except Exception as error:
        raise CheckFailedError(f"{partner}: {registry.blame(error)} {advice}") from error
    require(
        all(value.isfinite().all() for value in values.values()),
        f"{partner} the loss is not finite. {_FIND_NAN}",
    )


def _outputs_read(trainer: Trainer, name: str) -> set[str]:
    """Takes a step, and returns the names of the method's outputs that an add-on looked up in it."""
    addon: Any = trainer.model.addons[name]
    loss, change_terms, read = addon.loss, addon.change_terms, set[str]()

    class Recording(dict[str, Tensor]):
        def __getitem__(self, key: str) -> Tensor:
            read.add(key)
            return super().__getitem__(key)

    addon.loss = lambda encoded, outputs, batch: loss(encoded, Recording(outputs), batch)
    addon.change_terms = lambda terms, encoded, outputs, batch: change_terms(
        terms, encoded, Recording(outputs), batch
    )
    rig.first_step(trainer)
    return read


def _values(terms: Mapping[str, Term], encoded: Encoded) -> dict[str, Tensor]:
    of_the_ffn = {} if encoded.ffn_loss is None else {"ffn_loss": encoded.ffn_loss}
    return {name: term.value for name, term in terms.items()} | of_the_ffn


def plain_attributes(trainer: Trainer) -> dict[str, str]:
    """Describes the attributes that are neither parameters nor buffers, and so are in no checkpoint."""
    built_in = vars(nn.Module())
    return {
        f"{type(module).__name__}.{name}": repr(value)
        for root in (*trainer.model.heads().values(), trainer.model.encoder.tail.blocks)
        for module in root.modules()
        for name, value in vars(module).items()
        if name not in built_in and " at 0x" not in repr(value)
    }


_FIRST = [
    Check(
        "shapes",
        shapes,
        "If the patches, attention, masks or pixels are None, add them to `reads`.",
        "NoneType",
        blocks=True,
    ),
    Check("finite loss", finite_loss, blocks=True),
    Check("gradients on the trained weights only", gradients, blocks=True),
    Check("repeatability", repeatability, blocks=True),
    Check("save and resume", resuming, _KEEP_STATE, "AttributeError|NoneType"),
]
_OF_A_LOSS = [
    Check("batches with no label", batches_without_labels, "Allow for a batch in which every label is -1."),
    Check("every FFN variant", every_ffn_variant),
]
_LAST = [
    Check(
        "fast and full path",
        fast_path,
        "`batch.inputs` has no pixels with a token bank. Use its tokens, or add 'pixels' to `reads`.",
        "NoneType",
    ),
    Check("replay", replay, applies=_allows_replay),
    Check("hidden labels", hidden_labels),
    Check("row order", row_order),
    gpu_check(whole_run),
]
METHOD = [*_FIRST, *_OF_A_LOSS, *_LAST]
FFN = [*_FIRST, *_LAST]
ADDON = [*_FIRST, *_OF_A_LOSS, Check("every method", every_method), *_LAST]

"""Checks the hooks that carry a method or an add-on from one stage of a continual run to the next."""

from dataclasses import replace

import torch

from gcdbench.checks import rig, training
from gcdbench.checks.contract import Check, Subject, require
from gcdbench.components.hooks import Learner
from gcdbench.core import registry
from gcdbench.engine.stage import unwatched


def continual_stages(subject: Subject) -> None:
    subject = replace(subject, settings=rig.CONTINUAL | subject.settings, folder=subject.folder / "continual")
    training.finite_loss(subject)
    _state_is_carried(subject)
    if not rig.is_continual_only(subject.component):  # for which every other check has run on a later stage
        for check in (training.repeatability, training.resuming, training.hidden_labels):
            check(subject)


def _state_is_carried(subject: Subject) -> None:
    earlier = rig.run_of(subject).training.parent
    assert earlier is not None
    earlier.ensure(unwatched)
    trainer = earlier.trainer()
    trainer.model.load(earlier.trained_model().state())
    before = training.plain_attributes(trainer)
    with torch.no_grad():
        for learner in trainer.model.heads().values():
            learner.end_stage(earlier.outputs(), trainer.labels)
    lost = [name for name, value in training.plain_attributes(trainer).items() if before.get(name) != value]
    require(
        not lost,
        f"end_stage() sets {', '.join(lost)}, which the next stage will not have. Keep it in a buffer "
        "(self.register_buffer), since each stage builds the model anew.",
    )


def _concerns_itself_with_stages(subject: Subject) -> bool:
    """A plugin that has only inherited a place in continual runs may never have been meant for one."""
    own = subject.component
    has_hooks = any(getattr(own, hook) is not getattr(Learner, hook) for hook in ("start_stage", "end_stage"))
    if subject.kind == "addon":
        return has_hooks
    is_built_in = (subject.kind, subject.name) not in registry.plugins()
    says_so = is_built_in or "protocols" in vars(own)
    return own.trains and "continual" in own.protocols and (has_hooks or says_so)


STAGES = Check(
    "continual stages",
    continual_stages,
    "Size a head by `setup.num_classes`, and allow for a stage in which every label is -1.",
    applies=_concerns_itself_with_stages,
)

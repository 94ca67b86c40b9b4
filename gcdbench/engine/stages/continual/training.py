"""Trains one stage of a continual run, starting from the model that the previous stage left."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file

from gcdbench.components.hooks import ContinualStage, Outputs
from gcdbench.components.network.inputs import Inputs
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import TrainingError
from gcdbench.core.keys import key_of, stream_seed
from gcdbench.data.split import Visible
from gcdbench.engine import hardware
from gcdbench.engine.stages.class_count import FixedCount
from gcdbench.engine.stages.shared import SharedStages
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.loop import Monitor
from gcdbench.engine.train.model import Model, Weights
from gcdbench.store.records import OutputFolder

_LATER_DIFFER = ("epochs", "lr", "warmup_epochs")
"""The training settings in which the later stages differ from stage 0."""


class StageTraining(Training):
    """Its key holds nothing of later stages, so runs that differ only in those share it.

    Args:
        run: The continual run.
        index: The stage's number, from 0.
        data: The stage's own images. Its `num_classes` counts the classes so far.
        parent: The previous stage, unless this is the first or the method does not train.
    """

    parent: "StageTraining | None"
    stage: ContinualStage

    def __init__(
        self,
        run: RunSpec,
        index: int,
        data: Visible,
        parent: "StageTraining | None",
        monitor: Monitor,
        out: OutputFolder,
        shared: SharedStages,
        known_names: Sequence[str],
    ) -> None:
        spec = _stage_spec(run, index)
        self.stage = ContinualStage(index, (parent.data.num_classes or 0) if parent else 0)
        count = FixedCount.of(spec, data) if spec.component("method").uses_class_count else None
        # `--keep-results` finds a stage by its identity, which therefore covers all that came before.
        before = parent and [parent.identity["stage"], *map(parent.identity["training"].get, _LATER_DIFFER)]
        groups = data.groups.tolist() if spec.uses_groups and data.groups is not None else None
        seen = key_of([data.images.fingerprint, data.fingerprint, groups, before])
        super().__init__(spec, data, count, parent, monitor, out, shared, known_names, stage=[index, seen])

    def made_from(self) -> str:
        return self.parent.outputs_digest() if self.parent and not self.is_kept else ""

    def _start(self, upstream: dict[str, Weights]) -> tuple[Model, int]:
        if not self.parent:
            return super()._start(upstream)
        previous = self.parent._ended(self.spec)

        @torch.no_grad()
        def predict(inputs: Inputs) -> Outputs:
            return dict(previous.method.predict(previous.encode(inputs), inputs))

        model = self._new_model(upstream, stage=self.stage._replace(previous=predict))
        _carry_over(previous, model, self.parent.data, self.data)
        if all(each.encoder.prefix.is_as_pretrained for each in (previous, model)):
            previous.encoder.prefix = model.encoder.prefix  # to hold the frozen blocks only once
        return model, stream_seed(self.spec.seed, "stage", self.stage.number)

    def _ended(self, later: RunSpec) -> Model:
        """Returns this stage's finished model, with the later stage's method, after its `end_stage`.

        That hook runs only now, since the method that trained a shared stage 0 may be another.
        """
        if later.method == self.spec.method:
            model = self.trained_model()
        else:
            spec = self.spec.model_copy(update={"method": later.method})
            model = self._new_model({}, load_file(self._weights), spec=spec)
        model.set_training(False)
        outputs = {name: value.to(hardware.device()) for name, value in self.outputs().items()}
        labels = torch.tensor(self.data.labels, device=hardware.device())
        shapes = {name: value.shape for name, value in model.state().items()}
        for name, learner in model.heads().items():
            with torch.no_grad(), hardware.torch_stream(later.seed, "end of stage", self.stage.number, name):
                learner.end_stage(outputs, labels)
        if changed := [name for name, value in model.state().items() if shapes.get(name) != value.shape]:
            raise TrainingError(
                f"end_stage() has created or reshaped {changed[0]}, for which the next stage has no place. "
                "Give it its shape in __init__, where `setup.num_classes` counts the classes so far."
            )
        return model


def _stage_spec(run: RunSpec, index: int) -> RunSpec:
    """Derives the settings that one stage trains with."""
    assert run.continual is not None
    changes: dict[str, object] = {"continual": None}
    if index and run.trains:
        training, epochs = run.training, run.continual.epochs
        later = epochs, training.lr * run.continual.lr_scale, min(training.warmup_epochs, epochs)
        changes["training"] = training.model_copy(update=dict(zip(_LATER_DIFFER, later, strict=True)))
    elif first := run.component("method").first_stage:
        params = registry.get("method", first).Params
        shared = run.method.model_dump(include=set(params.model_fields))
        changes["method"] = params(**shared | {"name": first})
    return run.model_copy(update=changes)


@torch.no_grad()
def _carry_over(previous: Model, model: Model, before: Visible, now: Visible) -> None:
    """Copies all weights and buffers. One that has grown by the new classes keeps its fresh last entries."""
    state, arriving = model.state(), (now.num_classes or 0) - (before.num_classes or 0)
    buffers = {name for prefix, head in model.heads().items() for name, _ in head.named_buffers(prefix)}
    for name, old in previous.state().items():
        if (new := state.get(name)) is None:
            continue
        sizes = list(zip(old.shape, new.shape, strict=False))
        fits = old.ndim == new.ndim and all(size in (0, grown, grown - arriving) for size, grown in sizes)
        # A buffer with rows for each image would describe other images now.
        if name in buffers and (
            sizes[:1] == [(len(before.images), len(now.images))]
            or (not fits and old.numel() * len(now.images) == new.numel() * len(before.images))
        ):
            continue
        if not fits:
            raise TrainingError(
                f"{name} has the shape {tuple(old.shape)} in one stage and {tuple(new.shape)} in the next. "
                f"It may grow only by one entry for each of the {arriving} new classes."
            )
        new[tuple(map(slice, old.shape))] = old

"""The training stage: composes a spec's components, trains them and stores the result."""

from contextlib import closing

import torch
from safetensors.torch import load_file

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFNParams
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.keys import key_of
from gcdbench.data.split import Visible
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.stage import VERSION, Progress, Stage, unwatched
from gcdbench.engine.stages.class_count import Count
from gcdbench.engine.tensors import save_tensors
from gcdbench.engine.train.loop import Monitor, Trainer
from gcdbench.engine.train.model import Model, new_model
from gcdbench.engine.train.tensorboard import Curves
from gcdbench.engine.views.sources import Sources
from gcdbench.methods.base import Outputs
from gcdbench.store.integrity import digests
from gcdbench.store.records import OutputFolder, PrimitivesRecord, TrainingRecord

_LEAST_MASK_CONTRAST = 0.1
"""How far the mean largest mask must be on the way from uniform to 1."""


class Training(Stage):
    kind = "training"
    effort = 50.0
    stored_as = TrainingRecord

    def __init__(
        self,
        spec: RunSpec,
        data: Visible,
        count: Count | None,
        parent: "Training | None",
        monitor: Monitor,
        out: OutputFolder,
        sources: Sources,
    ) -> None:
        self.spec, self.data, self.count, self.parent, self.monitor = spec, data, count, parent, monitor
        self.backbone: Backbone = registry.build("backbone", spec.backbone)
        if isinstance(spec.ffn, FFNParams) and (obstacle := self.backbone.architecture.obstacle_to_variants):
            raise InputError(
                f"ffn: '{spec.ffn.name}' cannot be built into this backbone, as {obstacle}. Use `standard`, "
                "or another backbone."
            )
        self.source, self.primitives = sources.of(spec, self.backbone)
        self.needs = [
            *self.source.needs,
            *filter(None, [self.primitives, parent]),
            *(count.stages if count else ()),
        ]

        unused = {"dataset", "validation", "evaluator", "held_out", "selection"}  # the first two, by content
        if count is None or spec.num_classes in ("given", data.num_classes):
            unused |= {"num_classes", "estimator"}
        if not spec.trains:
            unused |= {"seed"}
        self.identity = {name: value for name, value in spec.identity().items() if name not in unused}
        content = [data.images.fingerprint, data.fingerprint, self.backbone.fingerprint()]
        self.key = key_of([VERSION, self.identity, content, [need.key for need in self.needs]])
        self.result = out.training_record(self.key)
        self._weights = self.result.with_name("weights.safetensors")
        self._outputs = self.result.with_name("outputs.safetensors")
        self.files = [self._weights, self._outputs]
        self._curves = out.curves(f"{spec.method.name}-{spec.ffn.name}-seed{spec.seed}-{self.key}")

    def __str__(self) -> str:
        """Its label where no run of the grid is this training itself."""
        spec = self.spec
        return (
            f"{spec.method.name} {spec.ffn.name} seed={spec.seed}, as a parent"
            if spec.trains
            else "frozen features"
        )

    def trainer(self) -> Trainer:
        model = self._new_model()
        if self.primitives and model.encoder.primitives:
            model.encoder.primitives.load_state_dict(self.primitives.load().state_dict())
        if self.parent:
            model.load(load_file(self.parent._weights))
        return Trainer(model, self.source, torch.tensor(self.data.labels), self.spec.training, self.spec.seed)

    def trained_model(self) -> Model:
        """From the output folder alone, with no cache."""
        model = self._new_model()
        model.load(load_file(self._weights))
        return model

    def make(self, progress: Progress) -> None:
        checkpoints, trainer = Checkpoints(self.checkpoint, self.key), self.trainer()
        if self.spec.trains:
            self._train(trainer, checkpoints, progress)
        embedding = unwatched if self.spec.trains else progress
        save_tensors(
            self._outputs, trainer.model.embed(len(self.data.images), self.source.centre_crops, embedding)
        )
        save_tensors(self._weights, trainer.model.state())

        diagnostics, warnings, timings = {}, {}, {"training": checkpoints.seconds}
        if unreached := trainer.unreached():
            warnings["unreached"] = f"Training never reached {' or '.join(unreached)}. Raise training.epochs."
        if self.primitives:
            record, uniform = PrimitivesRecord.read(self.primitives.result), 1 / self.primitives.slots
            diagnostics["mask_peak"], timings["primitives"] = record.mask_peak, record.seconds
            if record.mask_peak < uniform + _LEAST_MASK_CONTRAST * (1 - uniform):
                warnings["uniform-masks"] = (
                    f"The masks are almost uniform: the largest averages {record.mask_peak:.2f}, and 1/K is "
                    f"{uniform:.2f}. Raise ffn.primitives.epochs."
                )
        TrainingRecord(
            files=digests(self.files),
            identity=self.identity,
            trained_parameters=trainer.model.trained_parameters(),
            history=trainer.history,
            diagnostics=diagnostics,
            warnings=warnings,
            timings=timings,
            libraries=hardware.libraries(),
            hardware=hardware.describe(),
        ).write(self.result)

    def _train(self, trainer: Trainer, checkpoints: Checkpoints, progress: Progress) -> None:
        epochs = self.spec.training.epochs
        if saved := checkpoints.load(progress):
            trainer.restore(saved)
            progress(len(trainer.history) / epochs, note=f"resumed after epoch {len(trainer.history)}")
        with closing(Curves(self._curves, trainer.history)) as curves:

            def after_epoch() -> None:
                curves.add(trainer.history[-1])
                checkpoints.save_if_due(trainer.state)

            trainer.train(self.monitor, progress, after_epoch)

    def outputs(self) -> Outputs:
        return load_file(self._outputs)

    def _new_model(self) -> Model:
        classes = self.count.value() if self.count else None
        return new_model(self.spec, len(self.data.images), self.data.num_known, classes)

"""The training stage: composes a spec's components, trains them and stores the result."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFNParams
from gcdbench.components.hooks import ContinualStage
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import DamagedError, InputError, TrainingError
from gcdbench.core.keys import key_of
from gcdbench.data.split import Visible
from gcdbench.engine import host
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.stage import Progress, Stage, unwatched
from gcdbench.engine.stages.class_count import Count
from gcdbench.engine.stages.collapse import pretrained_diagnostics
from gcdbench.engine.stages.shared import SharedStages
from gcdbench.engine.tensors import save_tensors
from gcdbench.engine.train import inheritance
from gcdbench.engine.train.loop import Monitor, Trainer
from gcdbench.engine.train.model import Model, Weights, new_model
from gcdbench.engine.train.size import stored_numbers
from gcdbench.engine.train.tensorboard import Curves
from gcdbench.methods.base import Outputs
from gcdbench.store.integrity import digests
from gcdbench.store.records import OutputFolder, TrainingRecord
from gcdbench.store.upstream import UpstreamRecord


class Training(Stage):
    """Trains one spec, and stores the weights and the model's outputs for every image.

    Runs that differ only in their evaluator share one training.

    Args:
        spec: The run.
        data: The images and the visible labels.
        count: The number of classes, for a method that uses it.
        parent: The training that gives the starting weights, if there is one.
        monitor: Scores the model during training, for the history.
        out: The output folder.
        shared: Builds the token banks and the upstream stages.
        known_names: The names of the known classes.
        **more_identity: Further entries of its identity.
    """

    kind = "training"
    effort = 50.0
    stored_as = TrainingRecord
    stage: ContinualStage | None = None
    """Its place in a continual run."""

    def __init__(
        self,
        spec: RunSpec,
        data: Visible,
        count: Count | None,
        parent: "Training | None",
        monitor: Monitor,
        out: OutputFolder,
        shared: SharedStages,
        known_names: Sequence[str] = (),
        **more_identity: Any,
    ) -> None:
        self.spec, self.data, self.count, self.parent, self.monitor = spec, data, count, parent, monitor
        self.known_names = known_names
        self.backbone: Backbone = registry.build("backbone", spec.backbone)
        if isinstance(spec.ffn, FFNParams) and (obstacle := self.backbone.architecture.obstacle_to_variants):
            raise InputError(
                f"ffn: '{spec.ffn.name}' cannot be built into this backbone, as {obstacle}. Use `standard`, "
                "or another backbone."
            )
        self.source, self.upstream = shared.of(spec, self.backbone, data)
        self.needs = [
            *self.source.needs,
            *self.upstream,
            *filter(None, [parent]),
            *(count.stages if count else ()),
        ]

        # The dataset and the validation split enter the key through their content, further down.
        unused = {"dataset", "validation", "evaluator", "held_out", "selection"}
        if count is None or spec.num_classes in ("given", data.num_classes):
            unused |= {"num_classes", "estimator"}
        if not spec.trains:
            unused |= {"seed"}
        self.identity = {name: value for name, value in spec.identity().items() if name not in unused}
        self.identity |= more_identity
        content = [data.images.fingerprint, data.fingerprint, self.backbone.fingerprint()]
        content += known_names if spec.uses_class_names else []
        if spec.uses_groups:
            if data.groups is None:
                raise InputError(
                    "dataset: the method or an add-on reads the images' groups, and this dataset has none. "
                    "Set dataset.group_column for a table, or give `groups` in a plugin's Listing."
                )
            content.append(key_of(data.groups.tolist()))
        readers = ("dataset", "evaluator", "estimator", *(() if spec.trains else ("augmentation",)))
        components = [(kind, params.name) for kind, params in spec.components() if kind not in readers]
        self.set_key([self.identity, content], components)
        self.code_today, self.is_kept, self._out = self.code, False, out

    def keep(self, key: str) -> None:
        """Takes the finished training with another key as this one, although other code made it."""
        self.key, self.is_kept, self.needs = key, True, []
        self.code = TrainingRecord.read(self.result, history=False).code

    @property
    def result(self) -> Path:  # type: ignore[override]
        return self._out.training_record(self.key)

    @property
    def files(self) -> list[Path]:  # type: ignore[override]
        return [self._weights, self._outputs] if self.spec.training.keep_weights else [self._outputs]

    @property
    def _weights(self) -> Path:
        return self.result.with_name("weights.safetensors")

    @property
    def _outputs(self) -> Path:
        return self.result.with_name("outputs.safetensors")

    def outputs_digest(self) -> str:
        """Returns the SHA-256 of the stored outputs, or an empty string if there are none."""
        with suppress(FileNotFoundError, DamagedError):
            return TrainingRecord.read(self.result, history=False).files[self._outputs.name]
        return ""

    def __str__(self) -> str:
        """Names a training that is no row of its own, and is only needed by another run."""
        spec = self.spec
        return (
            f"{spec.method.name} {spec.ffn.name} seed={spec.seed}, as a parent"
            if spec.trains
            else "frozen features"
        )

    @cached_property
    def output_bytes(self) -> int:  # type: ignore[override]
        """A forecast of what the training keeps in the output folder."""
        weights, outputs = stored_numbers(self.spec, self.backbone, self.data)
        return 4 * (outputs + (weights if self.spec.training.keep_weights else 0))

    def state(self) -> Literal["done", "missing", "damaged"]:
        """A training that did not keep its weights is made again once they are asked for."""
        lacks_weights = self.spec.training.keep_weights and not self._weights.exists()
        return "missing" if (state := super().state()) == "done" and lacks_weights else state

    def warnings(self) -> dict[str, str]:
        """The warnings that follow from the spec alone, and so can be shown before training."""
        return self.spec.component("ffn").warnings(self.spec.ffn, self.spec.reads)

    def trainer(self) -> Trainer:
        """Builds the model at its starting weights, with its optimisers. The needed stages must be done."""
        model, seed = self._start({stage.kind: stage.weights() for stage in self.upstream})
        groups = torch.tensor(self.data.groups) if self.spec.uses_groups else None
        return Trainer(model, self.source, torch.tensor(self.data.labels), self.spec.training, seed, groups)

    def _start(self, upstream: dict[str, Weights]) -> tuple[Model, int]:
        """Returns the model at its starting weights, and the seed of its batches."""
        parent = load_file(self.parent._weights) if self.parent else None
        return self._new_model(upstream, parent), self.spec.seed

    def lineage(self) -> "list[Training]":
        """This training, its parent, and so on."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def require_fitting_parent(self) -> None:
        """Builds this model from its untrained parent, so that a misfit shows before either has trained."""
        assert self.parent is not None
        # An estimate may not be made yet, and the blocks do not depend on the count.
        classes = self.data.num_classes or 2 * self.data.num_known
        self._new_model({}, self.parent._new_model({}, classes=classes).state(), classes)

    def trained_model(self) -> Model:
        """Loads the finished model from the output folder. It needs no cache."""
        model = self._new_model({})
        model.load(load_file(self._weights))
        return model

    def make(self, progress: Progress) -> None:
        if self.is_kept:  # today's code must not write under another code's key
            raise TrainingError(f"{self.result.parent} was to be kept, and has gone. Call the command again.")
        checkpoints, trainer = Checkpoints(self.checkpoint, self.key), self.trainer()
        if trainer.model.inherited:
            progress(0, note=inheritance.describe(trainer.model.inherited))
        if self.spec.trains:
            self._train(trainer, checkpoints, progress)
        embedding = unwatched if self.spec.trains else progress
        save_tensors(self._outputs, trainer.embed_centre_crops(embedding))
        if self.spec.training.keep_weights:
            save_tensors(self._weights, trainer.model.state())

        diagnostics = pretrained_diagnostics(self.spec, self.backbone, self.data, self.source.centre_crops)
        warnings = self.warnings() | trainer.warnings()
        for stage in self.upstream:
            record = UpstreamRecord.read(stage.result)
            diagnostics |= record.diagnostics
            warnings |= stage.declared.warnings(record.diagnostics)
        TrainingRecord(
            files=digests(self.files),
            made_from=self.made_from(),
            identity=self.identity,
            code=dict(self.code),
            trained_parameters=trainer.model.trained_parameters(),
            inherited=dict(trainer.model.inherited),
            history=trainer.history,
            diagnostics=diagnostics,
            warnings=warnings,
            timings={"training": checkpoints.seconds} | self.shared_seconds(),
            peak_memory=host.peak_memory(),
            libraries=host.libraries(),
            hardware=host.describe(),
        ).write(self.result)

    def _train(self, trainer: Trainer, checkpoints: Checkpoints, progress: Progress) -> None:
        epochs = self.spec.training.epochs
        if saved := checkpoints.load(progress):
            trainer.restore(saved)
            progress(len(trainer.history) / epochs, note=f"resumed after epoch {len(trainer.history)}")
        parts = [
            self.spec.method.name,
            self.spec.ffn.name,
            *self.spec.addons,
            f"seed{self.spec.seed}",
            self.key,
        ]
        with closing(Curves(self._out.curves("-".join(parts)), trainer.history)) as curves:

            def after_epoch() -> None:
                curves.add(trainer.history[-1])
                checkpoints.save_if_due(trainer.state)

            trainer.train(self.monitor, progress, after_epoch)

    def outputs(self) -> Outputs:
        """The trained model's outputs for every image's centre crop."""
        return load_file(self._outputs)

    def _new_model(
        self,
        upstream: Mapping[str, Weights],
        parent: Weights | None = None,
        classes: int | None = None,
        *,
        spec: RunSpec | None = None,
        stage: ContinualStage | None = None,
    ) -> Model:
        data = self.data
        sizes = len(data.images), data.num_known, classes or (self.count.value() if self.count else None)
        options: dict[str, Any] = {"groups": len(data.group_names), "stage": stage or self.stage}
        return new_model(spec or self.spec, *sizes, self.known_names, upstream, parent=parent, **options)

"""The training stage: composes a spec's components, trains them and stores the result."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from gcdbench import registry
from gcdbench.components.backbones.base import Backbone
from gcdbench.components.encoder import Encoder
from gcdbench.components.ffn.base import MaskParams
from gcdbench.data.split import Visible
from gcdbench.engine import hardware
from gcdbench.engine.bank import BankView
from gcdbench.engine.loop import Monitor, Outputs, Trainer
from gcdbench.engine.masks import Primitives
from gcdbench.engine.sources import BankSource, LiveSource, Source
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.errors import TrainingError
from gcdbench.files import atomic
from gcdbench.keys import key_of
from gcdbench.methods.base import Setup
from gcdbench.records import OutputFolder, PrimitivesRecord, TrainingRecord
from gcdbench.spec import RunSpec

_LEAST_MASK_CONTRAST = 0.1
"""How far the mean largest mask must be on the way from uniform to 1."""


def masks_are_idle(spec: RunSpec) -> bool:
    """Masks act on patches, which reach the class token only through a later block's attention."""
    return (
        isinstance(spec.ffn, MaskParams)
        and spec.ffn.blocks == 1
        and "patch_outputs" not in spec.component("method").reads
    )


class Training(Stage):
    kind = "training"
    effort = 50.0

    def __init__(
        self, spec: RunSpec, data: Visible, monitor: Monitor, out: OutputFolder, cache: Path
    ) -> None:
        self.spec, self.data, self.monitor = spec, data, monitor
        self.backbone: Backbone = registry.build("backbone", spec.backbone)
        self.primitives = self._primitives(cache)
        self.source = self._source(cache)
        self.needs = [*self.source.needs, *filter(None, [self.primitives])]

        # The dataset enters by its content. A method that does not train is the same for every seed.
        unused = {"dataset", "evaluator"} if spec.trains else {"dataset", "evaluator", "seed"}
        self.identity = {name: value for name, value in spec.identity().items() if name not in unused}
        content = [data.images.fingerprint, data.fingerprint, self.backbone.fingerprint()]
        self.key = key_of([VERSION, self.identity, content, [need.key for need in self.needs]])
        self.result = out.training(self.key) / "training.json"

    def trainer(self) -> Trainer:
        """The untrained model. Each part starts from its own stream, so variants share their heads."""
        spec, data = self.spec, self.data
        primitives = self.primitives.load() if self.primitives else None
        with hardware.torch_stream(spec.seed, "ffn"):
            encoder = Encoder(self.backbone, spec.ffn, spec.component("method").reads, primitives)
        encoder.to(hardware.device())
        width = self.backbone.architecture.width
        setup = Setup(encoder, width, data.num_known, data.num_classes, spec.training.epochs)
        with hardware.torch_stream(spec.seed, "heads"):
            method = registry.build("method", spec.method, setup).to(hardware.device())
        return Trainer(encoder, method, self.source, torch.tensor(data.labels), spec.training, spec.seed)

    def make(self, progress: Progress) -> None:
        started = time.perf_counter()
        trainer = self.trainer()
        history = trainer.train(self.monitor, progress)
        outputs = trainer.embed_all()
        if not all(output.isfinite().all() for output in outputs.values()):
            raise TrainingError("The trained model's outputs are not finite. Try a lower training.lr.")
        self._save("outputs", outputs)
        self._save("weights", trainer.encoder.own_state() | trainer.method.state_dict(prefix="method."))

        diagnostics, warnings, timings = {}, {}, {"training": time.perf_counter() - started}
        if self.primitives:
            record, uniform = PrimitivesRecord.read(self.primitives.result), 1 / self.primitives.slots
            diagnostics["mask_peak"], timings["primitives"] = record.mask_peak, record.seconds
            if record.mask_peak < uniform + _LEAST_MASK_CONTRAST * (1 - uniform):
                warnings["uniform-masks"] = (
                    f"The masks are almost uniform: the largest averages {record.mask_peak:.2f}, and 1/K is "
                    f"{uniform:.2f}. Raise ffn.primitives.epochs."
                )
        TrainingRecord(
            identity=self.identity,
            trained_parameters=sum(
                weight.numel() for _, group in trainer.weight_groups() for weight in group
            ),
            history=history,
            diagnostics=diagnostics,
            warnings=warnings,
            timings=timings,
            libraries=hardware.libraries(),
            hardware=hardware.describe(),
        ).write(self.result)

    def outputs(self) -> Outputs:
        return load_file(self.result.with_name("outputs.safetensors"))

    def _save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        with atomic(self.result.with_name(f"{name}.safetensors")) as partial:
            save_file({key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}, partial)

    def _primitives(self, cache: Path) -> Primitives | None:
        ffn = self.spec.ffn
        if not isinstance(ffn, MaskParams) or masks_are_idle(self.spec):
            return None
        sample = self.data.images.first(ffn.primitives.max_images)
        return Primitives(cache, BankView(cache, sample, self.backbone, self.spec.training.precision), ffn)

    def _source(self, cache: Path) -> Source:
        images, settings = self.data.images, self.spec.training
        augmentations = [
            registry.get("augmentation", own["name"]).Params(**own) if own else self.spec.augmentation
            for own in self.spec.component("method").views.values()
        ]
        if settings.views == "live":
            return LiveSource(images, self.backbone, augmentations)
        prefix = (cache, images, self.backbone, settings.precision)
        banks = [
            [BankView(*prefix, augmentation, settings.bank_seed, view) for view in range(settings.views)]
            for augmentation in augmentations
        ]
        return BankSource(BankView(*prefix), banks, self.primitives)

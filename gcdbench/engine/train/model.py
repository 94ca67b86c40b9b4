"""An encoder with a method's heads: what trains, is stored and predicts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import MaskParams
from gcdbench.components.network.encoder import Encoder, Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.primitives import PrimitiveModel
from gcdbench.config.spec import Precision, RunSpec, TrainingSpec
from gcdbench.core import registry
from gcdbench.core.errors import TrainingError
from gcdbench.engine import hardware
from gcdbench.engine.stage import Progress, unwatched
from gcdbench.engine.views import arrays
from gcdbench.engine.views.arrays import Rows
from gcdbench.methods.base import Batch, Method, Outputs, Setup

_METHOD = "method."


@dataclass(frozen=True)
class Model:
    encoder: Encoder
    method: Method
    precision: Precision

    def encode(self, inputs: Inputs, batch: Batch | None = None) -> Encoded:
        if inputs.pixels is not None and "pixels" in self.method.reads:
            inputs = Inputs(pixels=self.method.change_pixels(inputs.pixels, batch))
        return self.encoder(inputs)

    @torch.no_grad()
    def embed(self, images: int, read: Callable[[Rows], Inputs], progress: Progress = unwatched) -> Outputs:
        """The method's outputs for all images. Where `read` gives several views, they stay view-major."""
        self.set_training(False)
        parts = []
        for rows in arrays.chunks(images):
            inputs = read(rows)
            with hardware.autocast(self.precision):
                outputs = self.method.predict(self.encode(inputs), inputs)
            # A copy, since a view of the class token would keep every patch alive.
            copies = {name: value.to(torch.float32, copy=True) for name, value in outputs.items()}
            parts.append({name: value.unflatten(0, (-1, len(rows))) for name, value in copies.items()})
            progress((rows[-1] + 1) / images)
        self.set_training(True)
        joined = {name: torch.cat([part[name] for part in parts], dim=1).flatten(0, 1) for name in parts[0]}
        if not all(output.isfinite().all() for output in joined.values()):
            raise TrainingError("The model's outputs are not finite. Try a lower training.lr.")
        return joined

    def set_training(self, mode: bool) -> None:
        self.encoder.tail.train(mode)
        self.method.train(mode)

    def trained_parameters(self) -> int:
        weights = [*self.encoder.parameters(), *self.method.parameters()]
        return sum(weight.numel() for weight in weights if weight.requires_grad)

    def state(self) -> dict[str, Tensor]:
        """All that the pretrained backbone cannot supply."""
        return self.encoder.own_state() | self.method.state_dict(prefix=_METHOD)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Every stored weight must have a place. Others, such as a child's own, keep their start."""
        own = self.state()
        if strangers := state.keys() - own.keys():
            raise TrainingError(f"The stored weights do not fit this model: it has no {min(strangers)}.")
        for name, value in state.items():
            if value.shape != own[name].shape:
                raise TrainingError(
                    f"The stored weights do not fit this model: {name} is stored as {tuple(value.shape)}, "
                    f"and starts as {tuple(own[name].shape)}."
                )
            own[name].copy_(value)


def new_model(spec: RunSpec, images: int, known: int, classes: int | None) -> Model:
    """For so many training images and classes. Each part has its own stream, so variants share heads."""
    backbone: Backbone = registry.build("backbone", spec.backbone)
    masks = mask_params(spec)
    primitives = new_primitives(backbone, masks) if masks else None
    with hardware.torch_stream(spec.seed, "ffn"):
        encoder = Encoder(backbone, spec.ffn, spec.component("method").reads, primitives)
    setup = Setup(
        encoder.to(hardware.device()),
        backbone.architecture.width,
        backbone.params.image_size,
        backbone.architecture.patch_size,
        known,
        classes if spec.component("method").uses_class_count else None,
        spec.training.epochs,
        steps_an_epoch(images, spec.training),
    )
    with hardware.torch_stream(spec.seed, "heads"):
        method = registry.build("method", spec.method, setup).to(hardware.device())
    return Model(encoder, method, spec.training.precision)


def new_primitives(backbone: Backbone, params: MaskParams) -> PrimitiveModel:
    with hardware.torch_stream(params.primitives.seed, "primitives"):
        model = PrimitiveModel(backbone.architecture.width, backbone.patches, params.K, params.primitives)
    return model.to(hardware.device())


def mask_params(spec: RunSpec) -> MaskParams | None:
    """None unless the run has masks that matter: they reach the class token only through a later block."""
    if not isinstance(spec.ffn, MaskParams):
        return None
    reads = {*spec.component("method").reads, *spec.component("ffn").reads}
    return spec.ffn if spec.ffn.blocks > 1 or "patch_outputs" in reads else None


def steps_an_epoch(images: int, settings: TrainingSpec) -> int:
    """The incomplete batch is dropped."""
    return max(1, images // settings.batch_size)

"""An encoder with a method's heads: what trains, is stored and predicts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gcdbench.components.encoder import Encoder, Inputs
from gcdbench.components.tail import Encoded
from gcdbench.engine import arrays, hardware
from gcdbench.engine.arrays import Rows
from gcdbench.errors import TrainingError
from gcdbench.methods.base import Batch, Method, Outputs
from gcdbench.spec import Precision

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
    def embed(self, images: int, read: Callable[[Rows], Inputs]) -> Outputs:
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
            own[name].copy_(value)

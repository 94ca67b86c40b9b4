"""The stages that train a primitive model and store its masks beside a bank."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.ffn.base import MaskParams
from gcdbench.components.primitives import PrimitiveModel
from gcdbench.engine import arrays, hardware
from gcdbench.engine.arrays import Rows
from gcdbench.engine.bank import BankView
from gcdbench.engine.model import new_primitives
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.errors import TrainingError
from gcdbench.keys import key_of, stream
from gcdbench.records import PrimitivesRecord


class Primitives(Stage):
    """Trained on centre crops, without labels."""

    kind = "primitives"
    effort = 100.0

    def __init__(self, cache: Path, centre_crops: BankView, params: MaskParams) -> None:
        self.bank, self.slots, self.settings = centre_crops, params.K, params.primitives
        self.params, self.needs = params, [centre_crops]
        self.key = key_of([VERSION, centre_crops.key, self.slots, self.settings.identity()])
        self.result = cache / "primitives" / self.key / "primitives.json"
        self._weights = self.result.with_name("weights.safetensors")
        self._prefix_tokens = centre_crops.backbone.architecture.prefix_tokens

    def __str__(self) -> str:
        return f"primitives, K={self.slots}"

    def make(self, progress: Progress) -> None:
        started, settings, count = time.perf_counter(), self.settings, len(self.bank.images)
        model = new_primitives(self.bank.backbone, self.params)
        optimiser = torch.optim.Adam(model.parameters(), settings.lr)
        losses = []
        for epoch in range(settings.epochs):
            order = stream(settings.seed, "sampler", epoch).permutation(count)
            total = torch.zeros((), device=hardware.device())
            with hardware.torch_stream(settings.seed, "slots", epoch):
                for start in range(0, count, settings.batch_size):
                    rows = order[start : start + settings.batch_size]
                    with hardware.autocast(self.bank.precision):
                        loss = model.loss(self._patches(self.bank, rows))
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                    total += loss.detach() * len(rows)
            if not total.isfinite():
                raise TrainingError("The primitive model's loss is not finite. Lower ffn.primitives.lr.")
            losses.append(float(total) / count)
            progress((epoch + 1) / settings.epochs)

        peaks = [self.masks(model, self.bank, rows).amax(dim=-1).mean(dim=1) for rows in arrays.chunks(count)]
        arrays.save_tensors(self._weights, model.state_dict())
        PrimitivesRecord(
            mask_peak=float(torch.cat(peaks).mean()), losses=losses, seconds=time.perf_counter() - started
        ).write(self.result)

    def load(self) -> PrimitiveModel:
        model = new_primitives(self.bank.backbone, self.params)
        model.load_state_dict(load_file(self._weights))
        return model

    def masks(self, model: PrimitiveModel, bank: BankView, rows: Rows) -> Tensor:
        with hardware.autocast(bank.precision):
            return model.masks(self._patches(bank, rows))

    def _patches(self, bank: BankView, rows: Rows) -> Tensor:
        return arrays.to_device(arrays.open_rows(bank.result)[rows, self._prefix_tokens :])


class MaskView(Stage):
    """The masks of one view of a bank."""

    kind = "masks"

    def __init__(self, source: Primitives, bank: BankView) -> None:
        self.source, self.bank = source, bank
        self.needs = [source, bank]
        self.key = f"{source.key}-{bank.key}"
        self.result = source.result.with_name(f"masks-{bank.key}.npy")
        self.shape = (len(bank.images), bank.backbone.patches, source.slots)
        self.bytes_needed = arrays.size_in_bytes(self.shape)

    @property
    def leader(self) -> Stage:
        return self.source

    def make(self, progress: Progress) -> None:
        model = self.source.load()
        arrays.write_rows(
            self.result, self.shape, lambda rows: self.source.masks(model, self.bank, rows), progress
        )

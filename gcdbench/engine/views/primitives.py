"""The stages that train a primitive model and store its masks beside a bank."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.ffn.base import MaskParams
from gcdbench.components.primitives import PrimitiveModel, train_epoch
from gcdbench.core.keys import key_of
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.engine.tensors import save_tensors
from gcdbench.engine.train.model import new_primitives
from gcdbench.engine.views import arrays
from gcdbench.engine.views.arrays import ArrayStage, Rows
from gcdbench.engine.views.bank import BankView
from gcdbench.engine.views.feeding import ArrayReader
from gcdbench.store.integrity import digests
from gcdbench.store.records import PrimitivesRecord


def patch_reader(bank: BankView) -> Callable[[Rows], Tensor]:
    reader, first = ArrayReader({bank.key: bank}), bank.backbone.architecture.prefix_tokens
    return lambda rows: reader.take([(bank.key, row) for row in rows])[:, first:]


class Primitives(Stage):
    """Trained on centre crops, without labels."""

    kind = "primitives"
    effort = 100.0
    stored_as = PrimitivesRecord

    def __init__(self, cache: Path, centre_crops: BankView, params: MaskParams) -> None:
        self.bank, self.slots, self.settings = centre_crops, params.K, params.primitives
        self.params, self.needs = params, [centre_crops]
        self.key = key_of([VERSION, centre_crops.key, self.slots, self.settings.identity()])
        self.result = cache / "primitives" / self.key / "primitives.json"
        self._weights = self.result.with_name("weights.safetensors")
        self.files = [self._weights]

    def __str__(self) -> str:
        return f"primitives, K={self.slots}"

    @property
    def about(self) -> str:
        return f"{self} of {len(self.bank.images):,} images, {self.bank.backbone.params.name}"

    def make(self, progress: Progress) -> None:
        settings, count = self.settings, len(self.bank.images)
        model = new_primitives(self.bank.backbone, self.params)
        optimiser = torch.optim.Adam(model.parameters(), settings.lr)
        checkpoints, losses = Checkpoints(self.checkpoint, self.key), []
        patches_of = patch_reader(self.bank)
        if saved := checkpoints.load(progress):
            model.load_state_dict(saved["model"])
            optimiser.load_state_dict(saved["optimiser"])
            losses = saved["losses"]
            progress(len(losses) / settings.epochs, note=f"resumed after epoch {len(losses)}")

        def loss_of(rows: Rows) -> Tensor:
            with hardware.autocast(self.bank.precision):
                return model.loss(patches_of(rows))

        for epoch in range(len(losses), settings.epochs):
            with hardware.torch_stream(settings.seed, "slots", epoch):
                losses.append(train_epoch(loss_of, optimiser, count, settings, epoch))
            checkpoints.save_if_due(
                lambda: {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "losses": losses}
            )
            progress((epoch + 1) / settings.epochs, metrics={"epoch": epoch, "loss": losses[-1]})

        peaks = [
            self.masks(model, patches_of(rows)).amax(dim=-1).mean(dim=1) for rows in arrays.chunks(count)
        ]
        save_tensors(self._weights, model.state_dict())
        PrimitivesRecord(
            files=digests(self.files),
            about=self.about,
            mask_peak=float(torch.cat(peaks).mean()),
            losses=losses,
            seconds=checkpoints.seconds,
        ).write(self.result)

    def load(self) -> PrimitiveModel:
        model = new_primitives(self.bank.backbone, self.params)
        model.load_state_dict(load_file(self._weights))
        return model

    def masks(self, model: PrimitiveModel, patches: Tensor) -> Tensor:
        with hardware.autocast(self.bank.precision):
            return model.masks(patches)


class MaskView(ArrayStage):
    """The masks of one view of a bank."""

    kind = "masks"

    def __init__(self, source: Primitives, bank: BankView) -> None:
        self.source, self.bank = source, bank
        self.needs = [source, bank]
        shape = (len(bank.images), bank.backbone.patches, source.slots)
        super().__init__(f"{source.key}-{bank.key}", source.result.with_name(f"masks-{bank.key}.npy"), shape)

    @property
    def scheduled_with(self) -> Stage:
        return self.source

    def make(self, progress: Progress) -> None:
        model, patches_of = self.source.load(), patch_reader(self.bank)
        self.write_rows(lambda rows: self.source.masks(model, patches_of(rows)), self.source.about, progress)

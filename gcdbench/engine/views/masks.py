"""The stage that stores an upstream model's masks beside a token bank."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gcdbench.components.upstream import MaskStage
from gcdbench.engine import hardware
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.views.arrays import ArrayStage, Rows
from gcdbench.engine.views.bank import BankView
from gcdbench.engine.views.feeding import ArrayReader

if TYPE_CHECKING:
    from gcdbench.engine.stages.upstream import UpstreamStage


class MaskView(ArrayStage):
    """The masks of one view of a token bank, as (images, patches, masks)."""

    kind = "masks"

    def __init__(self, source: "UpstreamStage", bank: BankView) -> None:
        assert isinstance(source.declared, MaskStage)
        self.source, self.bank = source, bank
        self.needs = [source, bank]
        shape = (len(bank.images), bank.backbone.patches, source.declared.mask_count)
        super().__init__(f"{source.key}-{bank.key}", source.result.with_name(f"masks-{bank.key}.npy"), shape)

    @property
    def scheduled_with(self) -> Stage:
        return self.source

    def make(self, progress: Progress) -> None:
        model, reader = self.source.trained_model(), ArrayReader({self.bank.key: self.bank})
        first_patch = self.bank.backbone.architecture.prefix_tokens

        @torch.no_grad()
        def masks(rows: Rows) -> Tensor:
            tokens = reader.take([(self.bank.key, row) for row in rows])
            with hardware.autocast(self.bank.precision):
                return model.masks(tokens[:, first_patch:])

        self.write_rows(masks, self.source.about, progress)

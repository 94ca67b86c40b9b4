"""The stage that stores an upstream model's masks beside a token bank."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gcdbench.components.upstream import MaskStage
from gcdbench.engine import hardware
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.upstream import UpstreamStage
from gcdbench.engine.views.arrays import ArrayStage, Part, Rows, read_batches
from gcdbench.engine.views.bank import BankView


class MaskView(ArrayStage):
    """The masks of one view of a token bank, as (images, patches, masks)."""

    kind = "masks"

    def __init__(self, source: UpstreamStage, bank: BankView) -> None:
        assert isinstance(source.declared, MaskStage)
        self.source, self.bank = source, bank
        self.needs = [source, bank]
        shape = (len(bank.images), bank.backbone.patches, source.declared.mask_count)
        self.set_key(self.kind)
        super().__init__(source.result.with_name(f"masks-{self.key}-{bank.view}.npy"), shape)

    @property
    def scheduled_with(self) -> Stage:
        return self.source

    @property
    def about(self) -> str:
        return self.source.about

    def compute(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        model, first_patch = self.source.trained_model(), self.bank.backbone.architecture.prefix_tokens
        for tokens in read_batches([[Part(self.bank, rows, np.arange(len(rows)))] for rows in batches]):
            with torch.no_grad(), hardware.autocast(self.bank.precision):
                masks = model.masks(tokens[:, first_patch:])
            yield masks

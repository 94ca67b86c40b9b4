"""The number of classes that a run works with: fixed, or estimated in a stage of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.keys import key_of, stream
from gcdbench.data.split import Visible
from gcdbench.engine import hardware
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.store.records import EstimateRecord, OutputFolder

if TYPE_CHECKING:
    from gcdbench.engine.stages.training import Training


@dataclass(frozen=True)
class FixedCount:
    count: int
    origin: str
    stages: Sequence[Stage] = ()

    @classmethod
    def of(cls, spec: RunSpec, data: Visible) -> "FixedCount":
        count, known, images = spec.num_classes, data.num_known, len(data.images)
        if not isinstance(count, int):
            if data.num_classes is None:
                raise InputError(
                    "num_classes: the unlabelled images have no true class, so no count is given. "
                    "Set it to a number, or to `estimate`."
                )
            return cls(data.num_classes, "given")
        if count < known:
            raise InputError(
                f"num_classes: {count} is fewer than the {known} known classes, which it includes. "
                f"The nearest valid value is {known}."
            )
        if count > images:
            raise InputError(
                f"num_classes: there are only {images} images. The nearest valid value is {images}."
            )
        return cls(count, "set")

    def value(self) -> int:
        return self.count


class Estimate(Stage):
    kind = "estimate"
    effort = 10.0
    stored_as = EstimateRecord

    def __init__(self, spec: RunSpec, source: "Training", out: OutputFolder) -> None:
        self.estimator, self.seed, self.source = (
            registry.build("estimator", spec.estimator),
            spec.seed,
            source,
        )
        self.fewest = source.data.num_known
        self.most = min(self.estimator.params.max_classes, len(source.data.images))
        if self.estimator.params.max_classes < self.fewest:
            raise InputError(
                f"estimator.max_classes: {self.estimator.params.max_classes} is fewer than the {self.fewest} "
                f"known classes, which it includes. Raise it, to {2 * self.fewest} or more."
            )
        if self.fewest < 2:
            raise InputError(
                "num_classes: an estimate rests on telling known classes apart, and there is only one. "
                "Label a second class, or give the number of classes."
            )
        self.origin = f"{spec.estimator.name} estimate, {'trained' if source.spec.trains else 'frozen'}"
        self.needs, self.stages = [source], [self]
        self.key = key_of([VERSION, registry.identity("estimator", spec.estimator), spec.seed, source.key])
        self.result = out.estimate(self.key)

    @property
    def scheduled_with(self) -> Stage:
        return self.source

    def make(self, progress: Progress) -> None:
        started, device = time.perf_counter(), hardware.device()
        scores = self.estimator.scores(
            self.source.outputs()[self.estimator.output].to(device),
            torch.tensor(self.source.data.labels, device=device),
            self.fewest,
            self.most,
            stream(self.seed, "class count"),
        )
        count = max(sorted(scores), key=scores.__getitem__)
        EstimateRecord(count=count, scores=scores, seconds=time.perf_counter() - started).write(self.result)

    def value(self) -> int:
        return EstimateRecord.read(self.result).count


Count = FixedCount | Estimate

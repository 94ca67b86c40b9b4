"""The stage that estimates the number of classes from the outputs of a training."""

import time
from collections.abc import Sequence

import torch

from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.keys import stream
from gcdbench.engine import hardware
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import EstimateRecord, OutputFolder


class Estimate(Stage):
    """A `Count` that the run's estimator chooses, using only the labels that training may see."""

    kind = "estimate"
    effort = 10.0
    stored_as = EstimateRecord

    def __init__(self, spec: RunSpec, source: Training, out: OutputFolder) -> None:
        self.estimator = registry.build("estimator", spec.estimator)
        self.seed, self.source = spec.seed, source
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
        self.needs = [source]
        settings = [registry.identity("estimator", spec.estimator), spec.seed]
        self.set_key(settings, [("estimator", spec.estimator.name)])
        self.result = out.estimate(self.key)

    @property
    def stages(self) -> Sequence[Stage]:
        return [self]  # as an attribute it would be a reference cycle, which keeps GPU memory alive

    @property
    def scheduled_with(self) -> Stage:
        return self.source

    def made_from(self) -> str:
        return self.source.outputs_digest()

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
        seconds = time.perf_counter() - started
        EstimateRecord(count=count, scores=scores, seconds=seconds, made_from=self.made_from()).write(
            self.result
        )

    def value(self) -> int:
        return EstimateRecord.read(self.result).count

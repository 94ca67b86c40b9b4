"""The last stage of a run: clusters, scores and the record."""

import time
from collections.abc import Iterator

import torch

from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.spectrum import spectrum_measures
from gcdbench.core import registry
from gcdbench.core.files import write_table
from gcdbench.core.keys import key_of
from gcdbench.data.split import Split
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.engine.stages import scoring
from gcdbench.engine.stages.class_count import Count
from gcdbench.engine.stages.held_out import HeldOutOutputs
from gcdbench.engine.stages.training import Training
from gcdbench.store.integrity import digests
from gcdbench.store.records import ClassCount, OutputFolder, RunRecord, StageRecord, TrainingRecord

_COLLAPSE_SHARE = 0.4
"""A run has collapsed if it fills less than this share of the clusters that it should."""


class Evaluation(Stage):
    kind = "run"
    stored_as = RunRecord

    def __init__(self, training: Training, count: Count, split: Split, out: OutputFolder) -> None:
        self.spec, self.training, self.count, self.split = training.spec, training, count, split
        self.evaluator: Evaluator = registry.build("evaluator", self.spec.evaluator)
        self.held_out = HeldOutOutputs(training, split.held_out.images) if split.held_out else None
        self.needs = [training, *count.stages, *filter(None, [self.held_out])]
        self.identity = self.spec.identity()
        self.fingerprints = {
            "data": split.visible.images.fingerprint,
            "split": split.fingerprint,
            "weights": training.backbone.fingerprint(),
            "engine": str(VERSION),
        } | ({"held_out": split.held_out.fingerprint} if split.held_out else {})
        self.key = key_of([self.identity, self.fingerprints, [need.key for need in self.needs]])
        self.result = out.record(self.key)
        self.files = [self.result.with_name("assignments.csv")]

    @property
    def scheduled_with(self) -> Stage:
        return self.training

    def is_ours(self, record: StageRecord) -> bool:
        return isinstance(record, RunRecord) and record.hash == self.key

    def missing(self, seen: set[str]) -> Iterator[Stage]:
        yield from super().missing(seen)
        # A done run stands without its training, which may be deleted. A damaged one is made again.
        if self.training.key not in seen and self.training.state() == "damaged":
            yield from self.training.missing(seen)

    def make(self, progress: Progress) -> None:
        started, visible = time.perf_counter(), self.split.visible
        trained, outputs = TrainingRecord.read(self.training.result), self.training.outputs()
        count, true_count = self.count.value(), visible.num_classes
        assignments = scoring.assign(self.evaluator, outputs, visible, count, self.spec.seed)
        self._write_assignments(assignments)

        scores, metrics = scoring.measure(assignments, self.split, self.evaluator)
        if self.held_out:
            read = self.evaluator.output
            new = self.evaluator.assign_new(
                self.held_out.outputs()[read], outputs[read], torch.tensor(assignments)
            )
            metrics |= scoring.measure_held_out(new.numpy(), self.split)
        labelled = visible.labels >= 0
        filled = scoring.effective_clusters(assignments[~labelled])
        warnings = self.split.warnings() | trained.warnings
        if filled < _COLLAPSE_SHARE * min(count, true_count or count):
            warnings["collapsed"] = f"The predictions fill about {filled:.0f} of {count} clusters." + (
                " Try a lower training.backbone_lr_scale or training.ffn_lr_scale, or more epochs."
                if self.spec.trains
                else ""
            )
        RunRecord(
            files=digests(self.files),
            hash=self.key,
            training=self.training.key,
            spec=self.spec.model_dump(mode="json"),
            identity=self.identity,
            fingerprints=self.fingerprints,
            counts={
                "labelled": int(labelled.sum()),
                "unlabelled": int((~labelled).sum()),
                "known_classes": visible.num_known,
                "classes": true_count,
            },
            known_names=list(self.split.known_names),
            class_count=ClassCount(
                value=count,
                origin=self.count.origin,
                error=100 * abs(count - true_count) / true_count if true_count else None,
            ),
            scores=scores,
            metrics=metrics,
            trained_parameters=trained.trained_parameters,
            history=trained.history,
            diagnostics=trained.diagnostics
            | {"effective_clusters": filled}
            | (spectrum_measures(outputs["features"]) if "features" in outputs else {}),
            warnings=warnings,
            timings=trained.timings | {"evaluation": time.perf_counter() - started},
            libraries=trained.libraries,
            hardware=trained.hardware,
        ).write(self.result)
        if scores:
            progress(
                1,
                metrics={
                    f"{self.spec.evaluator.name}/{name}": value for name, value in scores if value is not None
                },
            )

    def _write_assignments(self, assignments: scoring.Labels) -> None:
        visible = self.split.visible
        names = [picture.name for picture in visible.images.pictures]
        write_table(
            self.files[0],
            ["image", "label", "cluster"],
            zip(names, visible.labels.tolist(), assignments.tolist(), strict=True),
        )

"""The last stage of a run: it clusters the images, scores the clusters and writes the record."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.hooks import Outputs
from gcdbench.components.spectrum import spectrum_measures
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.keys import key_of
from gcdbench.data.split import Split
from gcdbench.engine import host
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.stages import collapse, run_files, scoring
from gcdbench.engine.stages.class_count import Count
from gcdbench.engine.stages.held_out import HeldOutOutputs
from gcdbench.engine.stages.training import Training
from gcdbench.store.integrity import lock_of
from gcdbench.store.records import (
    ASSIGNMENTS,
    CLASSES,
    CONFUSION,
    EstimateRecord,
    OutputFolder,
    RunRecord,
    StageRecord,
    TrainingRecord,
)


class Evaluation(Stage):
    """Applies one evaluator to a finished training. Its key is the run's hash.

    Args:
        training: The training.
        count: The number of clusters.
        split: The images, with their true classes.
        out: The output folder.
        spec: The run, where that is more than its training's spec.
        needs: Further stages that it reads, in the order in which they are made.
    """

    kind = "run"
    stored_as = RunRecord

    def __init__(
        self,
        training: Training,
        count: Count,
        split: Split,
        out: OutputFolder,
        spec: RunSpec | None = None,
        needs: Sequence[Stage] = (),
    ) -> None:
        self.spec, self.training, self.count, self.split = spec or training.spec, training, count, split
        self.evaluator: Evaluator = registry.build("evaluator", self.spec.evaluator)
        test = split.held_out if self.spec.held_out else None
        self.held_out = HeldOutOutputs(training, test.images) if test else None
        self.needs = list(dict.fromkeys([*needs, training, *count.stages, *filter(None, [self.held_out])]))
        self.identity = self.spec.identity()
        self.fingerprints = fingerprints(split, training.backbone.fingerprint())
        components = [("evaluator", self.spec.evaluator.name), ("dataset", self.spec.dataset.name)]
        self.set_key([self.identity, self.fingerprints], components)
        self.code_today = (
            {**registry.code_of([type(self).__module__], components), **training.code_today}
            if training.is_kept
            else self.code
        )
        self.result = out.record(self.key)
        self.files = list(map(self.result.with_name, (ASSIGNMENTS, CLASSES, CONFUSION, run_files.LABELLED)))

    @property
    def scheduled_with(self) -> Stage:
        return self.training

    def made_from(self) -> str:
        return self.training.outputs_digest()

    def is_ours(self, record: StageRecord) -> bool:
        return isinstance(record, RunRecord) and record.hash == self.key

    def state(self) -> Literal["done", "missing", "damaged"]:
        state = super().state()
        return "missing" if state == "done" and self._has_old_names() else state

    def missing(self, seen: set[str]) -> Iterator[Stage]:
        if self.key in seen or super().state() != "done":
            yield from super().missing(seen)
        else:  # new names need none of the stages upstream, which may have been deleted
            seen.add(self.key)
            yield from [self] * self._has_old_names()

    def ensure(self, progress: Progress) -> None:
        if super().state() == "done" and self._has_old_names():
            with lock_of(self.result):
                self._rewrite_names()
            progress(1, note="Images or classes were renamed, so the run's CSV files were written again.")
        super().ensure(progress)

    def make(self, progress: Progress) -> None:
        started, split = time.perf_counter(), self.split
        trained, found = self._measure()
        found["files"] |= run_files.write_labelled(self.result.parent, split)
        record = RunRecord(
            **found | {"warnings": split.warnings() | trained.warnings | found["warnings"]},
            made_from=self.made_from(),
            code=dict(self.code),
            hash=self.key,
            training=self.training.key,
            spec=self.spec.model_dump(mode="json"),
            identity=self.identity,
            fingerprints=self.fingerprints,
            known_names=list(split.known_names),
            names=run_files.names_hash(split),
            bit_depth=split.visible.images.bit_depth,
            extends=self.spec.extends,
            class_count=scoring.class_count(self.count.value(), self.count.origin, split),
            trained_parameters=trained.trained_parameters,
            inherited=trained.inherited,
            history=trained.history,
            timings=self._upstream_seconds()
            | trained.timings
            | {"evaluation": time.perf_counter() - started},
            peak_memory=trained.peak_memory
            | {name: max(own, trained.peak_memory.get(name, 0)) for name, own in host.peak_memory().items()},
            libraries=trained.libraries,
            hardware=trained.hardware,
        )
        record.write(self.result)
        if scores := record.scores:
            name = self.spec.evaluator.name
            progress(1, metrics={f"{name}/{subset}": score for subset, score in scores if score is not None})

    def _measure(self) -> tuple[TrainingRecord, dict[str, Any]]:
        """Clusters, scores and writes the files. Returns the training's record, and the run's own fields."""
        split, count = self.split, self.count.value()
        trained, outputs = TrainingRecord.read(self.training.result), self.training.outputs()
        # This comes first, since a plugin's evaluator may change the outputs in place.
        measures, ruined = self._check_features(outputs, split.visible.labels, trained)
        assignments = scoring.assign(self.evaluator, outputs, split.visible, count, self.spec.seed)
        scores, metrics = scoring.measure(
            assignments, split, names_known_classes=self.evaluator.names_known_classes
        )
        if self.held_out:
            new = scoring.assign_new(self.evaluator, self.held_out.outputs(), outputs, assignments, count)
            metrics |= scoring.measure_held_out(new, split)
        filled = scoring.effective_clusters(assignments, split)
        return trained, {
            "files": run_files.write_files(self.result.parent, assignments, split),
            "counts": scoring.image_counts(split),
            "scores": scores,
            "metrics": metrics,
            "diagnostics": trained.diagnostics | {"effective_clusters": filled} | measures,
            "warnings": scoring.collapse_warning(assignments, count, split, collapse.advice(self.spec))
            | ruined,
        }

    def _check_features(
        self, outputs: Outputs, labels: scoring.Labels, record: TrainingRecord
    ) -> tuple[dict[str, float], dict[str, str]]:
        """Returns the diagnostics of a training's features, and a warning if they have collapsed."""
        if (features := outputs.get("features")) is None:
            return {}, {}
        measures, ruined = collapse.check(features, labels, record.diagnostics)
        warnings = {"collapsed": f"{ruined} {collapse.advice(self.spec)}"} if ruined else {}
        return measures | spectrum_measures(features), warnings

    def _upstream_seconds(self) -> dict[str, float]:
        """The time of the shared stages, of a parent's training and of the class-count estimate."""
        seconds = self.shared_seconds()
        if (parent := self.training.parent) and parent.state() == "done":
            seconds["parent"] = TrainingRecord.read(parent.result).timings["training"]
        for estimate in self.count.stages:
            seconds["estimate"] = EstimateRecord.read(estimate.result).seconds
        return seconds

    def _has_old_names(self) -> bool:
        return run_files.has_old_names(RunRecord.read(self.result, history=False), self.split)

    def _rewrite_names(self) -> None:
        """Images are ordered by their content, so the stored clusters still hold and no model is needed."""
        record = RunRecord.read(self.result)
        changes = {
            "files": record.files | self._write_files_again(),
            "names": run_files.names_hash(self.split),
            "known_names": list(self.split.known_names),
        }
        record.model_copy(update=changes).write(self.result)

    def _write_files_again(self) -> dict[str, str]:
        folder = self.result.parent
        return run_files.write_files(folder, run_files.read_assignments(folder)[1], self.split)


def fingerprints(split: Split, weights: str) -> dict[str, str]:
    """Identifies what a run depends on besides its settings. `weights` is the backbone's fingerprint."""
    visible, prints = split.visible, {"split": split.fingerprint, "weights": weights}
    if split.held_out:
        prints["held_out"] = split.held_out.fingerprint
    if visible.groups is not None:
        prints["groups"] = key_of([visible.groups.tolist(), visible.group_names])
    return {"data": visible.images.fingerprint} | prints

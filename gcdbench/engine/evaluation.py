"""The last stage of a run: clusters, scores and the record."""

import csv
import time
from pathlib import Path
from typing import Any

from gcdbench import registry
from gcdbench.data.split import Split, load_split
from gcdbench.engine import hardware, scoring
from gcdbench.engine.loop import Outputs
from gcdbench.engine.stage import VERSION, Progress, Stage
from gcdbench.engine.training import Training
from gcdbench.files import atomic, csv_cell
from gcdbench.keys import key_of
from gcdbench.records import OutputFolder, RunRecord, TrainingRecord
from gcdbench.spec import RunSpec

_COLLAPSE_SHARE = 0.4
"""A run has collapsed if it fills less than this share of the clusters that it should."""


class Evaluation(Stage):
    kind = "run"

    def __init__(self, spec: RunSpec, split: Split, out: OutputFolder, cache: Path) -> None:
        self.spec, self.split = spec, split
        self.training = Training(spec, split.visible, self._monitor, out, cache)
        self.needs = [self.training]
        self.identity = spec.identity()
        self.key = key_of([VERSION, self.identity, self.training.key, split.fingerprint])
        self.result = out.record(self.key)

    @property
    def leader(self) -> Stage:
        return self.training

    def make(self, progress: Progress) -> None:
        started, spec, visible = time.perf_counter(), self.spec, self.split.visible
        trained = TrainingRecord.read(self.training.result)
        assignments = scoring.assign(spec.evaluator, self.training.outputs(), visible, spec.seed)
        self._write_assignments(assignments)

        labelled = visible.labels >= 0
        filled = scoring.effective_clusters(assignments[~labelled])
        warnings = dict(trained.warnings)
        if filled < _COLLAPSE_SHARE * visible.num_classes:
            warnings["collapsed"] = (
                f"The predictions fill about {filled:.0f} of {visible.num_classes} clusters. "
                "Try a lower training.backbone_lr_scale or training.ffn_lr_scale, or more epochs."
            )
        RunRecord(
            hash=self.key,
            training=self.training.key,
            spec=spec.model_dump(mode="json"),
            identity=self.identity,
            fingerprints={
                "data": visible.images.fingerprint,
                "split": self.split.fingerprint,
                "weights": self.training.backbone.fingerprint(),
                "engine": str(VERSION),
            },
            counts={
                "labelled": int(labelled.sum()),
                "unlabelled": int((~labelled).sum()),
                "known_classes": visible.num_known,
                "classes": visible.num_classes,
            },
            scores=scoring.score(assignments, self.split),
            trained_parameters=trained.trained_parameters,
            history=trained.history,
            diagnostics=trained.diagnostics | {"effective_clusters": filled},
            warnings=warnings,
            timings=trained.timings | {"evaluation": time.perf_counter() - started},
            libraries=trained.libraries,
            hardware=trained.hardware,
        ).write(self.result)

    def _monitor(self, outputs: Outputs) -> dict[str, Any]:
        # The method's own evaluator, since runs with different ones share this training.
        name = self.spec.component("method").default_evaluator
        evaluator = registry.get("evaluator", name).Params(name=name)
        assignments = scoring.assign(evaluator, outputs, self.split.visible, self.spec.seed)
        return scoring.score(assignments, self.split).model_dump()

    def _write_assignments(self, assignments: scoring.Labels) -> None:
        visible = self.split.visible
        names = [csv_cell(picture.name) for picture in visible.images.pictures]
        with (
            atomic(self.result.with_name("assignments.csv")) as partial,
            partial.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["image", "label", "cluster"])
            writer.writerows(zip(names, visible.labels.tolist(), assignments.tolist(), strict=True))


def bind(specs: list[RunSpec], out: OutputFolder, cache: Path) -> list[Evaluation]:
    """Join specs to their data and this machine's precision, reading each dataset once."""
    splits: dict[str, Split] = {}
    runs = []
    for spec in specs:
        dataset = spec.dataset.model_dump_json()
        if dataset not in splits:
            splits[dataset] = load_split(registry.build("dataset", spec.dataset))
        if spec.training.precision == "auto":
            training = spec.training.model_copy(update={"precision": hardware.best_precision()})
            spec = spec.model_copy(update={"training": training})
        runs.append(Evaluation(spec, splits[dataset], out, cache))
    return runs

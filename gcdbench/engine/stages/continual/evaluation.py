"""Scores every stage of a continual run on the test images, and writes the run's record."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from gcdbench.components.clustering.matching import matched
from gcdbench.config.spec import RunSpec
from gcdbench.data.continual import ContinualSplit
from gcdbench.data.split import Split, Visible
from gcdbench.engine.stages import run_files, scoring
from gcdbench.engine.stages.class_count import FixedCount
from gcdbench.engine.stages.continual.outputs import StageOutputs
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.scoring import Labels, percent
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import OutputFolder, Scores, StageResult, TrainingRecord

_MEANS = ("all", "old", "new", "initial")


class ContinualEvaluation(Evaluation):
    """The evaluator clusters each stage's own images, and then assigns the test images to those clusters.

    Args:
        spec: The run.
        trainings: The training of each stage.
        tests: The outputs of each for the test images.
        split: The images, with their true classes.
        out: The output folder.
    """

    split: ContinualSplit

    def __init__(
        self,
        spec: RunSpec,
        trainings: Sequence[Training],
        tests: Sequence[StageOutputs],
        split: ContinualSplit,
        out: OutputFolder,
    ) -> None:
        self.tests, count = tests, FixedCount.of(spec, split.stages[-1].visible)
        in_order = [stage for pair in zip(trainings, tests, strict=True) for stage in pair]
        super().__init__(trainings[-1], count, split, out, spec=spec, needs=in_order)
        self.trainings = trainings

    def _measure(self) -> tuple[TrainingRecord, dict[str, Any]]:
        split, stages, of_test_images = self.split, list[StageResult](), []
        for index, (training, test) in enumerate(zip(self.trainings, self.tests, strict=True)):
            data, outputs, tested = training.data, training.outputs(), self._tested(index)
            count, rows = tested.visible.num_classes or 0, split.test_rows(index)
            own = scoring.assign(self.evaluator, outputs, data, count, self.spec.seed)
            new = {name: value[rows] for name, value in test.outputs().items()}
            of_test_images.append(clusters := scoring.assign_new(self.evaluator, new, outputs, own, count))
            assert tested.truth is not None
            earlier = stages[-1].classes if stages else 0
            scores = stage_scores(tested.truth, clusters, data.num_known, earlier)
            if not self.evaluator.names_known_classes:
                scores["initial_unmatched"] = None
            sizes = {"classes": count, "images": len(data.images), "test_images": len(rows)}
            stages.append(StageResult(**scores, **sizes, training=training.key))

        records = [TrainingRecord.read(training.result) for training in self.trainings]
        # Only stage 0 has the labels that tell a collapse.
        first = self.trainings[0]
        measures, ruined = self._check_features(first.outputs(), first.data.labels, records[0])
        means = {name: _mean([getattr(each, name) for each in stages[1:]]) for name in _MEANS}
        counts = scoring.image_counts(split.stages[-1]) | {"scored": stages[-1].test_images}
        counts |= {"labelled": stages[0].images, "unlabelled": sum(each.images for each in stages[1:])}
        return _as_one(records), {
            "files": self._write_files(own, of_test_images),
            "counts": counts,
            "stages": stages,
            "scores": Scores(all=means["all"], known=means["old"], novel=means["new"]),
            "metrics": {
                "forgetting": max(stages[0].initial - each.initial for each in stages[1:]),
                "discovery": means["new"],
                "initial": means["initial"],
                "final_all": stages[-1].all,
            },
            "diagnostics": records[0].diagnostics | measures,
            "warnings": ruined,
        }

    def _tested(self, index: int) -> Split:
        """The test images of the classes so far, as a problem in which no image is labelled."""
        test, rows, stage = self.split.held_out, self.split.test_rows(index), self.split.stages[index]
        assert test is not None
        counts = stage.visible.num_known, stage.visible.num_classes
        visible = Visible(test.images.only(rows), np.full(len(rows), -1), *counts)
        return Split(visible, test.truth[rows], stage.known_names, class_names=stage.class_names)

    def _write_files(self, of_last_stage: Labels, of_test_images: Sequence[Labels]) -> dict[str, str]:
        """Writes the last stage's own clusters, which `predict` reads, and a folder for each stage's test."""
        folder = self.result.parent
        files = run_files.write_files(folder, of_last_stage, replace(self.split.stages[-1], truth=None))
        for index, clusters in enumerate(of_test_images):
            (own := folder / f"stage-{index}").mkdir(exist_ok=True)
            written = run_files.write_files(own, clusters, self._tested(index))
            files |= {f"{own.name}/{name}": digest for name, digest in written.items()}
        return files

    def _write_files_again(self) -> dict[str, str]:
        folder = self.result.parent
        folders = [folder, *(folder / f"stage-{index}" for index in range(len(self.trainings)))]
        of_last_stage, *of_test_images = (run_files.read_assignments(each)[1] for each in folders)
        return self._write_files(of_last_stage, of_test_images)


def stage_scores(truth: Labels, clusters: Labels, known: int, earlier: int) -> dict[str, Any]:
    """Gives a stage's accuracies under one matching of all its test images.

    Args:
        truth: Each image's class. Classes are numbered in the order of their arrival.
        clusters: Each image's cluster.
        known: The number of classes of stage 0.
        earlier: The number of classes before this stage, which is 0 for stage 0.
    """
    correct, is_old, is_initial = matched(truth, clusters), truth < earlier, truth < known
    return {
        "all": percent(correct),
        "old": percent(correct[is_old]),
        "new": percent(correct[~is_old]) if earlier else None,
        "initial": percent(correct[is_initial]),
        "initial_unmatched": percent((clusters == truth)[is_initial]),
    }


def _mean(scores: Sequence[float | None]) -> Any:
    found = [score for score in scores if score is not None]
    return fmean(found) if found else None


def _as_one(records: Sequence[TrainingRecord]) -> TrainingRecord:
    """Joins the stages' records. Epochs count on from stage to stage, and stage 0 is timed as a parent."""
    first, *later = records
    entries = [entry | {"stage": index} for index, record in enumerate(records) for entry in record.history]
    entries = [entry | {"epoch": epoch} for epoch, entry in enumerate(entries)]
    warnings = {name: text for record in reversed(records) for name, text in record.warnings.items()}
    # A term that needs labels is idle after stage 0, and one that needs unlabelled images is idle in it.
    idle = {name for entry in entries for name in entry} - {
        name for entry in entries for name in entry if entry[name]
    }
    if warnings.pop("unreached", None) and idle:
        warnings["unreached"] = f"No stage reached the term '{min(idle)}'. Raise the epochs."
    seconds = {
        "parent": first.timings["training"],
        "training": sum(each.timings["training"] for each in later),
    }
    return later[-1].model_copy(
        update={
            "history": entries,
            "warnings": warnings,
            "timings": later[-1].timings | seconds,
            "peak_memory": {
                name: max(record.peak_memory.get(name, 0) for record in records) for name in first.peak_memory
            },
        }
    )

"""Builds the stages of a continual run, each of which starts from the one before."""

from collections.abc import Callable
from functools import partial

from gcdbench.config.spec import RunSpec
from gcdbench.core.errors import InputError
from gcdbench.data.continual import ContinualSplit
from gcdbench.data.split import Split
from gcdbench.engine.stages import scoring
from gcdbench.engine.stages.continual.evaluation import ContinualEvaluation
from gcdbench.engine.stages.continual.outputs import StageOutputs
from gcdbench.engine.stages.continual.training import StageTraining
from gcdbench.engine.stages.shared import SharedStages
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.loop import Monitor
from gcdbench.store.records import OutputFolder


def continual_run(
    spec: RunSpec,
    split: ContinualSplit,
    out: OutputFolder,
    shared: SharedStages,
    keeping: Callable[[Training, Split], str | None],
) -> ContinualEvaluation:
    """Returns the run's last stage. The arguments are those of `bind`."""
    assert split.held_out is not None
    trainings: list[StageTraining] = []
    for index, (stage, rows) in enumerate(zip(split.stages, split.rows, strict=True)):
        _require_enough_images(spec, index, stage)
        parent = trainings[-1] if index and spec.trains else None
        # Stage 0 has no unlabelled image to score.
        monitor: Monitor = partial(scoring.monitor, spec, stage) if index else lambda outputs: {}
        views = shared.for_stage(rows, split.stages[0].visible)
        training = StageTraining(spec, index, stage.visible, parent, monitor, out, views, split.known_names)
        if key := keeping(training, stage):
            training.keep(key)
        trainings.append(training)

    images = split.held_out.images
    source = shared.centre_crops(spec, trainings[0].backbone, images)
    tests = [StageOutputs(each if spec.trains else trainings[0], images, source) for each in trainings]
    return ContinualEvaluation(spec, trainings, tests, split, out)


def _require_enough_images(spec: RunSpec, index: int, stage: Split) -> None:
    images, classes = len(stage.visible.images), stage.visible.num_classes or 0
    more = "continual.new_images" if index else "continual.labelled_fraction"
    if images < classes:
        raise InputError(f"{more}: stage {index} has {images} images for {classes} classes. Raise it.")
    if spec.trains and images < spec.training.batch_size:
        raise InputError(
            f"training.batch_size: stage {index} has only {images} images, which fill no batch of "
            f"{spec.training.batch_size}. Lower it, or raise {more}."
        )

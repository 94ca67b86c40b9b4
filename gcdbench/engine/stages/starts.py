"""Refuses a run that cannot or must not start from another run's weights, before either of them trains."""

import csv
from collections.abc import Sequence
from pathlib import Path

from gcdbench.config.parents import ChildParams
from gcdbench.core.errors import InputError
from gcdbench.core.files import csv_text
from gcdbench.data.split import Split
from gcdbench.engine import hardware
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import ASSIGNMENTS, RunRecord


def require_sound_starts(runs: Sequence[Evaluation]) -> None:
    """Checks the parents of some runs, and any runs that they name as `backbone.weights`."""
    sources = {
        (getattr(run.spec.backbone, "weights", None), run.spec.dataset.name, run.split) for run in runs
    }
    for source in sources:
        _require_unseen_labels(*source)
    children = {
        repr([each.spec.method, each.spec.addons, each.spec.ffn, each.spec.backbone]): each
        for run in runs
        for each in run.training.lineage()
        if _may_not_fit(each) and _has_weights(each)
    }
    with hardware.using(1, gpu=0):
        for child in children.values():
            child.require_fitting_parent()


def _may_not_fit(child: Training) -> bool:
    """The built-in methods leave the blocks as they are, so only a plugin or an add-on can change them."""
    if not (child.parent and isinstance(child.spec.method, ChildParams)):
        return False
    modules = [each.spec.component("method").__module__ for each in (child, child.parent)]
    return bool(child.spec.method.parent.addons) or not all(name.startswith("gcdbench.") for name in modules)


def _has_weights(training: Training) -> bool:
    """A dry run downloads nothing, so it may be unable to build a model."""
    return bool(training.backbone.files()) or not hasattr(training.backbone, "published")


def _require_unseen_labels(weights: Path | None, dataset: str, split: Split) -> None:
    """Refuses a backbone whose run, or whose run's backbone, trained on a label that is scored here."""
    images = split.visible.images
    while weights and (file := Path(weights) / "record.json").is_file():
        record = RunRecord.read(file, history=False)
        weights, has_same_images = (
            record.spec["backbone"].get("weights"),
            record.fingerprints["data"] == images.fingerprint,
        )
        if not has_same_images and record.spec["dataset"]["name"] != dataset:
            continue
        if record.stages:  # its assignments are those of its last stage, in which no image had a label
            raise InputError(
                f"backbone.weights: the continual run {file.parent} trained on the labels of images that may "
                "be scored here. Use a static run on this split, or a run on another dataset."
            )
        record.require_files(file.parent)
        names = [picture.name for picture in images.pictures]
        with file.with_name(ASSIGNMENTS).open(encoding="utf-8", newline="") as table:
            # Images are ordered by their content, so the same images are found even if they were renamed.
            seen = {
                names[place] if has_same_images else csv_text(row["image"])
                for place, row in enumerate(csv.DictReader(table))
                if int(row["label"]) >= 0
            }
        scored = {name for name, is_scored in zip(names, split.scored, strict=True) if is_scored}
        if split.truth is not None and (leaked := seen & scored):
            raise InputError(
                f"backbone.weights: the run {file.parent} trained on the labels of {len(leaked):,} images "
                f"that are scored here, such as {min(leaked)}. Use a run on this split, and do not validate "
                "on its labels with `select` or `search`."
            )

"""Refuses a run that cannot or must not start from another run's weights, before either of them trains."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gcdbench.config.parents import ChildParams
from gcdbench.core.errors import InputError
from gcdbench.data.split import Split
from gcdbench.engine import hardware
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.run_files import LABELLED, labelled_digests, short_digest
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import RunRecord


def require_sound_starts(runs: Sequence[Evaluation]) -> None:
    """Checks the parents of some runs, and any runs that they name as `backbone.weights`."""
    for weights, split in {(getattr(run.spec.backbone, "weights", None), run.split) for run in runs}:
        _require_unseen_labels(weights, split)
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


def _require_unseen_labels(weights: Path | None, split: Split) -> None:
    """Refuses a backbone whose run, or whose run's backbone, trained on a label that is scored here."""
    while weights and (file := Path(weights) / "record.json").is_file():
        record, scored = RunRecord.read(file, history=False), _scored_images(split)
        weights, prints = record.spec["backbone"].get("weights"), record.fingerprints
        is_same = (prints["data"], prints["split"]) == (split.visible.images.fingerprint, split.fingerprint)
        if is_same or not scored:
            continue
        if LABELLED not in record.files:
            raise InputError(
                f"backbone.weights: the run {file.parent} has another split, and does not list its labelled "
                "images, so it may have trained on labels that are scored here. Use it on its own split, or "
                "run its config again without --keep-results and give the new run."
            )
        record.require_files(file.parent)
        seen = file.with_name(LABELLED).read_text(encoding="utf-8").split()
        if leaked := [scored[digest] for digest in seen if digest in scored]:
            raise InputError(
                f"backbone.weights: the run {file.parent} trained on the labels of {len(leaked):,} images "
                f"that are scored here, such as {min(leaked)}. Use a run on this split, and do not validate "
                "on its labels with `select` or `search`."
            )


def _scored_images(split: Split) -> dict[str, str]:
    """Returns the names of the scored and the held-out images, by their digests."""
    sets = [split.held_out.images] if split.held_out else []
    if split.truth is not None:
        sets.append(split.visible.images.only(np.flatnonzero(split.scored)))
    names = {
        short_digest(digest): picture.name
        for images in sets
        for digest, picture in zip(images.digests, images.pictures, strict=True)
    }
    # An official split scores the copies of its labelled images, whose labels every run on it sees.
    return {digest: names[digest] for digest in names.keys() - labelled_digests(split)}

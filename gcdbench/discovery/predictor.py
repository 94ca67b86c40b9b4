"""Reads a finished run back from its output folder, to assign any image to one of its categories."""

import csv
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.clustering.matching import best_classes
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.hooks import ContinualStage
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, PluginWarning, first_few
from gcdbench.core.plugins.digests import plugin_digest
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.discovery.findings import category_names
from gcdbench.engine import host
from gcdbench.engine.stage import Progress
from gcdbench.engine.train.model import Model, new_model
from gcdbench.store.records import DiscoveryRecord, OutputFolder, RunRecord, TrainingRecord


class Predictor:
    """A finished run that can name the category of an image.

    Args:
        run: The folder that `discover` wrote, a run's folder, or its record.
        weights: The backbone's weights on this machine, if they have moved since the run.
    """

    def __init__(self, run: Path, weights: Path | None = None) -> None:
        file, names = find_record(run)
        self.record = RunRecord.read(file)
        self._training = training_of(file, self.record)
        self.spec = _spec_for_this_machine(self.record, weights)
        self.evaluator: Evaluator = registry.build("evaluator", self.spec.evaluator)
        self.labels, self.clusters = _read_assignments(file.with_name("assignments.csv"))
        self.rows = self.stored("outputs")[self.evaluator.output]
        self._known_count = self.record.counts["known_classes"] or 0
        self._known_names = names or self.record.known_names or list(map(str, range(self._known_count)))

    def of_training_images(self, pictures: Sequence[Picture]) -> pd.DataFrame:
        """Returns the categories of the run's own images, in their order. Labels are kept."""
        table = self._table(pictures, self.rows, self.clusters)
        labelled = (self.labels >= 0).numpy()
        table.loc[labelled, "category"] = [self._known_names[label] for label in self.labels[labelled]]
        table.loc[labelled, ["novel", "confidence"]] = False, 1.0
        return table

    def of_new_images(self, pictures: Sequence[Picture], progress: Progress) -> pd.DataFrame:
        """Returns the categories of any images, in their order."""
        backbone = registry.build("backbone", self.spec.backbone)
        scaled = [replace(picture, bit_depth=self.record.bit_depth) for picture in pictures]
        outputs = self.model().embed_images(Images(scaled, digests=()), backbone, progress)
        rows = outputs[self.evaluator.output].cpu()
        return self._table(pictures, rows, self.evaluator.assign_new(rows, self.rows, self.clusters))

    def model(self) -> Model:
        """Builds the run's model, and loads its trained weights."""
        self._require_trained_weights()
        classes = self.record.class_count.value
        sizes, groups = (len(self.rows), self._known_count, classes), self.record.counts.get("groups") or 0
        stages = self.record.stages
        stage = ContinualStage(len(stages) - 1, stages[-2].classes) if stages else None
        model = new_model(self.spec, *sizes, self._known_names, groups=groups, stage=stage)
        model.load(self.stored("weights"))
        return model

    def _require_trained_weights(self) -> None:
        if not self._training.with_name("weights.safetensors").exists():
            raise InputError(
                f"The run {self.record.hash} was made with training.keep_weights: false, so it has no "
                "trained weights. Run it again with --set training.keep_weights=true."
            )

    def require_backbone(self) -> None:
        """Downloads the backbone's weights if need be, and checks that they are those of the run."""
        self._require_trained_weights()
        backbone = registry.build("backbone", self.spec.backbone)
        try:
            backbone.prepare(download=True)
        except InputError as error:
            raise InputError(f"{error}\n`predict` takes the backbone's file as --weights.") from None
        if backbone.fingerprint() != (wanted := self.record.fingerprints["weights"]):
            raise InputError(
                f"The backbone's weights are not those that the run was trained on (SHA-256 {wanted}). "
                "Give that file as --weights."
            )

    def _table(self, pictures: Sequence[Picture], rows: Tensor, clusters: Tensor) -> pd.DataFrame:
        confidence = self.evaluator.confidence(rows, clusters, self.rows, self.clusters)
        return pd.DataFrame(
            {
                "path": [picture.name for picture in pictures],
                "category": [self._names[cluster] for cluster in clusters.tolist()],
                "novel": [cluster not in self._known for cluster in clusters.tolist()],
                "confidence": confidence.double().numpy().round(3),
            }
        )

    @cached_property
    def _known(self) -> dict[int, str]:
        """The name of each cluster that stands for a known class."""
        if self.evaluator.names_known_classes:
            return dict(enumerate(self._known_names))
        labelled = self.labels >= 0
        classes = best_classes(self.labels[labelled].numpy(), self.clusters[labelled].numpy())
        return {cluster: self._known_names[index] for cluster, index in classes.items()}

    @cached_property
    def _names(self) -> dict[int, str]:
        sizes = self.clusters.bincount(minlength=self.record.class_count.value)
        return category_names(sizes.argsort(descending=True, stable=True).tolist(), self._known)

    def stored(self, name: str) -> dict[str, Tensor]:
        """Reads the training's `weights` or `outputs`."""
        return load_file(self._training.with_name(f"{name}.safetensors"))


def find_record(run: Path) -> tuple[Path, list[str]]:
    """Returns the path of a run's record, and the known classes' names if `discover` stored them."""
    folder = OutputFolder(run)
    if folder.discovery.is_file():
        found = DiscoveryRecord.read(folder.discovery)
        if folder.record(found.run).is_file():
            return folder.record(found.run), found.known_names
    if run.name == "record.json" and run.is_file():
        return run, []
    records = [run / "record.json"] if (run / "record.json").is_file() else folder.records()
    if len(records) > 1:
        raise InputError(
            f"{run} holds {len(records)} runs. Give one; `gcdbench status` says which is which.\n"
            f"{first_few(path.parent for path in records)}"
        )
    if not records:
        state = "holds no finished run" if run.exists() else "does not exist"
        raise InputError(f"{run} {state}. Give the folder that `discover` wrote, or a run as DIR/runs/HASH.")
    return records[0], []


def training_of(file: Path, record: RunRecord) -> Path:
    """Verifies the files of the run at `file` and of its training, and returns the latter's record file."""
    if record.imported:
        raise InputError(f"{file.parent} holds another program's results, and no model. Give another run.")
    training = OutputFolder(file.parents[2]).training_record(record.training)
    if not training.exists():
        raise InputError(f"{training} is missing. A run needs its whole output folder, so copy that.")
    record.require_files(file.parent)
    TrainingRecord.read(training, history=False).require_files(training.parent)
    return training


def _spec_for_this_machine(record: RunRecord, weights: Path | None) -> RunSpec:
    named = [(kind, record.spec[kind]["name"]) for kind in registry.KINDS]
    for kind, name in named + [("addon", name) for name in record.spec.get("addons", ())]:
        _require_plugin(kind, name, record.code.get(f"{kind} {name}"))
    values = dict(record.spec)
    if weights:
        values["backbone"] = values["backbone"] | {"weights": weights}
    if host.best_precision() == "float32":
        values["training"] = values["training"] | {"precision": "float32"}
    return RunSpec.from_record(values)


def _require_plugin(kind: str, name: str, digest: str | None) -> None:
    """The user must name the plugin again, because a record is data and must never choose code to run."""
    if name not in registry.names(kind):
        raise InputError(
            f"The run's {kind} '{name}' is a plugin. Give its file as --plugin.{registry.breakage()}"
        )
    if digest and plugin_digest((kind, name)) != digest:
        message = f"the code of the {kind} '{name}' has changed since this run, so its outputs may differ."
        warnings.warn(message, PluginWarning, stacklevel=1)


def _read_assignments(path: Path) -> tuple[Tensor, Tensor]:
    with path.open(encoding="utf-8", newline="") as file:
        labels, clusters = torch.tensor(
            [(int(row["label"]), int(row["cluster"])) for row in csv.DictReader(file)]
        ).T
    return labels, clusters

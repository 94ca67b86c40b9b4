"""Joins specs to their data and this machine, as chains of stages."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gcdbench.config.parents import INHERITED, ChildParams
from gcdbench.config.spec import Precision, RunSpec
from gcdbench.config.validation import Validation
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.data.split import Split, load_split
from gcdbench.data.validation import validation_split
from gcdbench.engine.stages import scoring
from gcdbench.engine.stages.class_count import Count, Estimate, FixedCount
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.training import Training
from gcdbench.engine.views.sources import Sources
from gcdbench.store.records import OutputFolder, RunRecord

_UNSET_IT = "Unset it, and the right parent is trained or reused."


def bind(
    specs: list[RunSpec], out: OutputFolder, cache: Path, auto: Precision = "float32"
) -> list[Evaluation]:
    """The last stage of each run. Reads each dataset once. `auto` is what that precision means."""
    chains: dict[tuple[str, bool, Validation | None], _Chain] = {}
    runs = []
    for spec in specs:
        wanted = spec.dataset.model_dump_json(), spec.held_out, spec.validation
        if wanted not in chains:
            split = split_of(spec)
            chains[wanted] = _Chain(split, out, auto, Sources(cache, split.visible.images))
        runs.append(chains[wanted].evaluation(spec))
    return runs


def split_of(spec: RunSpec) -> Split:
    split = load_split(registry.build("dataset", spec.dataset), held_out=spec.held_out)
    return validation_split(split.visible, split.known_names, spec.validation) if spec.validation else split


@dataclass(frozen=True)
class _Chain:
    split: Split
    out: OutputFolder
    auto: Precision
    sources: Sources

    def evaluation(self, spec: RunSpec) -> Evaluation:
        training = self.training(spec)
        return Evaluation(
            training, training.count or self.count(training.spec, training), self.split, self.out
        )

    def training(self, spec: RunSpec) -> Training:
        if spec.training.precision == "auto":
            settings = spec.training.model_copy(update={"precision": self.auto})
            spec = spec.model_copy(update={"training": settings})
        parent = None
        if isinstance(spec.method, ChildParams):
            named = spec.method.parent.run
            parent = self.named_parent(spec, named) if named else self.training(spec.parent())
            spec = spec.with_parent(parent.spec)
        count = self.count(spec, None) if spec.component("method").uses_class_count else None
        monitor = partial(scoring.monitor, spec, self.split)
        return Training(spec, self.split.visible, count, parent, monitor, self.out, self.sources)

    def count(self, spec: RunSpec, trained: Training | None) -> Count:
        if spec.num_classes != "estimate":
            return FixedCount.of(spec, self.split.visible)
        return Estimate(spec, trained or self.pretrained(spec), self.out)

    def pretrained(self, spec: RunSpec) -> Training:
        """A run's untrained features. If it has a bank, they come from that, which spares a pass."""
        frozen = spec.untrained()
        if spec.training.views != "live":
            # A bank of the centre crops alone, cut where the run's is.
            banked = frozen.training.model_copy(update={"views": 0})
            frozen = frozen.model_copy(update={"backbone": spec.backbone, "training": banked})
        return self.training(frozen)

    def named_parent(self, child: RunSpec, path: Path) -> Training:
        """A finished run from any output folder, if it is one that the child could have trained itself."""
        file = path / "record.json" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"method.parent.run: {path} is no finished run. Give a folder DIR/runs/HASH.")
        record = RunRecord.read(file)
        if record.fingerprints["split"] != self.split.fingerprint or (
            record.fingerprints["data"] != self.split.visible.images.fingerprint
        ):
            raise InputError(
                f"method.parent.run: {path} was trained on another split, so it may have seen labels that "
                f"are hidden here. {_UNSET_IT}"
            )
        found, wanted = record.identity, child.parent().identity()
        if (method := found["method"]["name"]) != (needed := wanted["method"]["name"]):
            raise InputError(
                f"method.parent.run: {path} is a run of '{method}', not of '{needed}'. {_UNSET_IT}"
            )
        for name in INHERITED:
            if name != "dataset" and found.get(name) != wanted.get(name):
                raise InputError(
                    f"method.parent.run: {path} has another {name}: {found.get(name)}, where this run has "
                    f"{wanted.get(name)}. {_UNSET_IT}"
                )
        spec = child.parent(method=record.spec["method"], training=record.spec["training"])
        parent = replace(self, out=OutputFolder(file.parent.parent.parent)).training(spec)
        if parent.key != record.training or parent.state() != "done":
            raise InputError(f"method.parent.run: the weights of {path} are missing or outdated. {_UNSET_IT}")
        return parent

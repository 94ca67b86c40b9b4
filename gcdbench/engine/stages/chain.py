"""Binds specs to their data and folders, which turns each into a chain of stages."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gcdbench.config.parents import INHERITED, ChildParams
from gcdbench.config.spec import Precision, RunSpec
from gcdbench.config.validation import Validation
from gcdbench.core import registry
from gcdbench.core.errors import DamagedError, InputError
from gcdbench.data.continual import ContinualSplit, load_stages
from gcdbench.data.split import Split, load_split
from gcdbench.data.validation import validation_split
from gcdbench.engine.stages import scoring
from gcdbench.engine.stages.class_count import Count, FixedCount
from gcdbench.engine.stages.continual.chain import continual_run
from gcdbench.engine.stages.estimate import Estimate
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.shared import SharedStages
from gcdbench.engine.stages.training import Training
from gcdbench.store.records import OutputFolder, RunRecord

MOST_SHARED_STAGES = 20_000
"""The most token bank views and other cached arrays that one grid may read."""
_UNSET_IT = "Unset it, and the right parent is trained or reused."

Keeping = Callable[[Training, Split], str | None]


class Splits:
    """Loads the split of each spec, and reads each dataset only once.

    Args:
        latest_only: Whether to forget a dataset when another is asked for, to bound a worker's memory.
    """

    def __init__(self, *, latest_only: bool = False) -> None:
        self._latest_only = latest_only
        self._loaded: dict[tuple[str, bool, str], dict[Validation | None, Split]] = {}

    def of(self, spec: RunSpec) -> Split:
        stages = repr(spec.continual and spec.continual.draw())
        if (dataset := (spec.dataset.model_dump_json(), spec.held_out, stages)) not in self._loaded:
            if self._latest_only:
                self._loaded.clear()
            built = registry.build("dataset", spec.dataset)
            self._loaded[dataset] = {
                None: load_stages(built, spec.continual)
                if spec.continual
                else load_split(built, held_out=spec.held_out)
            }
        splits = self._loaded[dataset]
        if spec.validation and spec.validation not in splits:
            whole = splits[None]
            splits[spec.validation] = validation_split(whole.visible, whole.known_names, spec.validation)
        return splits[spec.validation]


def split_of(spec: RunSpec) -> Split:
    return Splits().of(spec)


def bind(
    specs: list[RunSpec],
    out: OutputFolder,
    cache: Path,
    auto: Precision = "float32",
    splits: Splits | None = None,
    keeping: Keeping = lambda training, split: None,
) -> list[Evaluation]:
    """Builds the stages of some runs, without computing any.

    Args:
        specs: The runs.
        out: The folder that stores trainings and records.
        cache: The folder that stores shared stages.
        auto: The precision that `training.precision: auto` stands for.
        splits: The splits that this process has already loaded.
        keeping: Gives the key of a finished training of other code that stands in for one, or None.

    Returns:
        The last stage of each run, through whose `needs` all its other stages are reached.
    """
    splits, chains, runs, arrays = splits or Splits(), dict[Split, _Chain](), [], set[str]()
    for spec in specs:
        if (split := splits.of(spec)) not in chains:
            chains[split] = _Chain(split, out, auto, SharedStages(cache, split.visible.images), keeping)
        runs.append(run := chains[split].evaluation(spec))
        arrays.update(need.key for need in run.training.needs if need.bytes_needed)
        if len(arrays) > MOST_SHARED_STAGES:
            raise InputError(
                f"training.views: the grid needs more than {MOST_SHARED_STAGES:,} token bank views and other "
                "cached arrays, which is the limit. Lower training.views, or split the config."
            )
    # Runs with one key share one training, so they must agree on whether its weights are stored.
    trainings = [each for run in runs for each in run.training.lineage()]
    kept = {each.key for each in trainings if each.spec.training.keep_weights}
    return [
        chains[run.split].evaluation(_with_training(run.spec, keep_weights=True))
        if run.training.key in kept and not run.spec.training.keep_weights
        else run
        for run in runs
    ]


def _with_training(spec: RunSpec, **changes: object) -> RunSpec:
    return spec.model_copy(update={"training": spec.training.model_copy(update=changes)})


@dataclass(frozen=True)
class _Chain:
    """Builds the stages of the runs on one split."""

    split: Split
    out: OutputFolder
    auto: Precision
    shared: SharedStages
    keeping: Keeping

    def evaluation(self, spec: RunSpec) -> Evaluation:
        if isinstance(self.split, ContinualSplit):
            return continual_run(self.completed(spec), self.split, self.out, self.shared, self.keeping)
        training = self.training(spec)
        return Evaluation(
            training, training.count or self.count(training.spec, training), self.split, self.out
        )

    def completed(self, spec: RunSpec) -> RunSpec:
        if spec.training.precision == "auto":
            spec = _with_training(spec, precision=self.auto)
        if spec.held_out or spec.continual:  # the test images are embedded afterwards, by the stored model
            spec = _with_training(spec, keep_weights=True)
        return spec

    def training(self, spec: RunSpec) -> Training:
        spec, parent = self.completed(spec), None
        if isinstance(spec.method, ChildParams):
            named = spec.method.parent.run
            parent = self.named_parent(spec, named) if named else self.training(spec.parent())
            spec = spec.with_parent(parent.spec)
        count = self.count(spec, None) if spec.component("method").uses_class_count else None
        monitor = partial(scoring.monitor, spec, self.split)
        visible, names = self.split.visible, self.split.known_names
        training = Training(spec, visible, count, parent, monitor, self.out, self.shared, names)
        if key := self.keeping(training, self.split):
            training.keep(key)
        return training

    def count(self, spec: RunSpec, trained: Training | None) -> Count:
        if spec.num_classes != "estimate":
            return FixedCount.of(spec, self.split.visible)
        return Estimate(spec, trained or self.pretrained(spec), self.out)

    def pretrained(self, spec: RunSpec) -> Training:
        """Returns the stage that gives a run's features before training, from its bank if it has one."""
        frozen = spec.untrained()
        if spec.training.views != "live":
            # Zero views leave only the centre crops. The run's own backbone settings select its bank.
            frozen = _with_training(frozen, views=0).model_copy(update={"backbone": spec.backbone})
        return self.training(frozen)

    def named_parent(self, child: RunSpec, path: Path) -> Training:
        """Returns the training of the finished run at `path`, if it suits the child as a parent."""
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
        spec = _with_training(spec, keep_weights=True)
        parent = replace(self, out=OutputFolder(file.parent.parent.parent)).training(spec)
        if record.fingerprints["weights"] != parent.backbone.fingerprint():
            raise InputError(f"method.parent.run: {path} started from other pretrained weights. {_UNSET_IT}")
        with suppress(FileNotFoundError, DamagedError):
            if parent.key != record.training:  # the user has chosen this run, whichever code made it
                parent.keep(record.training)
        if parent.state() != "done":
            raise InputError(f"method.parent.run: the weights of {path} are missing. {_UNSET_IT}")
        return parent

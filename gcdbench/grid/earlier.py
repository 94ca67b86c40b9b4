"""Finds the finished runs that have the settings and the data of a planned run, but other code."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from gcdbench.config.spec import RunSpec
from gcdbench.core.errors import DamagedError
from gcdbench.core.keys import key_of
from gcdbench.core.settings import flatten
from gcdbench.data.split import Split
from gcdbench.engine.stages.evaluation import Evaluation, fingerprints
from gcdbench.engine.stages.training import Training
from gcdbench.store.migrate import RELEASE
from gcdbench.store.records import ASSIGNMENTS, OutputFolder, RunRecord, TrainingRecord

KEEP_RESULTS = "GCDBENCH_IGNORE_EDITS"
"""With the value 1, this variable is the same switch as `--keep-results`."""
_NAMES_SHOWN = 6


def is_switched_on(keep_results: bool) -> bool:
    return keep_results or os.environ.get(KEEP_RESULTS) == "1"


def settings_key(identity: Mapping[str, Any], prints: Mapping[str, str]) -> str:
    """Hashes all that a run depends on apart from its code."""
    return key_of([identity, prints])


class EarlierRuns:
    """The finished runs of an output folder. Of several with the same settings, the latest counts.

    Attributes:
        kept_trainings: For the key of each training that `training_for` has replaced, that of the stored one.
    """

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self.kept_trainings: dict[str, str] = {}

    def run_for(self, run: Evaluation) -> RunRecord | None:
        """Returns the record that could stand in for a run that has none of its own."""
        found = [] if run.result.exists() else self._runs.find(run.spec, run.identity, run.fingerprints)
        return next((record for record in found if _has_the_names(record, run.spec, run.split)), None)

    def training_for(self, training: Training, split: Split) -> str | None:
        """Returns the key of a stored training that can stand in for a missing one, if there is one."""
        if training.result.exists():
            return None
        # The identity of a continual run's stage covers its images and their labels.
        images = None if training.stage else split.visible.images.fingerprint
        content = [images, training.backbone.fingerprint()]
        for record in self._trainings.find(training.spec, training.identity, content):
            if training.stage:
                key = record.stages[training.stage.number].training
                is_same = _has_the_names(record, training.spec, split)
            else:
                key, is_same = record.training, self._saw_the_same_labels(record, training, split)
            if training.spec.uses_groups:
                is_same &= record.fingerprints.get("groups") == fingerprints(split, "").get("groups")
            if is_same and all((self._folder.training(key) / file.name).exists() for file in training.files):
                self.kept_trainings[training.key] = key
                return key
        return None

    def _saw_the_same_labels(self, record: RunRecord, training: Training, split: Split) -> bool:
        """The split's fingerprint would also cover the hidden labels, which no training depends on."""
        import pandas as pd

        data, assignments = split.visible, self._folder.record(record.hash).with_name(ASSIGNMENTS)
        counts = record.counts["known_classes"], record.counts["classes"]
        return (
            counts == (data.num_known, data.num_classes)
            and _has_the_names(record, training.spec, split)
            and assignments.exists()
            and np.array_equal(pd.read_csv(assignments, usecols=["label"])["label"], data.labels)
        )

    @cached_property
    def _records(self) -> list[RunRecord]:
        records = []
        for path in sorted(self._folder.records(), key=lambda path: -path.stat().st_mtime_ns):
            with suppress(DamagedError, FileNotFoundError):
                records.append(RunRecord.read(path, history=False))
        return [record for record in records if not record.imported]

    @cached_property
    def _runs(self) -> "_Index":
        index = _Index()
        for record in self._records:
            index.add(record, record.identity, record.fingerprints)
        return index

    @cached_property
    def _trainings(self) -> "_Index":
        """One run of each intact training."""
        index = _Index()
        runs = {
            key: run for run in self._records for key in (run.training, *(own.training for own in run.stages))
        }
        for key, record in runs.items():
            with suppress(DamagedError, FileNotFoundError):
                path, prints = self._folder.training_record(key), record.fingerprints
                (stored := TrainingRecord.read(path, history=False)).require_files(path.parent)
                index.add(
                    record, stored.identity, [None if record.stages else prints["data"], prints["weights"]]
                )
        return index


class _Index:
    """Records by their settings and their data. An edit may have added parameters that a record lacks."""

    def __init__(self) -> None:
        self._by_names: dict[frozenset[str], dict[str, list[RunRecord]]] = {}

    def add(self, record: RunRecord, identity: Mapping[str, Any], data: Any) -> None:
        settings = flatten(identity)
        self._by_names.setdefault(frozenset(settings), {}).setdefault(key_of([settings, data]), []).append(
            record
        )

    def find(self, spec: RunSpec, identity: Mapping[str, Any], data: Any) -> Iterator[RunRecord]:
        """Yields the records with these settings, but for new ones that `spec` leaves at their defaults."""
        settings = flatten(identity)
        for names, records in self._by_names.items():
            if names <= settings.keys() and all(
                _is_new(path, names, spec) for path in settings.keys() - names
            ):
                yield from records.get(key_of([{path: settings[path] for path in names}, data]), ())


def _is_new(path: str, stored: Collection[str], spec: RunSpec) -> bool:
    """Tells whether a setting was added to a section that a record has, and is left at its default."""
    section, _, name = path.rpartition(".")
    if not any(each.rpartition(".")[0] == section for each in stored):
        return False
    owner: Any = spec
    for part in filter(None, section.split(".")):
        owner = owner[part] if isinstance(owner, Mapping) else getattr(owner, part)
    field = getattr(type(owner), "model_fields", {}).get(name)
    return path not in spec.given or (field is not None and getattr(owner, name) == field.default)


def _has_the_names(record: RunRecord, spec: RunSpec, split: Split) -> bool:
    return not spec.uses_class_names or record.known_names == list(split.known_names)


def explanation(pairs: Sequence[tuple[Evaluation, RunRecord]], *, are_kept: bool) -> str:
    """Tells the user how many finished runs differ only in their code, where, and what becomes of them."""
    changed: set[str] = set()
    for run, record in pairs:
        if RELEASE in record.code:
            changed.add(f"gcdbench since {record.code[RELEASE]}")
        else:
            changed |= {name for name, digest in run.code_today.items() if record.code.get(name) != digest}
    names = sorted(changed, key=lambda name: (name.startswith("gcdbench."), name))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    runs = "1 finished run differs" if len(pairs) == 1 else f"{len(pairs):,} finished runs differ"
    found = f"{runs} only in code. Changed: {', '.join(names[:_NAMES_SHOWN]) or 'what they built on'}{more}."
    if are_kept:
        return f"{found} Their results are kept, and their rows say so."
    trained_again = sum(run.training.key != record.training for run, record in pairs)
    return (
        f"{found} {trained_again:,} will be trained again, and all scored again. If the change cannot affect "
        "their results, stop now and give --keep-results."
    )

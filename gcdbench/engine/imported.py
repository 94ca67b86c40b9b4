"""Scores another program's predictions, and stores them as a run that leaderboards mark as imported."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gcdbench.components.readers import EmbeddingParams
from gcdbench.components.spectrum import spectrum_measures
from gcdbench.config.grid import GridSpec
from gcdbench.config.protocol import Protocol
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import DamagedError, InputError, first_few
from gcdbench.core.files import require_no_overwrite
from gcdbench.core.keys import file_digest, key_of
from gcdbench.core.settings import flatten, varying, within
from gcdbench.data.split import Split
from gcdbench.engine.predictions import Predictions
from gcdbench.engine.stages import run_files, scoring
from gcdbench.engine.stages.chain import split_of
from gcdbench.engine.stages.class_count import FixedCount
from gcdbench.engine.stages.evaluation import fingerprints
from gcdbench.store.records import ASSIGNMENTS, OutputFolder, RunRecord


def import_runs(
    specs: Sequence[RunSpec],
    file: Path,
    read: Callable[[Split], Predictions],
    name: str,
    seed: int,
    out: OutputFolder,
    *,
    replace: bool,
    after: int,
) -> list[RunRecord]:
    """Stores one run for a file of clusters, or one for each of the specs' evaluators for features.

    `read` reads the file, and `after` is the `order` of the folder's latest plan.
    """
    spec = _one_protocol(specs).model_copy(update={"held_out": False})
    split = split_of(spec)
    if split.truth is None:
        raise InputError("The config's unlabelled images have no true classes, so nothing can be scored.")
    predictions = read(split)
    backbone = registry.build("backbone", spec.backbone)
    if not backbone.is_identified:
        backbone.prepare(download=True)
    prints = fingerprints(split, backbone.fingerprint())
    earlier = list(_imports_in(out))
    # The leaderboard takes the data of the latest plan or import for the current data.
    order = max(
        time.time_ns() // 1000, after + 1, *(int(each.imported.get("order", 0)) + 1 for each in earlier)
    )
    source = {
        "file": file.name,
        "sha256": file_digest(file),
        "predictions": predictions.digest(split),
        "order": str(order),
    }
    on_this_data = [
        each for each in earlier if all(each.fingerprints[key] == prints[key] for key in ("data", "split"))
    ]
    _require_new_seed(source, on_this_data, name, seed)

    runs = []
    for reader in [None] if predictions.features is None else _clusterers(specs):
        identity, settings = _identity_and_spec(spec, reader, name, seed)
        # A run is overwritten in place, whichever release scored it and gave it its hash.
        same = next((each for each in on_this_data if _is_run(each, identity, prints)), None)
        path = out.record(key := same.hash if same else key_of([identity, prints]))
        require_no_overwrite(path.with_name(ASSIGNMENTS), [file])
        if same and not replace and not _is_repeat(source, same):
            raise InputError(
                f"'{name}' already has a run with seed {seed}, from another file ({same.imported['file']}). "
                f"Give this one its own seed, as in --seed {seed + 1}, or add --replace."
            )
        known = {"hash": key, "identity": identity, "spec": settings, "fingerprints": prints}
        runs.append((path, known | {"imported": source}, _clusters(predictions, reader, split, seed)))
    return [_store(path, known, *clustered, predictions, split) for path, known, clustered in runs]


def _one_protocol(specs: Sequence[RunSpec]) -> RunSpec:
    rows = [flatten(GridSpec.config_of(spec)) for spec in specs]
    if axes := [key for key in varying(rows) if Protocol.is_set_by(key) and key != "training.views"]:
        key = axes[0].removesuffix(".name")
        raise InputError(
            f"The config has several values of {key}, and a file belongs to one. Choose it, as in "
            f"--set {key}={rows[0].get(axes[0])}."
        )
    return specs[0]


def _clusterers(specs: Sequence[RunSpec]) -> list[RunSpec]:
    """Returns one spec for each of the config's evaluators that clusters an embedding."""
    if specs[0].num_classes == "estimate":
        raise InputError(
            "num_classes: imported features are clustered with a fixed class count. Add "
            "--set num_classes=given, or a number."
        )
    found = {repr(spec.evaluator): spec for spec in specs if isinstance(spec.evaluator, EmbeddingParams)}
    if not found:
        raise InputError(
            f"evaluator: '{specs[0].evaluator.name}' does not cluster features. Choose one that does, as in "
            "--set evaluator=ss-kmeans."
        )
    return list(found.values())


def _identity_and_spec(
    spec: RunSpec, reader: RunSpec | None, name: str, seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """An imported run has the config's protocol, and none of its method, FFN or training settings."""
    own = {"method": {"name": name, "imported": True}, "ffn": {"name": "standard"}, "seed": seed}
    kept = [
        "dataset",
        "backbone",
        "num_classes",
        "held_out",
        *["estimator"] * (spec.num_classes == "estimate"),
    ]

    def cut(values: dict[str, Any], evaluator: dict[str, Any] | None) -> dict[str, Any]:
        backbone = values["backbone"] | {"trained_blocks": 0}
        changes = own | {"backbone": backbone, "evaluator": evaluator or {"name": "imported"}}
        return {key: values[key] for key in kept} | changes

    dump = spec.model_dump(mode="json")
    titles = {key: title for key, title in dump["titles"].items() if key.split()[0] in kept}
    return (
        cut(spec.identity(), reader.identity()["evaluator"] if reader else None),
        cut(dump, reader.evaluator.model_dump(mode="json") if reader else None)
        | {"given": [key for key in dump["given"] if within(key, [*kept, "evaluator"])], "titles": titles},
    )


def _imports_in(out: OutputFolder) -> Iterator[RunRecord]:
    for path in out.records():
        with suppress(DamagedError):
            if (record := RunRecord.read(path, history=False)).imported:
                yield record


def _is_repeat(source: dict[str, str], earlier: RunRecord) -> bool:
    return any(source[key] == earlier.imported.get(key) for key in ("sha256", "predictions"))


def _require_new_seed(source: dict[str, str], earlier: Sequence[RunRecord], name: str, seed: int) -> None:
    for other in earlier:
        if other.spec["method"]["name"] == name and other.spec["seed"] != seed and _is_repeat(source, other):
            raise InputError(
                f"{source['file']} has the same predictions as seed {other.spec['seed']} of '{name}' "
                f"({other.imported['file']}), so it is no new seed. Give the file of another run."
            )


def _is_run(record: RunRecord, identity: dict[str, Any], prints: dict[str, str]) -> bool:
    return record.identity == identity and record.fingerprints["weights"] == prints["weights"]


def _clusters(
    predictions: Predictions, reader: RunSpec | None, split: Split, seed: int
) -> tuple[scoring.Labels, FixedCount, bool]:
    """Returns each image's cluster, the class count, and whether cluster c stands for known class c."""
    if reader is None:
        assert predictions.clusters is not None
        count = len(np.unique(predictions.clusters[split.scored]))
        return predictions.clusters, FixedCount(count, "imported"), False
    evaluator, fixed = registry.build("evaluator", reader.evaluator), FixedCount.of(reader, split.visible)
    outputs = {evaluator.output: torch.tensor(predictions.features)}
    found = scoring.assign(evaluator, outputs, split.visible, fixed.count, seed)
    return found, fixed, evaluator.names_known_classes


def _store(
    path: Path,
    known: dict[str, Any],
    assignments: scoring.Labels,
    count: FixedCount,
    names_known_classes: bool,
    predictions: Predictions,
    split: Split,
) -> RunRecord:
    scores, metrics = scoring.measure(assignments, split, names_known_classes=names_known_classes)
    filled = scoring.effective_clusters(assignments, split)
    warnings = split.warnings() | scoring.collapse_warning(assignments, split.visible.num_classes or 0, split)
    if unknown := predictions.unknown:
        warnings["unknown-images"] = (
            f"{len(unknown):,} names in the file are not in the split and were ignored:\n{first_few(unknown)}"
        )
    spectrum = {} if predictions.features is None else spectrum_measures(torch.tensor(predictions.features))
    record = RunRecord(
        **known,
        files=run_files.write_files(path.parent, assignments, split),
        training="",
        counts=scoring.image_counts(split),
        known_names=list(split.known_names),
        class_count=scoring.class_count(count.count, count.origin, split),
        scores=scores,
        metrics=metrics,
        trained_parameters=0,
        history=[],
        diagnostics={"effective_clusters": filled} | spectrum,
        warnings=warnings,
        timings={},
        libraries={},
        hardware={},
    )
    record.write(path)
    return record

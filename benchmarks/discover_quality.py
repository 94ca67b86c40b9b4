"""`discover` and `predict` as a new user meets them, scored against a truth that they never see.

Usage: python benchmarks/discover_quality.py SCRATCH DATASET [KEY=VALUE]...
such as: scratch cub root=data/cub max_classes=50 known_classes=25

Copies the dataset into class folders and an `unlabelled` one, and starts from an empty cache.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import gcdbench
from gcdbench.config.reading import parse_override
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.data.split import Split, load_split
from gcdbench.engine import host
from gcdbench.engine.stages import scoring


def copy_images(split: Split, scratch: Path) -> None:
    """Under names that sort in the split's order."""
    for row, (picture, label) in enumerate(
        zip(split.visible.images.pictures, split.visible.labels, strict=True)
    ):
        path = (
            scratch / "images" / (split.known_names[label] if label >= 0 else "unlabelled") / f"{row:06d}.jpg"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(picture.source, Path):
            shutil.copyfile(picture.source, path)
        else:
            picture.open().save(path, "PNG")
        (scratch / "renamed").mkdir(exist_ok=True)
        shutil.copyfile(path, scratch / "renamed" / f"copy-{path.name}")


def call(*arguments: object) -> str:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "gcdbench", *map(str, arguments)], check=True, capture_output=True)
    return f"{time.monotonic() - started:.0f} s"


def in_order(file: Path, column: str = "category", path: str = "path") -> np.ndarray:
    table = pd.read_csv(file, dtype=str)
    return table.sort_values(path, key=lambda paths: paths.str[-10:])[column].to_numpy()


def score(categories: np.ndarray, split: Split) -> str:
    scores = gcdbench.metrics.accuracy(*scoring.unlabelled_part(pd.factorize(categories)[0], split))
    return ", ".join(f"{name} {value:.1f}" for name, value in scores)


def main(folder: str, name: str, *settings: str) -> None:
    scratch, spec = (
        Path(folder),
        component_spec("dataset", dict(map(parse_override, settings)) | {"name": name}),
    )
    split = load_split(registry.build("dataset", spec))
    true_count, os.environ["GCDBENCH_CACHE"] = split.visible.num_classes, str(scratch / "cache")
    scratch.mkdir()
    copy_images(split, scratch)

    for title, flags in (("estimated", []), ("true count", ["--classes", true_count])):
        seconds = call("discover", scratch / "images", "--out", scratch / title, *flags)
        found = in_order(scratch / title / "assignments.csv")
        print(
            f"{title}: {seconds}, {len(set(found))} of {true_count} classes, {score(found, split)}",
            flush=True,
        )

    seconds = call("predict", scratch / title, scratch / "renamed", "--out", scratch / "predicted.csv")
    print(f"predict: {seconds}, {100 * (in_order(scratch / 'predicted.csv') == found).mean():.1f}% the same")

    frozen = ["method=frozen", "evaluator=kmeans", "seeds=[0, 1, 2]"]
    outcome = gcdbench.run(
        scratch / title / "config.yaml", scratch / "frozen", overrides=frozen, cpus_per_trial=host.cpus()
    )
    for record in outcome.records:
        clusters = in_order(scratch / "frozen/runs" / record.hash / "assignments.csv", "cluster", "image")
        print(f"frozen k-means, seed {record.spec['seed']}: {score(clusters, split)}")


if __name__ == "__main__":
    main(*sys.argv[1:])

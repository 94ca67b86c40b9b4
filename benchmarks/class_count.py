"""How far each estimator is from the true class count, on random subsets of a dataset's classes.

Usage: python benchmarks/class_count.py CONFIG DIR [KEY=VALUE]...

Uses the frozen features of the config's first run, which it makes in DIR if need be.
"""

import sys

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

import gcdbench
from gcdbench.core import registry
from gcdbench.core.files import absolute
from gcdbench.data.split import load_split
from gcdbench.store.records import OutputFolder

CASES = [(6, 3), (10, 3), (10, 7), (20, 10), (30, 5), (50, 25)]
"""Classes in all, and known."""
DRAWS = 5
ESTIMATORS = {"gcd": {"restarts": 3}, "cms": {}, "silhouette": {}}


def main(config: str, out: str, *overrides: str) -> None:
    record = gcdbench.run(config, out, overrides=["grid={method: frozen}", "seeds=0", *overrides]).records[0]
    features = load_file(OutputFolder(absolute(out)).training(record.training) / "outputs.safetensors")
    truth = load_split(registry.build("dataset", gcdbench.RunSpec.parse(record.spec).dataset)).truth
    random, rows = np.random.default_rng(1), []
    for total, known in CASES * DRAWS:
        classes = random.permutation(truth.max() + 1)[truth]
        kept = classes < total
        labels = np.where((classes < known) & (random.random(len(classes)) < 0.5), classes, -1)[kept]
        for name, params in ESTIMATORS.items():
            kind = registry.get("estimator", name)
            scores = kind(kind.Params(name=name, **params)).scores(
                features["features"][kept], torch.tensor(labels), known, min(200, kept.sum()), random
            )
            rows.append((name, 100 * (max(sorted(scores), key=scores.get) - total) / total))
    errors = pd.DataFrame(rows, columns=["estimator", "error"]).groupby("estimator")["error"]
    print(errors.agg(mean_absolute_error=lambda each: each.abs().mean(), bias="mean").round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])

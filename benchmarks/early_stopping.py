"""What ASHA saves: the same 27 random samples on Cars-50, with it and trained to the end.

Usage: python benchmarks/early_stopping.py DIR [KEY=VALUE]...
"""

import sys
from pathlib import Path

import gcdbench
from gcdbench.grid.search import PARTS
from gcdbench.store.records import OutputFolder, SearchRecord

CONFIG = {
    "extends": "cars50",
    "backbone": {"trained_blocks": 1},
    "training": {"epochs": 18, "batch_size": 128, "keep_weights": False},
    "grid": {"ffn.name": ["standard"]},
    "seeds": [0],
    "select": {"epochs_scale": 3},
    "search": {
        "space": {
            "training.lr": {"loguniform": [0.003, 0.3]},
            "training.backbone_lr_scale": {"loguniform": [0.01, 1.0]},
            "method.supervised_weight": {"uniform": [0.1, 0.9]},
        },
        "samples": 27,
    },
}


def main(out: str, *overrides: str) -> None:
    samples = []
    for scheduler in ("none", "asha"):
        folder = Path(out, scheduler)
        outcome = gcdbench.run_grid(CONFIG, folder, overrides=[f"search.scheduler={scheduler}", *overrides])
        assert not outcome.failures, outcome.failures
        (trials,) = (SearchRecord.read(path).trials for path in OutputFolder(folder).validation.searches())
        samples.append([trial.values for trial in trials])
        share = sum(trial.curve[-1][0] for trial in trials) / (PARTS * len(trials))
        best = max((trial for trial in trials if trial.state == "done"), key=lambda trial: trial.curve[-1][1])
        print(
            f"{scheduler}: {share:.1%} of the epochs. The winner, {best.settings}, has a validation score of "
            f"{best.curve[-1][1]:.1f}, and then All {outcome.records[0].scores.all:.1f}."
        )
    assert samples[0] == samples[1]


if __name__ == "__main__":
    main(*sys.argv[1:])

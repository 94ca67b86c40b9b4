"""The command `leaderboard` over 10,000 records of 200 epochs: 2,000 rows, of which 1,600 have a baseline."""

from pathlib import Path

import numpy as np
import pandas as pd

import gcdbench
from conftest import Measure
from gcdbench.core.keys import key_of
from gcdbench.store.records import OutputFolder, Scores
from test_commands import call

CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 4},
    "backbone": {"name": "dinov2-vits14", "image_size": 28},
    "method": {"name": "simgcd", "hidden_width": 32},
    "training": {"epochs": 200, "views": 2},
}


def test_leaderboard(measure: Measure, tmp_path: Path) -> None:
    (real,) = gcdbench.run(CONFIG, tmp_path / "real").records
    folder, random = OutputFolder(tmp_path / "many"), np.random.default_rng(0)
    axes = {
        "ffn": ["standard", "consensus"],
        "ffn.K": [4, 8, 12, 16],
        "training.lr": [step / 1000 for step in range(1, 401)],
    }
    for spec in gcdbench.make_specs(CONFIG | {"grid": axes, "seeds": list(range(5))}):
        identity, (overall, known, novel) = spec.identity(), random.normal(60, 2, 3)
        changes = {"hash": key_of(identity), "identity": identity, "spec": spec.model_dump(mode="json")}
        scores = Scores(all=overall, known=known, novel=novel)
        real.model_copy(update=changes | {"scores": scores}).write(folder.record(key_of(identity)))
    measure(
        "leaderboard of 10,000 records",
        lambda: call("leaderboard", folder.root, "--out", folder.leaderboard),
        rounds=3,
    )
    table = pd.read_csv(folder.leaderboard)
    assert (table["seeds"].sum(), table["p_holm"].count()) == (10_000, 1600)

"""Ray's overhead: 24 runs of about ten seconds, each on one core, with the commands' start included."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

import gcdbench
from conftest import Measure
from gcdbench.engine import host

RUNS, SECONDS, TRIAL_EPOCHS = 24, 10, 40
CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 13},
    "backbone": {"name": "dinov2-vits14", "image_size": 28},
    "method": "simgcd",
    "training": {"views": 2},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """With its bank made, and the epochs that take ten seconds here."""
    folder = tmp_path_factory.mktemp("grid")
    overrides = [f"training.epochs={TRIAL_EPOCHS}", "seeds=[0, 1]"]
    seconds = (
        gcdbench.run(CONFIG, folder, overrides=overrides, cpus_per_trial=1).records[1].timings["training"]
    )
    settings = CONFIG | {
        "training.epochs": round(TRIAL_EPOCHS * SECONDS / seconds),
        "seeds": list(range(RUNS)),
    }
    (folder / "grid.yaml").write_text(json.dumps(settings))
    return folder / "grid.yaml"


def test_grid(measure_in_turns: Measure, config: Path, tmp_path: Path) -> None:
    cores = min(host.cpus(), RUNS)
    shares = [["run", config, "--set", f"seeds={list(range(first, RUNS, cores))}"] for first in range(cores)]

    outs: list[Path] = []

    def run_at_once(calls: list[list[Any]]) -> int:
        outs.append(out := tmp_path / str(len(outs)))
        processes = [
            subprocess.Popen([sys.executable, "-m", "gcdbench", *call, "--out", out, "--cpus-per-trial", "1"])
            for call in calls
        ]
        assert [process.wait() for process in processes] == [0] * len(calls)
        return 1

    measure_in_turns(
        {
            "grid on Ray": lambda: run_at_once([["grid", config]]),
            "grid without Ray": lambda: run_at_once(shares),
        }
    )
    assert all(gcdbench.leaderboard(out)["seeds"][0] == RUNS for out in outs)

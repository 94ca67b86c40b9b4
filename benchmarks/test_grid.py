"""Ray's overhead: 24 runs of about ten seconds, each on one core, with the commands' start included."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import gcdbench
from conftest import Measure
from gcdbench.engine import hardware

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


@pytest.mark.parametrize("name", ["grid on Ray", "grid without Ray"])
def test_grid(name: str, measure: Measure, config: Path, tmp_path: Path) -> None:
    cores = min(hardware.cpus(), RUNS)
    shares = [["run", config, "--set", f"seeds={list(range(first, RUNS, cores))}"] for first in range(cores)]

    def work() -> list[int]:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "gcdbench", *call, "--out", tmp_path, "--cpus-per-trial", "1"]
            )
            for call in ([["grid", config]] if name == "grid on Ray" else shares)
        ]
        return [process.wait() for process in processes]

    assert not any(measure(name, work))
    assert gcdbench.leaderboard(tmp_path)["seeds"][0] == RUNS

"""How soon the command answers, in a new process."""

import subprocess
import sys
from pathlib import Path

from conftest import Measure

THOUSAND_SPECS = """
dataset: digits
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 2}
method: simgcd
ffn: consensus
training: {epochs: 20, views: 8}
seeds: [0, 1, 2, 3, 4]
grid:
  ffn.K: [4, 8, 12, 16]
  ffn.r: [0.1, 0.25, 0.5, 0.75, 0.9]
  ffn.eta: [0.0, 0.25, 0.5, 0.75, 1.0]
  training.lr: [0.1, 0.01]
"""


def call(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "gcdbench", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_help(measure: Measure) -> None:
    assert "leaderboard" in measure("--help", lambda: call("--help"), rounds=5)


def test_dry_run(measure: Measure, tmp_path: Path) -> None:
    (config := tmp_path / "grid.yaml").write_text(THOUSAND_SPECS)
    said = measure(
        "dry run of 1,000 specs", lambda: call("grid", config, "--out", tmp_path, "--dry-run"), rounds=3
    )
    assert "1,000 runs" in said

"""The commands of the guide "Make a leaderboard"."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml

import gcdbench
from support import code_blocks, tiny_config


@pytest.mark.slow
def test_the_guides_commands_run_and_the_exported_truth_scores_100(cli):
    Path("ours.yaml").write_text(yaml.safe_dump(tiny_config(method="frozen")))
    outcome = gcdbench.run("ours.yaml", "results/ours", overrides=["grid.dataset.split_seed=[0, 1]"])
    for name in ("quickstart", "cub", "cars", "ablation"):
        Path("results", name).symlink_to("ours")
    for line in "".join(code_blocks("docs/guides/leaderboard.md", "sh")).splitlines():
        _, name, *arguments = shlex.split(line.replace("HASH", outcome.records[0].hash), comments=True)
        if name == "score":
            pd.read_csv("split.csv").rename(columns={"truth": "cluster"}).to_csv("predictions.csv")
        status, said = cli(name, *arguments, *["--no-analyses"] * (name == "report"))
        assert status == 0, said
    assert gcdbench.leaderboard("results/ours").set_index("name").loc["X", "all"] == 100
    assert gcdbench.leaderboard("again")["hashes"][0] == outcome.records[0].hash

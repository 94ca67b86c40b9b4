"""The guides' own code and commands, at a tiny size."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

import gcdbench
from gcdbench.config.grid import GridSpec
from support import code_blocks, tiny_overrides

ADDON, ABLATION = "docs/guides/addon.md", "docs/guides/ablation.md"


def follow(page, cli, smaller):
    """Calls a page's commands, with `run` in place of `grid`, since Ray has its own tests."""
    for line in "".join(code_blocks(page, "sh")).splitlines():
        _, command, *arguments = shlex.split(line, comments=True)
        if command == "grid":
            command = "run"
            arguments += [word for each in smaller for word in ("--set", each)]
        status, said = cli(command, *arguments, *(["--no-analyses"] if command == "report" else []))
        assert status == 0, said


@pytest.mark.slow
def test_an_add_on_of_at_most_20_lines_gives_three_paired_rows(cli):
    (code,) = code_blocks(ADDON, "python")
    assert len(code.splitlines()) <= 20
    Path("ours.py").write_text(code)
    for name, text in zip(("ours.yaml", "ours-tuned.yaml"), code_blocks(ADDON, "yaml"), strict=True):
        Path(name).write_text(text)
    narrower = ["method.hidden_width=32", "method.output_width=64"]
    follow(ADDON, cli, [*tiny_overrides(), *narrower, "training.epochs=1", "seeds=[0, 1]"])

    table = pd.read_csv("results/ours/leaderboard.csv", keep_default_na=False)
    plain, ours = (table[table["addons"] == addons].set_index("method") for addons in ("", "ours"))
    assert (len(table), sorted(ours.index)) == (6, ["cms", "selex", "simgcd"])
    assert [float(each) for each in ours["paired_seeds"]] == [2, 2, 2]
    differences = (ours["all"] - plain["all"])[ours.index]
    assert list(ours["delta"].astype(float)) == pytest.approx(list(differences), abs=0.02)
    assert Path("ours.tex").read_text().count("+ Ours") == 3
    tuned = gcdbench.leaderboard("results/ours-tuned").query("addons == 'ours'")
    assert list(tuned["select"]) == ["validation: best of 2 in addons.ours.weight"] * 3


def test_the_ablation_has_the_runs_and_the_baseline_that_its_guide_says():
    Path("ablation.yaml").write_text(text := code_blocks(ABLATION, "yaml")[0])
    assert len(gcdbench.make_specs("ablation.yaml")) == 24
    Path("ablation.yaml").write_text(text + "baseline: {ffn: consensus, ffn.K: 8, ffn.r: 0.5}")
    assert GridSpec.load("ablation.yaml").notes() == []


@pytest.mark.slow
def test_the_ablations_commands_give_paired_rows(cli):
    Path("ablation.yaml").write_text(code_blocks(ABLATION, "yaml")[0])
    quicker = ["ffn.primitives={epochs: 1, decoder_width: 16}", "ffn.fit.steps=2", "method.hidden_width=32"]
    follow(ABLATION, cli, ["dataset=digits", *tiny_overrides(), *quicker, "training.views=2"])
    table = pd.read_csv("results/ablation/leaderboard.csv")
    assert (len(table), table["delta"].count()) == (8, 7)
    assert r"\checkmark" in Path("ablation.tex").read_text()

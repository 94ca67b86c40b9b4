"""The guides "Make a paper's tables" and "Merge a co-author's runs", on made-up scores."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gcdbench.config.grid import GridSpec
from gcdbench.results.published_lists import layout_of
from made_up import ask, latex_lines, store
from support import code_blocks

GUIDE = "docs/guides/leaderboard.md"


def pretend_to_run(config, out, overrides=()):
    grid = GridSpec.load(config, overrides)
    records = []
    for spec in grid.runs():
        score = (
            (61 if spec.dataset.name == "cub" else 54) + 2 * (spec.method.name == "legogcd") + spec.seed / 2
        )
        score += ("ours" in spec.addons) * (3 + spec.seed / 4) + ("lora" in spec.addons)
        training = spec.training.model_copy(
            update={"precision": spec.training.precision.replace("auto", "bf16")}
        )
        spec = spec.model_copy(update={"training": training})
        records.append(store(out, score, split=spec.dataset.name, novel=score - 5, spec=spec))
    ask(out, records, layout=layout_of(*grid.table))


def follow(guide, cli):
    for line in "".join(code_blocks(guide, "sh")).splitlines():
        _, name, *arguments = shlex.split(line)
        if name == "grid":
            pretend_to_run(arguments[0], Path("results/paper"))
        elif name != "report":  # tests/report has that
            status, said = cli(name, *arguments)
            assert status == 0, said


@pytest.fixture
def files():
    Path("ours.py").write_text(code_blocks("docs/guides/addon.md", "python")[0])
    Path("theirs.csv").write_text(code_blocks(GUIDE, "csv")[0])
    for name, text in zip(("paper.yaml", "parts.yaml"), code_blocks(GUIDE, "yaml"), strict=True):
        Path(name).write_text(text)


def test_the_guide_gives_the_main_table_and_the_ablation_and_both_compile(files, cli):
    follow(GUIDE, cli)
    main, ablation = (latex_lines(Path(name).read_text()) for name in ("main.tex", "ablation.tex"))
    assert re.findall(r"\{c\}\{(.*?)\}", " ".join(main[0])) == ["CUB-200", "Stanford Cars", "Average"]
    assert [re.split(r"[$~]", line[0])[0] for line in main[2:]] == [
        *("GCD", "PromptCAL", "InfoSieve", "CMS"),
        *("SimGCD", r"\quad + Ours", "LegoGCD", r"\quad + Ours"),
    ]
    assert main[6][0].endswith(r"~\cite{wen2023simgcd}")
    assert [line[:3] for line in ablation[2:]] == [
        [r"$\times$", r"$\times$", "61.5"],
        [r"\checkmark", r"$\times$", "62.5"],
        [r"$\times$", r"\checkmark", "64.8"],
        [r"\checkmark", r"\checkmark", r"\textbf{65.8}"],
    ]
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex")
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}Text."
        + code_blocks(GUIDE, "latex")[0]
        + r"\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Overfull" in result.stdout) == (0, False), result.stdout


def test_a_co_authors_seeds_at_another_precision_join_the_rows(files, cli):
    pretend_to_run("paper.yaml", Path("results/paper"))
    moved = "grid.dataset=[{name: cub, root: /elsewhere/birds}, {name: cars, root: /elsewhere/cars}]"
    pretend_to_run("paper.yaml", Path("from-coauthor"), ["seeds=[3, 4]", "training.precision=float32", moved])
    follow("docs/guides/co-authors.md", cli)
    text = Path("main.tex").read_text()
    assert [line[1][:4] for line in latex_lines(text)[2:5]] == ["62.0", "65.5", "64.0"]
    assert all(part in text for part in ("over 5 seeds", "bf16 and float32"))

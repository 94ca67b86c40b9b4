"""Leaderboards as Markdown and LaTeX, and published scores beside them."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import markdown
import pytest
from bs4 import BeautifulSoup

import gcdbench
from made_up import CUB, NASTY, store, store_seeds


def written(out, name, **options):
    gcdbench.leaderboard(out, out=name, **options)
    return Path(name).read_text()


def latex_lines(text):
    return [
        [cell.strip() for cell in line.removesuffix(r"\\").split(" & ")]
        for line in text.splitlines()
        if " & " in line
    ]


@pytest.fixture
def two_datasets(out):
    for dataset, shift in (("cub", 0), ("cars", 10)):
        edit = CUB | {"dataset.name": dataset}
        recipe = edit | {"method.entropy_weight": shift}
        store_seeds(out, [50 + shift, 52 + shift], edit=recipe)
        store(out, 55 + shift / 2, ffn="consensus", edit=recipe)
        store(out, 70, method="frozen", edit=edit)
    store(out, 56, method="selex", edit=CUB)
    return out


def test_latex_has_the_papers_layout_with_the_best_of_each_protocol_in_bold(two_datasets):
    text = written(two_datasets, "table.tex")
    assert re.findall(r"\\multicolumn\{3\}\{c\}\{(.*?)\}", text) == ["Stanford Cars", "CUB", "Average"]
    lines = [[line[0], *line[1::3]] for line in latex_lines(text)[1:]]
    assert lines == [
        ["Method", "All", "All", "All"],
        ["Frozen", "70.0", "70.0", "70.0"],
        ["SelEx", "--", r"\textbf{56.0}", "--"],
        ["SimGCD", r"\textbf{61.0}{\scriptsize$\pm$1.4}", r"51.0{\scriptsize$\pm$1.4}", "56.0"],
        [r"\quad + ConGCD", "60.0", "55.0", r"\textbf{57.5}"],
    ]


def test_latex_keeps_every_row_of_a_grid_apart(out):
    for score, changes in enumerate(
        [{}, {"ffn__K": 3}, {"training__lr": 0.3}, {"split": "b"}, {"evaluator": "kmeans"}], 71
    ):
        store(out, score, ffn="consensus", **changes)
    text = written(out, "table.tex")
    assert all(f"{score}.0" in text for score in range(71, 76))
    assert "SimGCD evaluator=classifier, lr=0.05 + ConGCD K=3" in text


@pytest.fixture
def nasty(out):
    for score, name in enumerate(NASTY):
        store(out, score, edit={"method.name": name})
    return out


def test_names_stay_text_in_markdown(nasty):
    page = BeautifulSoup(markdown.markdown(written(nasty, "table.md"), extensions=["tables"]), "html.parser")
    assert [row.td.get_text() for row in page.tbody.find_all("tr")] == NASTY[::-1]
    assert not page.select("script, em, a, code")


def test_names_stay_text_in_latex(nasty):
    assert {line[0] for line in latex_lines(written(nasty, "table.tex"))[2:]} == {
        r"\textless{}script\textgreater{}x\textless{}/script\textgreater{}",
        "=cmd",
        r"a\_b\% \& \$c\$ \#\{d\} \textasciicircum{}\textasciitilde{}",
        r"\textbackslash{}input\{x\} \textbar{} {*}e{*} {[}f{]}(g) `h`",
    }


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_the_latex_compiles(nasty, two_datasets):
    written(nasty, "table.tex", published=True)
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_published_scores_stand_beside_measured_ones_and_in_no_mean_or_rank(out, cli):
    store_seeds(out, [60, 62], method="selex", edit=CUB)
    store_seeds(out, [61, 64], method="selex", ffn="consensus", edit=CUB)
    plain = list(csv.DictReader(written(out, "plain.csv").splitlines()))
    rows = list(csv.DictReader(written(out, "both.csv", published=True).splitlines()))
    assert [{name: row[name] for name in plain[0]} for row in rows if row["origin"] == "measured"] == plain
    assert [row["origin"] for row in rows] == ["measured", "published", "measured", "published", "published"]
    quoted = rows[1]
    assert (quoted["published_all"], quoted["gap"], quoted["source"]) == (
        "81.7",
        "-19.2",
        "arXiv 2508.10731 Table 1",
    )
    assert not any(quoted[name] for name in ("all", "rank", "delta", "seeds"))
    assert "predates the SelEx label-leak correction; not comparable" in quoted["note"]

    for text in (
        written(out, "t.md", published=True),
        written(out, "t.tex", published=True),
        cli("leaderboard", out, "--published")[1],
    ):
        assert all(
            part in text.lower() for part in ("published", "81.7", "-19.2", "label-leak", "2508.10731")
        )
    assert r"\textbf{81.7}" not in Path("t.tex").read_text()


def test_every_published_selex_score_says_which_side_of_the_leak_it_is_on():
    with Path(gcdbench.__file__).with_name("results").joinpath("published.csv").open() as file:
        notes = [row["note"] for row in csv.DictReader(file) if row["method"] == "selex"]
    assert notes
    assert all("label-leak" in note for note in notes)


def test_the_terminal_gives_the_interval_and_the_seeds_needed(out, cli):
    store_seeds(out, [50, 52, 51])
    store_seeds(out, [51, 54, 54], ffn="moe")
    said = cli("leaderboard", out, "--published")[1]
    assert all(
        part in said for part in ("+2.0 [-0.5, +4.5]", "0.074", "about 10 seeds", "No published score")
    )

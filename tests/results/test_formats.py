"""Leaderboards in the terminal, as Markdown and as LaTeX, and published scores beside them."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import markdown
import pytest
from bs4 import BeautifulSoup

import gcdbench
from gcdbench.results.published_lists import bundled_scores
from made_up import CUB, NASTY, addon, ask, latex_lines, plugin, store, store_seeds
from support import VARIANTS


def written(out, name, **options):
    gcdbench.leaderboard(out, out=name, **options)
    return Path(name).read_text()


@pytest.fixture
def two_datasets(out):
    for dataset, shift in (("cub", 0), ("cars", 10)):
        edit = CUB | {"dataset.name": dataset}
        recipe = edit | {"method.entropy_weight": shift}
        store_seeds(out, [50 + shift, 52 + shift], edit=recipe)
        store(out, 55 + shift / 2, ffn="consensus", ffn__init="slice", edit=recipe)
        store(out, 54, method="frozen", edit=edit)
    store(out, 56, method="selex", edit=CUB)
    return out


def test_latex_has_the_papers_layout_with_the_best_of_each_protocol_in_bold(two_datasets):
    text = written(two_datasets, "table.tex")
    assert re.findall(r"\\multicolumn\{3\}\{c\}\{(.*?)\}", text) == ["Stanford Cars", "CUB", "Average"]
    lines = [[line[0], *line[1::3]] for line in latex_lines(text)[1:]]
    assert lines == [
        ["Method", "All", "All", "All"],
        ["Frozen", "54.0", "54.0", "54.0"],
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
    assert len({line[0] for line in latex_lines(text)[2:]}) == 4  # the other split has its own columns
    assert re.search(r"SimGCD \(lr=0.05\) \+ ConGCD \(.*\$K\$=3\)", text)


@pytest.fixture
def nasty(out):
    for score, name in enumerate(NASTY):
        store(out, score, edit={"method.name": name})
    return out


def test_names_stay_text_in_markdown(nasty):
    page = BeautifulSoup(markdown.markdown(written(nasty, "table.md"), extensions=["tables"]), "html.parser")
    assert [row("td")[1].get_text() for row in page.tbody("tr")] == NASTY[::-1]
    assert not page.select("script, em, a, code")


def test_names_stay_text_in_latex(nasty):
    assert {line[0] for line in latex_lines(written(nasty, "table.tex"))[2:]} == {
        r"\textless{}script\textgreater{}x\textless{}/script\textgreater{}",
        "=cmd",
        r"a\_b\% \& \$c\$ \#\{d\} \textasciicircum{}\textasciitilde{}",
        r"\textbackslash{}input\{x\} \textbar{} {*}e{*} {[}f{]}(g) `h`",
    }


def test_control_characters_are_spelled_out_in_every_format(out, cli):
    store(out, 10, edit={"method.name": "a\x1b[2J\r\nb\u202e"})
    for text in (written(out, "t.md"), written(out, "t.tex"), cli("leaderboard", out)[1]):
        assert "x1b" in text
        assert text.replace("\n", "").isprintable()


@pytest.fixture
def with_ours(out):
    for method, base in (("simgcd", 50), ("selex", 60)):
        store_seeds(out, [base, base + 1, base + 3], method=method, edit=CUB)
        gains = [3, 4.2, 6.1] if method == "simgcd" else [1, 0, 4]
        store_seeds(out, [base + gain for gain in gains], method=method, edit=CUB | addon("ours"))
    return out


@pytest.fixture
def ablation(tmp_path):
    for score, ffn in enumerate(VARIANTS, 50):
        start = {} if ffn == "standard" else {"ffn__init": "slice"}
        store_seeds(tmp_path / "ablation", [score, score + 0.1 * len(ffn)], ffn=ffn, edit=CUB, **start)
    return tmp_path / "ablation"


def test_latex_puts_ours_under_each_method_with_its_difference_and_a_star(with_ours):
    lines = latex_lines(written(with_ours, "t.tex", differences=True, deviations=False))
    assert [[line[0], line[1], line[-1]] for line in lines[2:]] == [
        ["SelEx", "61.3", ""],
        [r"\quad + Ours", r"\textbf{61.7}", "$+0.3$"],
        ["SimGCD", "51.3", ""],
        [r"\quad + Ours", "54.4", "$+3.1$$^{*}$"],
    ]


def test_the_adapters_rate_is_named_only_where_it_tells_their_rows_apart(out):
    def names():
        return gcdbench.leaderboard(out)["name"].tolist()

    store(out, 50)
    store(out, 40, addons=["lora"], training__adapter_lr_scale=0.1)
    assert names() == ["simgcd", "simgcd + lora"]
    changes = {"addons": ["lora"], "training__adapter_lr_scale": 1.0}
    store(out, 30, **changes)
    assert names() == ["simgcd", "simgcd + lora adapter_lr_scale=0.1", "simgcd + lora adapter_lr_scale=1.0"]
    assert set(gcdbench.leaderboard(out)["baseline"].dropna()) == {"addons=none"}
    assert [line[0] for line in latex_lines(written(out, "t.tex"))[2:]] == [
        "SimGCD",
        r"\quad + LoRA (adapter lr scale=0.1)",
        r"\quad + LoRA (adapter lr scale=1.0)",
    ]


def test_latex_shows_an_ablation_as_ticks_and_crosses(ablation):
    _, head, *lines = latex_lines(written(ablation, "t.tex", ticks=True, deviations=False))
    assert [cell.split()[-1].rstrip("}") for cell in head[:4]] == [
        "MoE",
        "Dominant",
        "Contextual",
        "Scheduler",
    ]
    ticks = {"".join("x-"[cell != r"\checkmark"] for cell in line[:4]): line[4] for line in lines}
    assert ticks == {
        "----": "50.4",
        "x---": "51.1",
        "-xxx": "52.5",
        "--xx": "54.0",
        "-x-x": "55.1",
        "-xx-": r"\textbf{56.1}",
    }


def test_a_row_with_a_warning_is_marked_in_every_format_and_bold_is_still_the_best(out, cli):
    done, (partly, lost) = store_seeds(out, [50, 52]), store_seeds(out, [70, 71], ffn="moe")
    ask(out, [*done, partly], failed=[lost])
    store(out, 80, ffn="consensus", fields={"warnings": {"collapsed": "..."}})
    latex = written(out, "t.tex")
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == ["80.0", "90.0"]
    assert all(note in latex for note in ("1 of 2 seeds", "too few clusters"))
    for text in (written(out, "t.md"), cli("leaderboard", out)[1]):
        assert all(part in text for part in ("1 of 2", "missing-seeds (1 row)", "collapsed (1 row)"))


def test_every_format_states_the_defaults_that_make_a_comparison_unequal(out, cli):
    for score, method, epochs in ((50, "simgcd", 213), (60, "selex", 57)):
        record = store(out, score, method=method, training__epochs=epochs)
        spec = record.spec | {"given": ["method.name"]}
        store(out, score, method=method, training__epochs=epochs, fields={"spec": spec})
    table = gcdbench.leaderboard(out)
    assert table["name"].tolist() == ["selex balanced-ss-kmeans", "simgcd classifier"]
    assert table[["unequal", "training.epochs"]].to_numpy().tolist() == [
        ["training.epochs", n] for n in (57, 213)
    ]
    gcdbench.write_report(out, analyses=False)
    page = BeautifulSoup((out / "report.html").read_text(), "html.parser").table.get_text(" ")
    for text in (written(out, "t.md"), written(out, "t.tex"), cli("leaderboard", out)[1], page):
        assert all(part in text.lower() for part in ("epochs", "213", "57"))


def test_a_replaced_row_is_left_out_of_latex_which_says_so(out):
    for score in (90, 40):
        ask(out, [store(out, score, **plugin("mine", code=str(score)))])
    text = written(out, "t.tex")
    assert ("90.0" in text, "40.0" in text, "1 replaced row is left out" in text) == (False, True, True)
    assert "90.0" in written(out, "t.tex", include_replaced=True)


def test_every_format_names_the_split_and_its_images_and_rounds_alike(out, cli):
    store(out, 50.149, split="b", dataset__split_seed=4)  # 50.15 in the CSV
    store(out, 10)
    gcdbench.write_report(out, analyses=False)
    texts = [written(out, "t.md"), written(out, "t.tex"), cli("leaderboard", out)[1]]
    for text in (*texts, (out / "report.html").read_text()):
        assert re.search(r"split\\?[_ ]seed=4", text)
        assert "1,200 unlabelled training images" in " ".join(text.split())
        assert re.findall(r"\b50\.\d+", re.sub(r"<.*?>", " ", text))[0] == "50.1"


def test_the_terminal_fits_100_columns_and_folds_like_warnings(out, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    store_seeds(out, [50, 52], num_classes=12)
    for k in range(2, 17):
        changes = {"ffn": "consensus-no-contextual", "ffn__K": k, "ffn__eta": 1 / k, "num_classes": 12}
        store_seeds(out, [k, 2 * k], fields={"warnings": {"collapsed": "..."}}, **changes)
    said = cli("leaderboard", out)[1]
    assert max(map(len, said.splitlines())) <= 100
    assert (said.count("collapsed"), "collapsed (15 rows)" in said) == (1, True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_the_latex_compiles_in_one_of_two_columns_with_no_overfull_box(
    nasty, two_datasets, with_ours, ablation
):
    written(nasty, "wide.tex", published=True, differences=True)
    written(ablation, "ticks.tex", ticks=True, differences=True)
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
        + "".join(rf"\begin{{table}}\centering\input{{{name}}}\end{{table}}" for name in ("wide", "ticks"))
        + r"Text.\end{document}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, text=True
    )
    assert (result.returncode, "Overfull" in result.stdout) == (0, False), result.stdout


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


def test_a_row_with_a_papers_recipe_has_ours_theirs_and_the_gap_in_every_format(out, cli):
    spec = store(out, 58, edit=CUB).spec | {"recipe": "paper"}
    store(out, 58, edit=CUB, fields={"spec": spec})
    (row,) = gcdbench.leaderboard(out).to_dict("records")
    assert (row["all"], row["published_all"], row["gap"]) == (58, 60.3, -2.3)
    for text in (written(out, "t.md"), written(out, "t.tex"), cli("leaderboard", out)[1]):
        assert all(part in text for part in ("58.0", "60.3", "-2.3"))
    assert gcdbench.leaderboard(out, published=True)["all"].count() == 1


def test_every_published_selex_score_says_which_side_of_the_leak_it_is_on():
    scores = [score for score in bundled_scores() if score.method.endswith("selex")]
    assert scores
    assert all("label-leak" in score.note for score in scores)
    assert all(("training" in score.leak) != ("after the label-leak" in score.note) for score in scores)


def test_a_published_score_names_each_setting_that_differs_and_how_its_epoch_was_chosen(out):
    recipe = {"method.entropy_weight": 1.0, "method.hidden_width": 2048}
    store_seeds(out, [60], evaluator="kmeans", edit=CUB | recipe | addon("eagc", neck=False))
    _, quoted = csv.DictReader(written(out, "both.csv", published=True).splitlines())
    assert (quoted["addons"], quoted["source"]) == ("eagc", "HaiyangZheng/EAGC README 87af6ff")
    for part in (
        "keeps the epoch that is best on the scored images' hidden labels",
        "training.epochs (2, not 200)",
        "backbone.trained_blocks (2, not 1)",
        "evaluator (kmeans, not classifier)",
        "addons.eagc.neck (False, not True)",
    ):
        assert part in quoted["note"]
    assert "entropy_weight" not in quoted["note"]


def test_the_terminal_gives_the_interval_and_the_seeds_needed(out, cli):
    store_seeds(out, [50, 52, 51])
    store_seeds(out, [51, 54, 54], ffn="moe")
    said = cli("leaderboard", out, "--published")[1]
    assert all(
        part in said for part in ("+2.0 [-0.5, +4.5]", "0.074", "about 10 seeds", "No published score")
    )

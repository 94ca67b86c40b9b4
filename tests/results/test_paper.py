"""The table of a paper: which lines it has, where each score comes from, and what it says about them."""

import re
from pathlib import Path

import pytest
import yaml

import gcdbench
from gcdbench import InputError
from gcdbench.results.published_lists import read_published
from made_up import CUB, NASTY, addon, chosen, plugin, store, store_seeds
from support import tiny_config

STANDARD = CUB | {"dataset.images_per_class": None}
HEADER = "method,backbone,dataset,all,known,novel,source,cite\n"


def paper(*folders, published=True, config=None, **options):
    return gcdbench.leaderboard(*folders, published=published, config=config, **options).attrs["paper"]


def lines_of(table, block=0):
    return {line[0].text: line for line in list(table.blocks.values())[block]}


def notes_of(table, cell):
    return " ".join(dict(table.notes)[mark] for mark in cell.marks)


@pytest.fixture
def measured(out):
    for dataset in ("cub", "cars"):
        for method in ("simgcd", "gcd", "legogcd"):
            store_seeds(
                out, [40, 42], method=method, split=dataset, edit=STANDARD | {"dataset.name": dataset}
            )
    return out


def test_each_method_has_one_line_with_our_score_or_else_one_published_one(measured):
    table = paper(measured)
    (block,), lines = table.blocks.values(), lines_of(table)
    assert len(block) == len(lines)
    assert [cell.text for cell in lines["PromptCAL"][1::3]] == ["50.2", "62.9", "56.5"]
    assert (lines["SimGCD"][4].text, lines["SimGCD"][0].marks) == ("41.0", ())
    assert (lines["SelEx"][4].text, "leaks" in notes_of(table, lines["SelEx"][0])) == ("71.7", False)
    assert all(part in notes_of(table, lines["Hyp-SelEx"][0]) for part in ("2504.06120", "leaks", "epoch"))
    assert [name for name, line in lines.items() if line[4].is_bold] == ["Hyp-SelEx"]
    assert all(part in " ".join(table.plain_notes()) for part in ("epochs=2", "precision=float32", "views"))


def test_every_format_has_the_quoted_methods(measured, cli):
    gcdbench.write_report(measured, analyses=False, published=True)
    texts = [cli("leaderboard", measured, "--published", "--out", name)[1] for name in ("t.md", "t.tex")]
    texts += [Path(name).read_text() for name in ("t.md", "t.tex", measured / "report.html")]
    assert all(re.search(r"InfoSieve.*55\.7.*69\.4", text) for text in texts)


@pytest.mark.parametrize(
    "changes",
    [
        {"edit": STANDARD | {"dataset.max_classes": 50}},
        {"edit": STANDARD, "num_classes": 12},
        {
            "edit": STANDARD | {"backbone.weights": "mine.safetensors"},
            "fields": {"fingerprints": {"data": "d", "split": "a", "weights": "w"}},
        },
    ],
)
def test_published_scores_of_another_task_or_other_weights_get_their_own_block(changes, out):
    store(out, 90, **changes)
    table = paper(out)
    assert (list(lines_of(table)), lines_of(table, 1)["SimGCD"][1].text) == (["SimGCD"], "60.3")


def test_the_user_can_prefer_a_source_or_quote_a_method_that_was_measured(measured):
    rows = {"SelEx": "selex", "Theirs": {"method": "simgcd", "source": "re-run"}, "Ours": "simgcd"}
    table = paper(measured, config={"table": {"rows": rows, "datasets": ["cub"], "sources": ["2508.10731"]}})
    lines = lines_of(table)
    assert [(name, line[1].text) for name, line in lines.items()] == [
        ("SelEx", "78.7"),
        ("Theirs", "61.5"),
        ("Ours", "41.0"),
    ]
    assert "leaks" in notes_of(table, lines["SelEx"][0])


def test_a_users_list_adds_methods_wins_over_the_bundled_one_and_has_its_citations(measured):
    Path("theirs.csv").write_text(
        f"{HEADER}New & Co,DINO ViT-B/16,Stanford Cars,70,71,69,,new_2026\nselex,dino-vitb16,CUB,1.5,2,1,S,\n"
        "SimGCD,,,,,,,wen2023\nX,dino-vitb16,birds,5,5,5,,\n"
    )
    table = paper(measured, config={"published": "theirs.csv"}, out="t.tex")
    lines = lines_of(table)
    assert (lines["New & Co"][1].text, lines["SelEx"][4].text) == ("70.0", "1.5")
    assert (notes_of(table, lines["SelEx"][4]), "birds" in " ".join(table.plain_notes())) == ("S.", True)
    assert re.findall(r"\\cite\{(.*?)\}", Path("t.tex").read_text()) == ["new_2026", "wen2023"]
    with pytest.raises(InputError, match="overwritten"):
        paper(measured, config={"published": "theirs.csv"}, out="theirs.csv")


def test_a_list_is_read_as_a_spreadsheet_saves_it():
    Path("plain.csv").write_text(HEADER + "Ça,dino-vitb16,cub,70.5,71,,Müller,\n")
    saved = "My list\r\nMethod;Backbone;Dataset;All;Old;New;Source\r\n"
    saved += "Ça;dino-vitb16;cub;70,5 ± 0,3;71%;-;Müller\r\n"
    Path("saved.csv").write_bytes(saved.encode("utf-8-sig"))
    assert read_published(Path("saved.csv")) == read_published(Path("plain.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method,all\nX,70", "needs the columns"),
        (HEADER + "X,b,cub,0.7,0.8,0.6,,", "line 2: 0.7 looks like a fraction"),
        (HEADER + "X,b,cub,70,high,60,,", "line 2: known is 'high'"),
        (HEADER + "X,b,cub,705,70,60,,", "line 2: all is '705'"),
        (HEADER + "X,,cub,70,80,60,,", "line 2: backbone is empty"),
        (HEADER + r"X,b,cub,70,80,60,,a}\input{b", "not a citation key"),
    ],
)
def test_a_list_that_cannot_be_trusted_is_refused(text, message):
    Path("theirs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_published(Path("theirs.csv"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": {"row": ["gcd"]}}, "line .*Did you mean 'rows'"),
        ({"table": {"rows": {"A": {"metod": "gcd"}}}}, "Did you mean 'method'"),
        ({"table": {"sources": ["nobody"]}}, "no source has"),
        ({"published": ["absent.csv"]}, "not a file"),
    ],
)
def test_a_wrong_table_is_refused_before_any_work(changes, message, out):
    Path("c.yaml").write_text(yaml.safe_dump(tiny_config() | changes))
    with pytest.raises(InputError, match=message):
        gcdbench.run("c.yaml", out)
    assert not list(out.glob("runs/*"))


def test_a_folder_keeps_its_configs_table_and_a_copy_of_its_list(out):
    def score():
        return lines_of(paper(out), 1)["Rival"][1].text

    Path("theirs.csv").write_text(HEADER + "X,other,digits,70,71,69,,\n")
    table = {"rows": {"k-means v1.0": "frozen", "Rival": "x"}}
    gcdbench.run(tiny_config(method="frozen") | {"table": table, "published": ["theirs.csv"]}, out)
    assert (list(lines_of(paper(out))), score()) == (["k-means v1.0"], "70.0")
    Path("theirs.csv").write_text(HEADER + "X,other,digits,75,71,69,,\n")
    assert score() == "75.0"
    Path("theirs.csv").unlink()
    assert score() == "70.0"


def test_chosen_rows_keep_their_order_and_names_and_hide_no_unequal_setting(out):
    store(out, 50, training__epochs=7)
    store(out, 60, training__epochs=9)
    for weight in (1, 2):
        store(out, 70 + weight, training__epochs=7, edit=addon("ours", weight=weight))
    store(out, 99, method="gcd")
    rows = {NASTY[2]: {"training.epochs": 9}, "B": {"training.epochs": 7}, "B + C": {"addons": ["ours"]}}
    table = paper(out, published=False, config={"table": {"rows": rows | {"Typo": "simgdc"}}})
    lines = lines_of(table)
    assert list(lines) == [NASTY[2], "B", "+ C (ours weight=1)", "+ C (ours weight=2)"]
    assert [notes_of(table, lines[name][0]) for name in (NASTY[2], "B")] == ["Epochs=9.", "Epochs=7."]
    assert "Typo" in " ".join(table.plain_notes())


def test_two_rows_never_share_a_name(out):
    store(out, 10)
    store(out, 20, edit=addon("ours"))
    store(out, 30, **plugin("simgcd-ours", "simgcd"))
    store(out, 40, edit={"method.name": "other"}, fields={"spec": titled(out, "other", "SimGCD")})
    (block,) = paper(out).blocks.values()
    assert sorted(line[1].text for line in block) == ["10.0", "20.0", "30.0", "40.0"]
    assert len({line[0].text for line in block}) == 4


def titled(out, name, title):
    return store(out, 0, edit={"method.name": name}).spec | {"titles": {f"method {name}": title}}


def test_a_switch_that_is_on_by_default_is_ticked(out):
    edit = addon("ours", memory=True)
    spec = store(out, 60, edit=edit).spec
    store(out, 60, edit=edit, fields={"spec": spec | {"given": ["addons"]}})
    store(out, 50, edit=addon("ours", memory=False))
    table = paper(out, published=False, ticks=True)
    (block,) = table.blocks.values()
    assert table.lead == ["Ours", "memory"]
    assert {line[2].text: line[1].text == line[0].text for line in block} == {"60.0": True, "50.0": False}


def test_seeds_at_two_precisions_are_one_row_on_request_and_a_seed_counts_once(tmp_path, cli):
    for folder, precision, scores in (("a", "float32", [50, 52]), ("b", "bf16", [None, 90, 54])):
        store_seeds(tmp_path / folder, scores, training__precision=precision)
    store_seeds(tmp_path / "b", [51, 54, 57], ffn="moe", training__precision="bf16")
    folders = tmp_path / "a", tmp_path / "b"
    assert "--pool training.precision" in cli("leaderboard", *folders)[1]
    table = gcdbench.leaderboard(*folders, pool=["training.precision"])
    assert table[["seeds", "all", "warnings"]].to_numpy().tolist() == [
        [3, 54, ""],
        [3, 52, "mixed-precision"],
    ]
    assert (table["delta"][0], table["unit"][0], table["unequal"][0]) == (2, "seed", "training.precision")


def test_a_difference_over_fewer_seeds_than_the_means_says_so(out, cli):
    store_seeds(out, [50, 52, 90])
    store_seeds(out, [51, 54], ffn="moe", ffn__init="slice")
    table = paper(out, published=False, differences=True)
    assert "only the seeds" in notes_of(table, lines_of(table)["+ MoE"][4])
    assert "only the seeds" in " ".join(cli("leaderboard", out)[1].split())


def test_the_header_names_select_only_if_every_row_used_it(out, cli):
    store(out, 50, edit=chosen("training.lr"))
    assert "select validation" in cli("leaderboard", out)[1]
    store(out, 60, method="gcd")
    assert "select validation" not in cli("leaderboard", out)[1]

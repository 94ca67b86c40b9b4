"""The datasets `folder` and, for CSV files, `table`."""

import os
import unicodedata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gcdbench
from gcdbench import InputError
from gcdbench.data.split import load_split
from support import build, tiny_config
from trees import encoded, litter, noise, write

ROWS = [
    ("img/a 1.png", "007"),
    ("img/é.png", "NA"),
    ("img/c.png", "=1+1"),
    ("img/d.png", "café, noir"),
    ("img/e.png", ""),
]
CLEAN = 'path,label\nimg/a 1.png,007\nimg/é.png,NA\nimg/c.png,=1+1\nimg/d.png,"café, noir"\nimg/e.png,\n'
SEMICOLONS = CLEAN.replace(",", ";").replace('"café; noir"', "café, noir")


def put(*names):
    for seed, name in enumerate(names):
        write(name, encoded(noise(seed)))


def rows_of(kind, root):
    found = build("dataset", kind, root=root).listing()
    assert all(picture.source.is_file() for picture in found.pictures)
    return [
        (each.name, found.class_names.get(n, ""))
        for each, n in zip(found.pictures, found.classes, strict=True)
    ]


@pytest.fixture
def table():
    put(*(f"set/{path}" for path, _ in ROWS))
    return lambda content: rows_of("table", write("set/t.csv", content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        SEMICOLONS,
        f"sep=;\n{SEMICOLONS}",
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", " | "),
        CLEAN.replace("path,label", " PATH , Label"),
        CLEAN.replace("path,label", "File name,Class"),
        CLEAN.replace("\n", "\n\n,\n"),
        f"Birds, 2026\n\n{CLEAN}# exported\n",
        "".join(f",{line},\n" for line in CLEAN.splitlines()),
        CLEAN + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace(" noir", "\xa0noir\0"),
        CLEAN.replace("img/", ".\\IMG\\"),
        CLEAN.replace("img/", "C:\\Users\\me\\set\\img\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("=1+1", "'=1+1"),
        CLEAN.replace("e.png,", "e.png"),
        CLEAN.replace("e.png,", "e.png,Unlabeled"),
    ],
    ids=lambda content: ascii(content[:24]),
)
def test_a_table_in_any_form_gives_the_clean_files_result(content, table):
    assert table(content) == ROWS


def test_paths_may_be_absolute_or_start_at_the_current_folder(table, tmp_path):
    assert table(CLEAN.replace("img/", f"{tmp_path}/set/img/")) == ROWS
    assert table(CLEAN.replace("img/", "set/img/")) == [(f"set/{path}", label) for path, label in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty. Give it the header `path,label`"),
        (CLEAN.partition("\n")[2], "in its header: 'img/a 1.png', '007'.*add the line `path,label`"),
        ("path,label\n", "lists no image"),
        ("file,image,label\n", "line 1: the path could be in 'file' or 'image'"),
        (CLEAN.replace('"', ""), "line 5: 3 cells under 2 headings"),
        (CLEAN.replace('noir"', "noir"), "line 5: the label runs over several lines"),
        (CLEAN + ",cat\n", "line 7: expected one path"),
        (CLEAN + "img\\c.png,cat\n", "lines 4 and 7: .* has the labels '=1\\+1' and 'cat'"),
        (CLEAN.replace("007", "na"), "line 3: the classes 'na' and 'NA' differ only in case"),
        (CLEAN.replace("NA", "b").replace("e.png,", "e.png,-1"), "line 6: '-1' may be a class"),
    ],
    ids=lambda text: text[:20],
)
def test_an_ambiguous_table_is_explained(content, message, table):
    with pytest.raises(InputError, match=message):
        table(content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.binary(max_size=40) | st.text(',;"\n\r\\/~.\0 é:C', max_size=30).map(str.encode),
    st.integers(0, len(CLEAN)),
)
def test_no_damage_to_a_table_gives_a_traceback(table, damage, place):
    content = CLEAN.encode()
    try:
        split = load_split(
            build("dataset", "table", root=write("set/t.csv", content[:place] + damage + content[place:]))
        )
    except InputError:
        return
    assert 0 < len(split.visible.images) <= len(ROWS)


@pytest.mark.parametrize("unlabelled", ["unlabelled", "Unlabeled", "UNLABELLED"])
def test_a_folder_gives_its_own_split_and_no_truth(unlabelled):
    expected = [("007/a b.JPG", "007"), (f"{unlabelled}/day 1/x.png", ""), ("é/no suffix", "é")]
    put(*(f"d/{name}" for name, _ in expected))
    write("d/007/notes.txt", "no image")
    Path("d/empty").mkdir()
    litter("d")
    Path("d/é/circle").symlink_to(Path("d/é").absolute())
    assert rows_of("folder", "d") == expected
    split = load_split(build("dataset", "folder", root="d"))
    assert (split.truth, split.visible.num_classes, split.known_names) == (None, None, ["007", "é"])
    assert sorted(split.visible.labels) == [-1, 0, 1]


def test_a_wrapper_folder_is_looked_through():
    put("d/labelled/cat/1.png", "d/labelled/dog/1.png", "d/unlabelled/1.png")
    assert [label for _, label in rows_of("folder", ".")] == ["cat", "dog", ""]


def test_a_name_that_is_no_text_is_escaped():
    put(os.fsdecode(b"d/caf\xe9/1.png"), "d/dog/1.png")
    assert rows_of("folder", "d")[0] == ("caf\\xe9/1.png", "caf\\xe9")


def test_without_unlabelled_images_the_split_is_drawn():
    put(*(f"d/{name}/{n}.png" for name in "abcd" for n in range(4)))
    split = load_split(build("dataset", "folder", root="d"))
    assert (split.known_names, split.visible.num_classes, (split.visible.labels >= 0).sum()) == (
        ["a", "b"],
        4,
        4,
    )


@pytest.mark.parametrize(
    ("files", "params", "message"),
    [
        (["a/1.png", "1.png"], {}, "images in no class folder, such as 1.png"),
        (["unlabelled/1.png"], {}, "holds no labelled image"),
        (["a/1.png", "unlabelled/.hidden.png"], {}, "unlabelled holds no image"),
        (["train/a/1.png", "test/a/1.png"], {}, "parts of a dataset, not classes: test, train"),
        (["a/1.png", "unlabelled/1.png"], {"split_seed": 1}, "dataset.split_seed: .*none is drawn"),
    ],
)
def test_a_wrong_folder_is_explained(files, params, message):
    put(*files)
    with pytest.raises(InputError, match=message):
        load_split(build("dataset", "folder", root=".", **params))


def test_a_grid_invents_no_score_where_there_is_no_truth(cli, out):
    put(*(f"d/{name}/{n}.png" for name in ("a", "b", "unlabelled") for n in range(6)))
    config = tiny_config(dataset="folder", dataset__root="d", training__eval_every=1)
    with pytest.raises(InputError, match=r"num_classes: .*no count is given"):
        gcdbench.plan(config, out)
    outcome = gcdbench.run(config | {"num_classes": 3}, out)
    (record,) = outcome.records
    assert (record.scores, record.metrics, record.class_count.error) == (None, {}, None)
    assert "all" not in record.history[-1]
    assert outcome.leaderboard[["all", "known", "novel", "class_count_error"]].isna().all(axis=None)
    assert cli("leaderboard", out)[0] == 0

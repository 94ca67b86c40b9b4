"""The datasets `folder` and `table`, on users' own files."""

import json
import os
import unicodedata
from pathlib import Path

import openpyxl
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
    ("img/é.png", "Owl"),
    ("img/c.png", "=1+1"),
    ("img/d.png", "café, noir"),
    ("img/e.png", ""),
]
CLEAN = 'path,label\nimg/a 1.png,007\nimg/é.png,Owl\nimg/c.png,=1+1\nimg/d.png,"café, noir"\nimg/e.png,\n'
SEMICOLONS = CLEAN.replace(",", ";").replace('"café; noir"', "café, noir")


def put(*names):
    for seed, name in enumerate(names):
        write(name, encoded(noise(seed)))


def rows_of(kind, root, **params):
    found = build("dataset", kind, root=root, **params).listing()
    assert all(picture.source.is_file() for picture in found.pictures)
    return [
        (each.name, found.class_names.get(n, ""))
        for each, n in zip(found.pictures, found.classes, strict=True)
    ]


@pytest.fixture
def table():
    put(*(f"set/{path}" for path, _ in ROWS))
    return lambda content, name="t.csv", **params: rows_of("table", write(f"set/{name}", content), **params)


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
        CLEAN.replace("img/", ""),
        CLEAN.replace("img/", "").replace(".png", "").replace("path", "id"),
        CLEAN.replace("img/", "/mnt/server/project/img/"),
        CLEAN + "img/../img/c.png,=1+1\n",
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
        (CLEAN.partition("\n")[2], "plain list with no header.*`path,label`"),
        ("path,label\n", "lists no image"),
        ("file,image,label\n", "line 1: the path could be in 'file' or 'image'"),
        (CLEAN.replace('"', ""), "line 5: 3 cells under 2 headings"),
        (CLEAN.replace('noir"', "noir"), "cannot be read as CSV .* Check its quotes"),
        (CLEAN + ",cat\n", "line 7: expected one path"),
        (CLEAN + "img\\c.png,cat\n", "lines 4 and 7: .* has the labels '=1\\+1' and 'cat'"),
        (CLEAN + "img/../img/c.png,cat\n", "lines 4 and 7: .* has the labels"),
        (CLEAN.replace("path,label", "photo,bird"), "'photo', 'bird'. Set dataset.path_column and"),
        (CLEAN.replace(".png", ".gif"), "None of the images .* Set dataset.image_folder"),
        (CLEAN.replace("007", "owl"), "line 3: the classes 'owl' and 'Owl' differ only in case"),
        (CLEAN.replace("e.png,", "e.png,-1"), "line 6: '-1' may be a class"),
    ],
    ids=lambda text: text[:20],
)
def test_an_ambiguous_table_is_explained(content, message, table):
    with pytest.raises(InputError, match=message):
        table(content)


@pytest.mark.parametrize("end", ["\r\n", "\r", "\n\0\0"], ids=repr)
def test_json_lines_may_have_carriage_returns_and_be_padded_with_nul(end, table):
    lines = (json.dumps({"path": f"{path}\0", "label": label}) + end for path, label in ROWS)
    assert table("".join(lines), "t.jsonl") == ROWS


def test_json_lines_give_the_same_result(table):
    lines = [json.dumps({"file_name": path, "label": label or None, "size": [1, 2]}) for path, label in ROWS]
    assert table("\n".join(lines), "t.jsonl") == ROWS
    with pytest.raises(InputError, match="Put one object on each line"):
        table(f"{lines[0]}\n[", "t.jsonl")
    with pytest.raises(InputError, match="lists several classes"):
        table(json.dumps({"path": "img/c.png", "label": ["a", "b"]}), "t.jsonl")


def test_a_workbook_is_read_from_its_sheet_of_labels_with_numbers_and_merged_cells(table):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("labels")
    for row in [["My birds"], ["File", "Class"], *zip(dict(ROWS), [7.0, "wren", None, 7, None], strict=True)]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.save("set/t.xlsx")
    assert [label for _, label in rows_of("table", "set/t.xlsx")] == ["7", "wren", "wren", "7", ""]
    sheet["XFD100000"] = " "
    book.save("set/t.xlsx")
    with pytest.raises(InputError, match="over the limit of 10,000,000 cells"):
        rows_of("table", "set/t.xlsx")
    with pytest.raises(InputError, match="cannot be read as an Excel workbook"):
        table(CLEAN, "t.xlsx")


def test_the_columns_and_the_image_folder_can_be_named(table):
    content = CLEAN.replace("path,label", "photo,bird").replace("img/", "")
    found = table(content, "far/t.csv", path_column="photo", label_column="Bird", image_folder="set/img")
    assert found == [(path.removeprefix("img/"), label) for path, label in ROWS]


def test_a_bare_name_that_fits_two_files_is_refused(table):
    put("set/other/c.png")
    with pytest.raises(InputError, match=r"(?s)'c.png' could be any of these.*img/c.png.*other/c.png"):
        table(CLEAN.replace("img/", ""))


def test_one_hot_columns_are_named_and_then_read(table):
    content = "filename, a, b, Unlabeled\nimg/c.png, 1, 0, 0\nimg/d.png, 0, 1, 0\nimg/e.png, 0, 0, 1\n"
    with pytest.raises(InputError, match=r'one-hot.*dataset.label_column to \["a", "b", "Unlabeled"\]'):
        table(content)
    assert [label for _, label in table(content, label_column=["a", "b", "Unlabeled"])] == ["a", "b", ""]
    with pytest.raises(InputError, match=r"line 2: .* at most one 1"):
        table(content.replace("1, 0, 0", "1, 1, 0"), label_column=["a", "b"])


def sixteen_rows(names):
    put(*(f"set/img/photo_{row:04d}.png" for row in range(16)))
    return "path,label\r\n" + "".join(f"img/photo_{row:04d}.png,{names[row % 2]}\r\n" for row in range(16))


@pytest.mark.parametrize(
    "names", [("Möwe", "Bär"), ("mésange", "œuf"), ("coração", "limão"), ("ñandú", "owl")], ids=ascii
)
def test_excels_western_csv_is_read_without_a_setting(names, table):
    assert [label for _, label in table(sixteen_rows(names).encode("cp1252"))] == [*names] * 8


@pytest.mark.parametrize(
    ("encoding", "name"), [("gbk", "圆形"), ("cp1251", "круг"), ("shift_jis", "すずめ"), ("euc_kr", "고양이")]
)
def test_another_encoding_is_refused_until_it_is_named(encoding, name, table):
    content = sixteen_rows([name, ""]).encode(encoding)
    with pytest.raises(InputError, match=r"dataset\.encoding"):
        table(content)
    assert table(content, encoding=encoding)[0][1] == table(content.decode(encoding))[0][1] == name
    with pytest.raises(InputError, match="is not in utf-8"):
        table(content, encoding="utf-8")


@pytest.mark.parametrize("marker", ["NA", "#N/A", "nan", "NULL", "None", "-1", "-1.0", "?", "-", "unknown"])
def test_a_possible_marker_of_no_label_never_becomes_a_class_silently(marker, table):
    content = f"path,label\nimg/c.png,a\nimg/d.png,{marker}\n"
    with pytest.raises(
        InputError, match=r"line 3: .* may be a class, or mean no label. Set dataset\.unlabelled"
    ):
        table(content)
    assert table(content, unlabelled=[-1 if marker.startswith("-1") else marker])[1][1] == ""
    assert table(content, unlabelled=[])[1][1] == marker.removesuffix(".0")
    with pytest.raises(InputError, match="may be a class"):
        table(f"{content}img/e.png,\n")


def test_a_list_of_missing_images_is_capped(table):
    write("set/t.csv", CLEAN + "".join(f"img/{number}.png,\n" for number in range(500)))
    with pytest.raises(InputError, match="500 images cannot be read") as caught:
        load_split(build("dataset", "table", root="set/t.csv"))
    assert len(str(caught.value).splitlines()) == 22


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


@pytest.mark.parametrize(
    "unlabelled", ["unlabelled", "Unlabeled", "UNLABELLED", "unlabelled_images", "Untagged", "no_label"]
)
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


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("seg_train", "seg_pred"), ("Training Set", "testImages")]
)
def test_class_folders_in_a_training_part_go_with_a_flat_test_part(train, test):
    put(f"d/{train}/cat/1.png", f"d/{train}/dog/1.png", f"d/{test}/1.png")
    assert [label for _, label in rows_of("folder", "d")] == ["cat", "dog", ""]


def test_classes_may_have_the_words_of_parts_in_their_names():
    names = ["bus", "test_tube", "train"]
    put(*(f"d/{name}/1.png" for name in names))
    assert [label for _, label in rows_of("folder", "d")] == names
    put("e/seg_test/a/1.png", "e/seg_train/a/1.png")
    assert [label for _, label in rows_of("folder", "e", layout="classes")] == ["seg_test", "seg_train"]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_table_inside_the_folder_gives_the_labels(name):
    put("d/batch0/1.png", "d/batch0/2.png", "d/batch1/3.png", "d/batch1/unlisted.png")
    rows = [("batch0/1.png", "cat"), ("batch0/2.png", ""), ("batch1/3.png", "cat")]
    lines = [json.dumps({"file_name": path, "label": label}) for path, label in rows]
    write(f"d/{name}", "\n".join(lines if "json" in name else ["file_name,label", *map(",".join, rows)]))
    write("d/sample_submission.csv", "file_name,label\nbatch0/2.png,dog")
    assert rows_of("folder", "d") == [*rows, ("batch1/unlisted.png", "")]
    write("d/other.csv", "path,label\nbatch0/1.png,dog")
    with pytest.raises(InputError, match="give different labels"):
        rows_of("folder", "d")


def test_gcdbenchs_own_output_is_never_read_as_images_or_labels():
    put("d/a/1.png", "d/unlabelled/1.png")
    clean = rows_of("folder", "d")
    for out in ("d", "d/results/d"):
        put(f"{out}/figures/sweep.png")
        write(f"{out}/runs/{'0' * 16}/record.json", "{}")
        write(f"{out}/assignments.csv", "path,category,novel,confidence\nunlabelled/1.png,a,false,1\n")
    assert rows_of("folder", "d") == clean


def test_what_was_understood_is_said(cli, table):
    table(CLEAN)
    status, printed = cli("data", "table", "--root", "set/t.csv")
    assert status == 0
    assert "as CSV in utf-8, with the paths from 'path', the labels from 'label'." in printed
    assert "007 (1), =1+1 (1), Owl (1), café, noir (1).\n1 of 5 images have no label. No label is" in printed
    put(*(f"d/{name}/{n}.png" for name in "ab" for n in range(2)))
    assert "labels are hidden to make a benchmark: 1 of 2 classes" in cli("data", "folder", "--root", "d")[1]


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
        (["seg_train/a/1.png", "seg_test/a/1.png"], {}, "(?s)parts of a dataset.*train/<class>/"),
        (["cats_train/1.png", "cats_val/1.png"], {}, "parts of a dataset"),
        (["a/1.png", "b/1.png", "unknown/1.png"], {}, "'unknown' may be a class.*dataset.unlabelled"),
        (["Cat/1.png", "cat/1.png"], {}, "differ only in case"),
        (["a/1.png", "unlabelled/1.png"], {"imbalance": 5}, "dataset.imbalance: .*none is drawn"),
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

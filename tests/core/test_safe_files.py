"""Output files never replace an input, and users' text stays text."""

import csv
import os
from pathlib import Path

import pandas as pd
import pytest

from gcdbench import InputError
from gcdbench.core.files import csv_text, output_file, printable, write_table


def test_every_reader_gets_control_characters_back_from_a_csv():
    names = ["robin\r", "\rwren", "a\nb", "a\r\nb", "\x1b[2J", '=1,"2"']
    write_table(Path("t.csv"), ["name", "n"], [(name, 1) for name in names])
    with Path("t.csv").open(newline="") as file:
        assert [csv_text(row["name"]) for row in csv.DictReader(file)] == names
    assert list(map(csv_text, pd.read_csv("t.csv")["name"])) == names
    assert Path("t.csv").read_bytes().startswith(b'name,n\n"robin\r",1\n')


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\r\n\u202e\udcff") == r"é\x1b[2J\r\n\u202e\udcff"
    assert printable("a\n\x07", keep="\n") == "a\n\\x07"


@pytest.mark.parametrize("name", ["t.xlsx", "t.PNG", "t.json", "t.csv.gz", "t.tsv"])
def test_an_extension_of_another_format_is_refused(name):
    with pytest.raises(InputError, match=r"cannot write a .* ends in \.csv or \.md"):
        output_file(name, "table.csv", suffixes=[".md"])


def test_an_input_is_refused_under_any_name():
    Path("data").mkdir()
    Path("data/a.csv").write_text("mine")
    Path("link.csv").symlink_to("data/a.csv")
    os.link("data/a.csv", "hard.csv")
    for name, given in (("link.csv", "data/a.csv"), ("hard.csv", "data/a.csv"), ("data/a.csv", "data")):
        with pytest.raises(InputError, match="would be overwritten"):
            output_file(name, "table.csv", inputs=[given])
    assert output_file("data/new.CSV", "table.csv", inputs=["data"]) == Path("data/new.CSV").resolve()

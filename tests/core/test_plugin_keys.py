"""What enters a plugin's hash: its code and the files that it names, but not its comments."""

import sys
import types
from pathlib import Path

import pytest

import gcdbench
from support import tiny_config

PLUGIN = """\
import torch
from gcdbench.extend import EmbeddingParams, Evaluator, Field, Location, NotInKey, register
from typing import Annotated

@register("evaluator", "mine")
class Mine(Evaluator):
    class Params(EmbeddingParams):
        step: int = Field(1, description="old words")
        table: Location = "a.txt"
        more: list[Location] = []
        log: Annotated[Location, NotInKey()] = "log.txt"

    def assign(self, rows, labels, clusters, random):
        return torch.arange(len(rows)) % int(self.params.table.read_text())
"""
DOCUMENTED = (
    PLUGIN.replace("(Evaluator):", '(Evaluator):\n    """Counts."""\n')
    .replace("random):", 'random):  # why\n        """How."""\n')
    .replace('"old words"', "'new words',\n")
)


def hashes(*overrides):
    config = tiny_config(method="frozen") | {"evaluator": "mine"}
    return [run.hash for run in gcdbench.plan(config, "out", overrides=overrides).runs]


@pytest.mark.parametrize("place", ["a file", "a notebook"])
def test_comments_and_docstrings_change_no_hash_but_code_does(place, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    found = []
    for text in (PLUGIN, DOCUMENTED, DOCUMENTED.replace("% int", "% 1 % int")):
        if place == "a file":
            Path("mine.py").write_text(text)
            gcdbench.load_plugins("mine.py")
        else:
            exec(compile(text, "<cell>", "exec"), vars(notebook))
        found += hashes()
    assert found[0] == found[1] != found[2]


def test_a_named_file_enters_the_hash_by_its_content_and_not_its_path():
    for name, text in {"mine.py": PLUGIN, "a.txt": "3", "b.txt": "5", "c/copy.txt": "3"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    gcdbench.load_plugins("mine.py")
    first, second = hashes("grid.evaluator.table=[a.txt, b.txt, c/copy.txt]")
    Path("log.txt").write_text("written by a run")
    assert hashes() == [first]
    Path("a.txt").write_text("5")
    assert hashes() == [second]

    in_a_list = hashes("evaluator.more=[c]")
    Path("c").rename("moved")
    assert hashes("evaluator.more=[moved]") == in_a_list
    Path("moved/copy.txt").write_text("4")
    assert hashes("evaluator.more=[moved]") != in_a_list

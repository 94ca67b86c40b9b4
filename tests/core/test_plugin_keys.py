"""What enters a plugin's hash: its code and the files that it names, but not its comments."""

import json
import sys
import types
from pathlib import Path

import pytest

import gcdbench
from gcdbench.core import registry
from gcdbench.grid.plugin_digests import use_stored_plugin_digests
from gcdbench.store.records import OutputFolder, PlanRecord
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


def test_a_folder_keeps_the_digest_that_the_first_release_gave_a_plugin(out):
    def digest(text):
        Path("mine.py").write_text(text)
        gcdbench.load_plugins("mine.py")
        use_stored_plugin_digests(out)
        return registry.code_digest("augmentation", "mine")

    released = "302b7d7feb66d76a"  # computed by gcdbench 0.1.0
    text = (
        "from gcdbench.extend import Crop, register\n@register('augmentation', 'mine')\nclass A(Crop): ...\n"
    )
    assert digest(text) != released
    PlanRecord(runs=[], plugins={"augmentation mine": released}).write(OutputFolder(out).plan("old"))
    assert [digest(text), digest(text + "# a comment")] == [released, released]
    assert digest(text + "EDITED = True") != released
    assert "format" in json.loads((out / "plugin-digests.json").read_text())

"""Registering from outside, and never reusing what older code made."""

import importlib
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import gcdbench
from gcdbench import InputError, PluginWarning
from gcdbench.core import registry
from gcdbench.core.plugins.state import state
from gcdbench.extend import FFN, Evaluator, Method, SimGCD
from support import tiny_config

METHOD = '''\
from gcdbench.extend import Field, SimGCD, Term, register
{imports}

@register("method", "{name}")
class Mine(SimGCD):
    """Adds a penalty."""

    class Params(SimGCD.Params):
        penalty: float = Field(0.5, ge=0, description="of the features' size")

    def loss(self, encoded, batch):
        {inside}
        size = encoded.features.square().mean() * {factor}
        return super().loss(encoded, batch) | {{"size": Term(self.params.penalty, size)}}
'''


def source(name="mine", factor=1, imports="", inside="pass"):
    return METHOD.format(name=name, factor=factor, imports=imports, inside=inside)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def config(**more):
    return tiny_config(training__epochs=1) | {"grid": {"method": ["simgcd", "mine"]}} | more


def done(plan):
    return {run.spec.method.name: run.done for run in plan.runs}


@pytest.mark.parametrize(
    "plugin", ["mine.py", "my-method.py", "random.py", "in a/földer/x.py", "mine", "lab.mine"]
)
def test_a_file_or_a_module_is_found_beside_its_config(plugin, cli):
    write(Path("study", plugin if plugin.endswith(".py") else plugin.replace(".", "/") + ".py"), source())
    write("study/grid.yaml", json.dumps(config(plugins=[plugin])))
    status, said = cli("run", "study/grid.yaml")
    assert status == 0, said
    assert set(gcdbench.leaderboard("results/grid")["method"]) == {"simgcd", "mine"}
    assert sys.modules["random"].randint(1, 1) == 1


def test_its_parameters_are_listed_validated_and_axes(cli, out):
    write("mine.py", source())
    assert re.search(
        r"mine: Adds a penalty\.(?s:.*)penalty = 0\.5 +of the features' size",
        cli("list", "method", "--plugin", "mine.py")[1],
    )
    with pytest.raises(InputError, match=r"method\.penalty: -1 is too small"):
        gcdbench.plan(config(), out, overrides=["method.penalty=-1"])
    table = gcdbench.run(config(), out, overrides=["grid.method.penalty=[0, 2]"]).leaderboard
    assert sorted(table["method.penalty"], key=str) == [0, 2, None]


def test_parameters_may_be_tuples_lists_enums_and_paths(out):
    fields = "\n        ".join(
        [
            "pair: tuple[int, float] = (1, 2.0)",
            "many: list[int] = [1]",
            "side: Side = Side.A",
            "file: Path | None = None",
        ]
    )
    imports = "import enum\nfrom pathlib import Path\nclass Side(enum.Enum):\n    A = 'a'\n    B = 'b'"
    write("mine.py", source(imports=imports).replace("penalty: float", f"{fields}\n        penalty: float"))
    settings = [
        "method=mine",
        "method.side=b",
        "method.file=w.npy",
        "method.many=[2, 3]",
        "grid.method.pair=[[1, 1], [2, 2]]",
    ]
    outcome = gcdbench.run(config(), out, plugins="mine.py", overrides=settings)
    assert [each.spec["method"]["pair"] for each in outcome.records] == [[1, 1], [2, 2]]
    assert outcome.records[0].spec["method"]["file"] == str(Path("w.npy").resolve())
    with pytest.raises(InputError, match=r"method\.side: .*'a' or 'b'"):
        gcdbench.plan(config(), out, overrides=["method.side=c"])
    gcdbench.config_schema()


def test_an_edit_repeats_its_runs_alone_and_the_versions_stay_apart(out):
    write("mine.py", source(factor=1))
    stamp = Path("mine.py").stat()
    first = gcdbench.run(config(), out, plugins="mine.py").records[1]
    write("mine.py", source(factor=9))
    os.utime("mine.py", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # which would fool cached bytecode
    assert done(gcdbench.plan(config(), out)) == {"simgcd": True, "mine": False}

    outcome = gcdbench.run(config(seeds=[0, 1]), out)
    assert outcome.records[2].history[0]["size"] > 5 * first.history[0]["size"]
    rows = outcome.leaderboard.query("method == 'mine'").set_index("method.code")
    assert sorted(zip(rows["seeds"], rows["warnings"].str.contains("old-code"), strict=True)) == [
        (1, True),
        (2, False),
    ]
    assert rows.loc[first.code["method mine"], "seeds"] == 1
    with pytest.warns(PluginWarning, match="has changed since this run"):
        gcdbench.load_model(out / "runs" / first.hash)


def test_a_moved_plugin_is_not_repeated(out):
    write("a/mine.py", source())
    gcdbench.run(config(), out, plugins="a/mine.py")
    Path("a").rename("b")
    assert all(done(gcdbench.plan(config(), out, plugins="b/mine.py")).values())


@pytest.mark.parametrize(
    ("plugin", "helper", "text"),
    [
        ("mine.py", "helper.py", source(imports="from helper import FACTOR", factor="FACTOR")),
        ("mine.py", "helper.py", source(inside="import helper", factor="helper.FACTOR")),
        ("mine.py", "tools/deep.py", source(imports="from tools import deep", factor="deep.FACTOR")),
        ("lab.mine", "lab/helper.py", source(imports="from . import helper", factor="helper.FACTOR")),
    ],
    ids=["at the top", "inside a function", "from a folder", "relative"],
)
def test_an_edit_of_a_file_that_it_imports_counts_too(plugin, helper, text, out):
    write(plugin if plugin.endswith(".py") else "lab/mine.py", text)
    sizes = []
    for factor in (0, 1):
        write(helper, f"FACTOR = {factor}")
        sizes.append(gcdbench.run(config(), out, plugins=plugin).records[1].history[0]["size"])
    assert sizes[0] == 0 < sizes[1]


def test_an_edit_of_a_views_own_augmentation_counts_too(out):
    crop = "from gcdbench.extend import Crop, register\n"
    crop += "@register('augmentation', 'own')\nclass A(Crop): ...\n"
    write(
        "mine.py",
        source().replace(
            "    class Params", "    views = {'a': None, 'b': {'name': 'own'}}\n    class Params"
        ),
    )
    hashes = set()
    for edit in ("", "EDITED = True"):
        write("own.py", crop + edit)
        plan = gcdbench.plan(config(**{"training.views": "live"}), out, plugins=["mine.py", "own.py"])
        hashes |= {plan.runs[1].training, plan.runs[1].hash}
    assert len(hashes) == 4


def test_an_imported_module_counts_as_it_is_in_memory(monkeypatch, out):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("imported.py", source())
    monkeypatch.setitem(sys.modules, "imported", None)
    del sys.modules["imported"]
    module = importlib.import_module("imported")
    write("imported.py", source(factor=22))
    gcdbench.run(config(), out)  # the old code runs, so it must be stored under the old digest
    importlib.reload(module)
    assert done(gcdbench.plan(config(), out)) == {"simgcd": True, "mine": False}


@pytest.fixture
def cell(monkeypatch):
    """Runs code as a notebook does."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    return lambda text: exec(compile(text, "<cell>", "exec"), vars(notebook))


def test_in_a_notebook_all_that_the_class_uses_counts_and_nothing_else(cell, out):
    def key():
        return gcdbench.plan(config(), out).runs[1].hash

    cell("import torch\nWEIGHTS = {'a': torch.ones(2)}\ndef factor(by=1): return by * WEIGHTS['a'].sum()")
    cell(source(factor="factor()"))
    first = key()
    cell("features = 3\n\n" + source(factor="factor()"))
    assert key() == first
    keys = {first}
    for edit in (
        "WEIGHTS['a'][0] = 2",
        "def factor(by=2): return by * WEIGHTS['a'].sum()",
        source(factor="2 * factor()"),
    ):
        cell(edit)
        keys.add(key())
    assert len(keys) == 4
    assert not gcdbench.run(config(), out).failures


@pytest.mark.slow
def test_a_scripts_class_has_one_digest_in_every_process():
    script = "LIMITS = {'a', 'b', 'c'}\n" + source(factor="len(LIMITS)")
    script += "import gcdbench.core.registry as r\nprint(r.code_of([], [('method', 'mine')])['method mine'])"
    write("script.py", script)
    runs = [
        subprocess.Popen(
            [sys.executable, "script.py"], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0].strip() for run in runs)
    assert first == second
    assert len(first) == 16


def test_a_class_that_cannot_travel_is_refused_before_ray_starts(cell, out):
    cell("import threading\nLOCK = threading.Lock()\n" + source(inside="LOCK.locked()"))
    with pytest.raises(InputError, match=r"<cell>, line 6: the method 'mine' cannot be sent"):
        gcdbench.run_grid(config(), out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef f(:\n", "line 2: SyntaxError"),
        ("\n\nimport absent_library\n", "line 3: ModuleNotFoundError: No module named 'absent_library'"),
        ("import torch\ntorch.nn.Linear()\n", "line 2: TypeError"),
        ("raise SystemExit(3)\n", "line 1: SystemExit"),
        (source("half") + "1 / 0\n", "line 15: ZeroDivisionError"),
        (source("half").replace('"method"', '"metod"'), "line 4: There is no kind of component 'metod'"),
    ],
    ids=["syntax", "import", "in a library", "exit", "after registering", "kind"],
)
def test_a_broken_plugin_names_its_file_and_line_and_leaves_the_rest(text, message, cli):
    write("broken.py", text)
    write("mine.py", source())
    write("grid.yaml", json.dumps(config(plugins=["broken.py", "mine.py"])))
    status, said = cli("grid", "grid.yaml", "--dry-run")
    assert (status, "2 runs" in said, "Traceback" in said) == (0, True, False)
    assert f"broken.py, {message}" in said
    status, said = cli("run", "grid.yaml", "--set", "method=half")
    assert status == 2
    assert re.search(r"no method 'half'.*\n.*failed to load:\n.*broken\.py, line", said)

    write("broken.py", source("half"))
    status, said = cli("grid", "grid.yaml", "--dry-run", "--set", "method=half")
    assert (status, "failed to load" in said) == (0, False)


def test_an_error_in_training_names_the_plugins_line(out):
    write("mine.py", source(inside="encoded.features.view(7, 11)"))
    outcome = gcdbench.run(config(), out, plugins="mine.py")
    assert re.match(r"RuntimeError: shape.*mine\.py, line 12", outcome.failures["mine standard"])


@pytest.mark.parametrize(
    ("files", "by"),
    [
        ({"a.py": source("simgcd")}, "gcdbench.methods.simgcd"),
        ({"a.py": source(), "b.py": source()}, "a.py, line 4"),
        ({"x/a.py": source(), "y/a.py": source()}, "a.py, line 4"),
        ({"a.py": source() + source()}, "a.py, line 4"),
    ],
    ids=["a built-in", "two files", "two files of one name", "one file"],
)
def test_a_duplicate_name_is_an_error(files, by, cli):
    for name, text in files.items():
        write(name, text)
    status, said = cli("list", *(word for name in files for word in ("--plugin", name)))
    assert status == 2
    assert re.search(rf"\.py, line \d+: the method '\w+' is already registered by .*{by}", said)


def test_a_plugin_may_import_another_that_is_listed_too():
    write("base.py", source("base"))
    write("mine.py", source(imports="import base"))
    gcdbench.load_plugins(["mine.py", "base.py", "./base.py"])
    assert {"base", "mine"} <= set(registry.names("method"))


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["min.py"], "Did you mean 'mine.py'"),
        ([3], "expected a Python file"),
        ({"a": 1}, "no Python file or module 'a'"),
        (["latin.py"], "Save it as UTF-8"),
    ],
)
def test_a_plugin_that_cannot_be_read_is_bad_input(plugins, message):
    write("mine.py", source())
    Path("latin.py").write_bytes("# é".encode("latin-1"))
    with pytest.raises(InputError, match=message):
        gcdbench.make_specs(config(plugins=plugins))


def test_what_is_no_component_of_its_kind_is_refused(register):
    class Versioned(SimGCD):
        class Params(SimGCD.Params):
            version: int = 2

    class Blockless(FFN):
        Params = Method.Params

        def forward(self, z, context):
            pass

    for kind, name, component, message in [
        ("ffn", "a", SimGCD, "must be a class that extends gcdbench.extend.FFN"),
        ("method", "a", print, "must be a class"),
        ("evaluator", "a", Evaluator, "must define assign"),
        ("ffn", "a", Blockless, "must extend gcdbench.extend.FFNParams"),
        ("method", "a", Versioned, "'version', which is reserved"),
        ("method", "a b", SimGCD, "cannot name a method"),
    ]:
        with pytest.raises(InputError, match=message):
            register(kind, name)(component)


def test_installed_plugins_that_break_or_clash_leave_the_rest(monkeypatch):
    for name, text in {
        "one": source(),
        "other": source(),
        "third": "\nimport absent_library",
        "sound": source("sound"),
    }.items():
        write(f"site-packages/{name}_lab.py", text)
        write(f"site-packages/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1")
        write(
            f"site-packages/{name}-1.dist-info/entry_points.txt",
            f"[gcdbench.plugins]\n{name} = {name}_lab",
        )
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    state.entry_points_loaded = False
    with pytest.warns(PluginWarning) as caught:
        names = {each.name for each in gcdbench.list_components("method")}
    assert "third_lab.py, line 2: ModuleNotFoundError" in str(caught[-1].message)
    assert names & {"mine", "sound", "simgcd"} == {"sound", "simgcd"}
    with pytest.raises(InputError, match=r"other_lab\.py, line 4: .* already registered by .*one_lab\.py"):
        gcdbench.make_specs(config())


def test_a_record_never_loads_its_own_plugin(out):
    write("mine.py", source())
    run = out / "runs" / gcdbench.run(config(), out, plugins="mine.py").records[1].hash
    Path("mine.py").rename("moved.py")
    with pytest.raises(InputError, match=r"'mine' is a plugin\. Give its file as --plugin"):
        gcdbench.load_model(run)

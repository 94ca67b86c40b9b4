import json
import os
import re
import subprocess
import sys

import pytest

import gcdbench
from gcdbench.cli.progress import TimeLeft
from gcdbench.core import registry
from gcdbench.grid.ray import session
from gcdbench.grid.tasks import Event
from gcdbench.methods.simgcd import SimGCD
from support import VARIANTS, last_event, tiny_config


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(json.dumps(tiny_config(grid={"ffn": ["standard", "consensus-no-dominant"]})))
    return path


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(session, "private_home", lambda *_: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quickstrat", "Did you mean 'quickstart'"),
        ("tiny.yml", "Did you mean 'tiny.yaml'"),
        ("quickstart --set method=simgdc", "method.name: .*Did you mean 'simgcd'"),
        ("quickstart --set ffn.name=concensus", "ffn.name: .*Did you mean 'consensus'"),
        ("quickstart --set training.epoch=3", "training.epoch: .*Did you mean 'epochs'"),
        ("quickstart --set ffn.etta=1", "ffn.etta: .*Did you mean 'ffn.eta'"),
        ("quickstart --set ffn.r=1.5", "ffn.r: 1.5 is too large. The nearest valid value is 1"),
        ("quickstart --set ffn.r", "expected KEY=VALUE"),
        ("quickstart --set backbone.image_size=100", "backbone.image_size: .*nearest valid value is 98"),
        (
            "quickstart --set backbone.trained_blocks=13",
            "backbone.trained_blocks: .*nearest valid value is 12",
        ),
        ("quickstart --set ffn.M=2000", "ffn.M: .*nearest valid value is 256"),
        ("quickstart --cpus-per-trial 9999", "--cpus-per-trial: 9999"),
        ("quickstart --cpus-per-trial 0", "--cpus-per-trial: 0 is not possible"),
        ("quickstart --gpus-per-trial 2", "one GPU at most"),
        ("quickstart --gpus-per-trial 0.5", "no node has a CPU and 0.5 GPU"),
        ("quickstart --out tiny.yaml", "tiny.yaml is not a folder. Choose another --out"),
        ("cub50-components --set dataset.root=bird", "dataset.root: .*does not exist. Did you mean .*birds"),
        ("cub50-components --set dataset.root=[red]x[/red]", "--set dataset.root.*not valid YAML"),
        ("cub50-components --set dataset.root=x[red]y", r"x\[red\]y does not exist"),
        ("cub50-components --set dataset.root=.", "dataset.known_classes: 25 is more"),
        ("cub50-components --set dataset.root=tiny.yaml", "is a file. Unpack it"),
        ("tiny.yaml --set grid.ffn.K=[4,8]", "ffn.K: no chosen ffn has this setting.*belongs to consensus"),
    ],
)
def test_bad_input_exits_with_2_before_ray_starts(arguments, message, cli, config, fake_cub, tmp_path):
    before = set(tmp_path.iterdir())
    status, printed = cli("grid", *arguments.split())
    assert status == 2
    assert re.search(message, printed), printed
    assert set(tmp_path.iterdir()) == before


def test_a_dry_run_shows_the_runs_and_the_banks_size_and_writes_nothing(cli, config, tmp_path):
    status, printed = cli("grid", config, "--dry-run", "--set", "seeds=[0,1]")
    assert status == 0
    assert "missing  simgcd consensus-no-dominant seed=1" in printed
    assert "4 runs: 0 done, 4 to run" in printed
    assert "174.1 kB" in printed
    assert re.search(
        r"Device: CPU, in float32, with \d+ threads? for each trial and \d+ trials? at once", printed
    )
    assert "shared   token bank, view 3" in printed
    assert list(tmp_path.iterdir()) == [config]


def test_the_time_left_follows_each_kinds_pace_and_ignores_a_resumed_leap(out):
    tasks = gcdbench.plan(tiny_config(seeds=[0, 1, 2]), out).tasks
    time_left, (*banks, first, second, _) = TimeLeft(tasks), tasks

    def after(task, seconds, state="running", **event):
        time_left.enter(task, Event(task=task.key, state=state, **event), seconds)
        return str(time_left)

    assert after(banks[0], 0) == ""
    assert after(banks[0], 10, "done") == "at least 30 s left"
    for bank in banks[1:]:
        after(bank, 10, "done")
    after(first, 10)
    after(second, 10)
    after(first, 10, progress=0.5, note="resumed")
    after(first, 70, progress=0.6)
    assert after(second, 70, progress=0.1) == "about 12 min left"  # 2.3 runs of 600 s, two at once


def test_the_time_left_ignores_what_another_command_made(out):
    tasks = gcdbench.plan(tiny_config(), out).tasks
    time_left, (found, awaited, own, *_) = TimeLeft(tasks), tasks
    last_event(found)
    time_left.enter(found, last_event(found, lambda event: time_left.enter(found, event, 0)), 1)
    for second, state in enumerate(["postponed", "running", "done"]):
        time_left.enter(awaited, Event(task=awaited.key, state=state), second)
    assert str(time_left) == ""
    time_left.enter(own, last_event(own, lambda event: time_left.enter(own, event, 10)), 20)
    assert str(time_left).endswith(" left")


def test_run_then_grid_then_leaderboard(cli, config, tmp_path):
    status, printed = cli("run", config)
    assert status == 0
    assert re.search(r"simgcd +consensus-no-dominant .*\d+\.\d +\d+\.\d +\d+\.\d", printed)
    written = (tmp_path / "results/tiny/leaderboard.csv").read_text()

    status, printed = cli("grid", config, "--out", "results/tiny")
    assert (status, printed.splitlines()[0]) == (0, "2 runs: 2 done, 0 to run.")
    assert cli("leaderboard", "results/tiny", "--out", "new/board.csv")[0] == 0
    assert (tmp_path / "new/board.csv").read_text() == written
    assert cli("leaderboard", "results/tiny", "--out", "new")[0] == 2


def test_a_failed_run_exits_with_1_and_leaves_its_traceback_in_a_log(cli, config, monkeypatch, out):
    monkeypatch.setattr(SimGCD, "loss", lambda *_: 1 / 0)
    status, printed = cli("run", config, "--out", out)
    assert status == 1
    assert "Traceback" not in printed
    log = re.search(r"Failed: simgcd standard: ZeroDivisionError.*See (.*)", printed)[1]
    assert "Traceback" in (out / log).read_text()


def test_a_folder_with_no_runs_is_explained(cli, tmp_path):
    assert cli("leaderboard", "nowhere") == (
        2,
        f"Error: {tmp_path / 'nowhere'} does not exist. Give a folder that `gcdbench grid --out` wrote.\n",
    )


def test_list_shows_names_and_then_parameters(cli):
    status, printed = cli("list")
    assert status == 0
    assert {"cub", "digits", "dinov2-vitb14", "frozen", "ss-kmeans", *VARIANTS} <= set(printed.split())
    assert "primitives.epochs = 400" in cli("list", "ffn")[1]
    assert "root = (required)" in cli("list", "datasets")[1]
    status, printed = cli("list", "metod")
    assert status == 2
    assert "Did you mean 'method'" in printed


def test_every_component_describes_itself_and_its_parameters():
    components = gcdbench.list_components()
    assert {component.kind for component in components} == {*registry.KINDS, "addon"}
    for component in components:
        assert registry.get(component.kind, component.name).__doc__, component.name
        assert component.citation, component.name
        assert all(description for _, description in component.parameters.values()), component.name


@pytest.mark.slow
def test_a_table_survives_an_ascii_terminal(out):
    gcdbench.run(tiny_config(method="frozen", seeds=[0, 1]), out)
    command, environment = (
        [sys.executable, "-m", "gcdbench", "leaderboard", out],
        os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (
        "Known" in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["leaderboard", "out"]])
def test_help_and_leaderboard_import_neither_torch_nor_ray(arguments, out):
    gcdbench.run(tiny_config(method="frozen"), out)
    command = [sys.executable, "-X", "importtime", "-m", "gcdbench", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray"}

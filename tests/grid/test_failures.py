"""A failure stays in its own run, and can be debugged. `test_ray.py` has the same on Ray."""

import io
import json
import os
import re
import sys

import pytest
import torch
from rich.console import Console

import gcdbench
from gcdbench import InputError
from gcdbench.cli import output
from gcdbench.cli.progress import ProgressDisplay
from gcdbench.data.datasets.digits import Digits
from gcdbench.engine import hardware
from gcdbench.engine.train.loop import Trainer
from gcdbench.grid import logs
from support import tiny_config
from trees import write

PLUGIN = """\
import os, sys
from gcdbench.extend import Evaluator, register

@register("evaluator", "mine")
class Mine(Evaluator):
    def assign(self, rows, labels, clusters, random):
        answer = 42
        CODE
"""


def failing(code):
    """A config whose first run executes `code` in a plugin, and whose second is sound."""
    write("mine.py", PLUGIN.replace("CODE", code))
    grid = {"evaluator": ["mine", "kmeans"]}
    return write("c.yaml", json.dumps(tiny_config(method="frozen", plugins=["mine.py"], grid=grid)))


def states(out):
    return [run.state for run in gcdbench.status(out)]


@pytest.mark.parametrize("code", ["sys.exit()", "sys.exit(3)", "os._exit(0)"])
def test_a_component_that_exits_fails_its_own_run_only(code, cli, out):
    real_exit = os._exit
    status, printed = cli("run", failing(code), "--out", out)
    assert (status, states(out)) == (1, ["failed", "done"])
    assert re.search(r"Failed: .*evaluator=mine.*tried to exit the process.*mine\.py, line 8", printed)
    assert len(gcdbench.leaderboard(out).dropna(subset="all")) == 1
    assert os._exit is real_exit


def test_a_component_that_exits_while_the_grid_is_planned_is_bad_input(register, out):
    @register("dataset", "exits")
    class Exits(Digits):
        def listing(self):
            sys.exit()

    with pytest.raises(InputError, match="tried to exit the process"):
        gcdbench.run(tiny_config(dataset="exits"), out)


def test_run_shows_a_plugins_traceback_and_can_stop_at_the_first_failure(cli, out):
    status, printed = cli("run", failing("1 / 0"), "--out", out, "--fail-fast")
    assert (status, states(out)) == (1, ["failed", "missing"])
    assert re.search(r'(?s)Traceback.*mine\.py", line 8, in assign\n +1 / 0', printed)


def test_pdb_opens_in_the_frame_that_failed(cli, out, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p answer + 1\nquit\n"))
    status, printed = cli("run", failing("1 / 0"), "--out", out, "--pdb")
    assert (status, states(out), printed.count("Traceback")) == (1, ["failed", "missing"], 1)
    assert "(Pdb) 43" in printed


def test_the_progress_bars_stop_for_a_breakpoint(out, monkeypatch):
    monkeypatch.setattr(output, "console", Console(file=io.StringIO(), force_terminal=True))
    stdout, seen = sys.stdout, []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys.stdout is stdout))
    with ProgressDisplay() as display:
        display.planned(gcdbench.plan(tiny_config(), out))
        assert sys.stdout is not stdout  # while the bars are drawn, they take over what is printed
        gcdbench.run(failing("breakpoint()"), out, _watcher=display)
    assert seen == [True]


def test_quitting_at_a_breakpoint_stops_the_grid_and_fails_no_run(cli, out):
    status, _ = cli("run", failing("import bdb; raise bdb.BdbQuit"), "--out", out)
    assert (status, states(out)) == (130, ["missing", "missing"])


def test_after_a_failure_that_breaks_cuda_no_other_run_is_blamed(out, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_is_broken", lambda: True)
    (cause,) = gcdbench.run(failing("1 / 0"), out).failures.values()
    assert re.search("ZeroDivisionError.*left CUDA unusable", cause)
    assert states(out) == ["failed", "missing"]


def test_a_device_side_assertion_counts_as_broken(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    assert not hardware.gpu_is_broken()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert hardware.gpu_is_broken()


def test_a_stopped_grid_writes_the_leaderboard_of_what_is_done(out, monkeypatch):
    step = Trainer.step

    def stop_at_the_second_seed(self, batch):
        if self.seed == 1:
            raise KeyboardInterrupt
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", stop_at_the_second_seed)
    with pytest.raises(KeyboardInterrupt):
        gcdbench.run(tiny_config(seeds=[0, 1]), out)
    assert "missing-seeds" in (out / "leaderboard.csv").read_text()


def test_a_log_gets_what_c_code_prints_and_is_kept_only_if_there_is_any(tmp_path):
    loud, quiet = logs.Printer(), logs.Printer()
    with loud.turn():
        loud.use(tmp_path / "loud.log")
        os.write(1, b"out ")
    with quiet.turn():
        quiet.use(tmp_path / "quiet.log")
        quiet.close()
    os.write(1, b"between the turns")
    with loud.turn():
        os.write(2, b"error")
        loud.close()
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.log")] == [("loud.log", "out error")]


def test_control_characters_in_a_failure_do_not_reach_the_terminal(cli, out):
    printed = cli("run", failing("getattr(rows, chr(27) + '[2J')"), "--out", out)[1]
    assert "\x1b" not in printed + cli("status", out)[1]
    assert r"\x1b[2J" in printed


def test_grid_refuses_windows_at_once(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(InputError, match=r"Windows.*`gcdbench run`.*WSL"):
            gcdbench.run_grid("not even read.yaml", out)

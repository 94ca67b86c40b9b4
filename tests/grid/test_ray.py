"""`gcdbench grid` on a real Ray, which only the product starts, under its private HOME."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import gcdbench
from gcdbench.api.watcher import Watcher
from gcdbench.engine import hardware
from gcdbench.grid.ray.launch import private_environment, private_home
from support import ROOT

CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 4},
    "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
    "method": {"name": "simgcd", "hidden_width": 32},
    "ffn": {"primitives": {"epochs": 2}},
    "training": {"epochs": 2, "batch_size": 16, "views": 2},
    "grid": {"ffn": ["standard", "consensus"]},
}

TWELVE_AXES = CONFIG | {
    "grid": {
        "ffn": ["standard", "consensus"],
        "evaluator": ["classifier", "kmeans"],
        **{
            f"ffn.{name}": [value]
            for name, value in {"K": 4, "r": 0.25, "η": 1, "init": "slice", "rank": "channel"}.items()
        },
        **{
            f"training.{name}": [0.05]
            for name in ("lr", "momentum", "weight_decay", "head_lr_scale", "final_lr_fraction")
        },
    }
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def assert_all_end(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(filter(alive, processes))


class Inspector(Watcher):
    """Looks at Ray's processes when the first task is done."""

    def __init__(self):
        self.processes, self.listening, self.done = [], [], []

    def happened(self, event):
        if event.state != "done":
            return
        self.done.append(event.task)
        if not self.processes:
            self.processes = descendants(os.getpid())
            ours = {process.pid for process in self.processes}
            sockets = [each for each in psutil.net_connections() if each.pid in ours]
            self.listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
            self.environment = next(each for each in self.processes if each.name() == "raylet").environ()
            self.home = Path(self.environment["HOME"])
            self.bootstrap = (self.home / "ray_bootstrap_config.yaml").read_text()


def test_a_grid_on_a_private_ray_equals_the_same_runs_in_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    long = tmp_path / ("a long temporary folder " * 6)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr("tempfile.tempdir", None)
    environment, handler, seen = dict(os.environ), signal.getsignal(signal.SIGINT), Inspector()
    on_ray = gcdbench.run_grid(TWELVE_AXES, "with spaces", _watcher=seen)

    assert not on_ray.failures
    assert len(seen.done) == len(set(seen.done)) == 3 + 1 + 2  # bank views, primitives, runs
    assert (tmp_path / "with spaces" / "leaderboard.csv").exists()
    assert seen.listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in seen.listening)
    assert (seen.environment["RAY_AUTH_MODE"], seen.bootstrap) == ("token", "{}\n")
    assert seen.home != Path.home()
    assert not seen.home.exists()
    assert_all_end(seen.processes)
    assert (os.environ["HOME"], signal.getsignal(signal.SIGINT)) == (environment["HOME"], handler)
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()

    monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "another cache"))
    in_process = gcdbench.run(TWELVE_AXES, "again")
    assert [(each.hash, each.scores, each.history) for each in on_ray.records] == [
        (each.hash, each.scores, each.history) for each in in_process.records
    ]


def test_a_lost_worker_is_retried_a_failure_leaves_the_rest_and_callbacks_see_it_all(out):
    from ray.tune import Callback
    from ray.tune.logger import JsonLoggerCallback

    class Killer(Watcher):
        """Kills the endless run whenever it starts, and the next run once. Each has the machine to itself."""

        def planned(self, plan):
            self.lives, self.losses = {plan.tasks[0].key: 3, plan.tasks[1].key: 1}, 0

        def happened(self, event):
            self.losses += event.state == "lost"
            if event.state == "running" and event.progress == 0 and self.lives.get(event.task):
                self.lives[event.task] -= 1
                for process in descendants(os.getpid()):
                    if process.name().startswith("ray::ImplicitFu"):
                        process.kill()

    class Tracker(Callback):
        def __init__(self):
            self.losses, self.scores = [], []

        def on_trial_result(self, iteration, trials, trial, result, **info):
            self.place = [str(Path.cwd()), str(Path.home())]
            if "loss" in result:
                self.losses.append(
                    [trial.config["training.epochs"], result["timesteps_total"], result["loss"]]
                )
            if "classifier/all" in result:
                self.scores.append(result["classifier/all"])

    grid = [{"training.epochs": 10**6}, {"training.epochs": 3}, {"training.lr": 1e30}]
    config = CONFIG | {"ffn": "standard", "training": {"epochs": 2, "batch_size": 16}, "grid": grid}
    killer, tracker = Killer(), Tracker()
    outcome = gcdbench.run_grid(
        config,
        out,
        cpus_per_trial=hardware.cpus(),
        callbacks=[tracker, JsonLoggerCallback()],
        _watcher=killer,
    )
    diverged, killed = outcome.failures.values()
    assert "Its process died 3 times" in killed
    assert "not finite" in diverged
    (record,) = outcome.records
    assert (killer.losses, len(outcome.leaderboard)) == (3, 1)
    assert [(run.state, bool(run.log)) for run in gcdbench.status(out)] == [
        ("failed", True),
        ("done", False),
        ("failed", True),
    ]

    assert [each[1:] for each in tracker.losses if each[0] == 3] == [
        [e["epoch"] + 1, e["loss"]] for e in record.history
    ]
    assert any("classifier/all" in path.read_text() for path in out.glob("tune/*/*/*/result.json"))
    assert (tracker.scores, tracker.place) == ([record.scores.all], [str(Path.cwd()), str(Path.home())])


def test_what_is_no_callback_is_refused_before_any_work(out):
    with pytest.raises(gcdbench.InputError, match=r"print is no instance of ray\.tune\.Callback"):
        gcdbench.run_grid(CONFIG, out, callbacks=[print])


def test_the_short_form_of_the_fault_script():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/faults.py", "--kills", "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed ") == 2


def test_ctrl_c_leaves_no_process_and_never_shows_rays_logs(tmp_path):
    """The fault script sends SIGTERM and SIGKILL."""
    (tmp_path / "long.yaml").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "gcdbench", "grid", "long.yaml", "--set", "training.epochs=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            started = descendants(process.pid)
            home = Path(started[0].environ()["HOME"])
        finally:
            process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert [line.split()[0] for line in lines] == ["2", "Shared", "[1/6]"]
    assert len(started) > 3
    assert_all_end(started)
    assert not home.exists()
    assert process.returncode == 130
    assert rest.splitlines()[-1] == "Stopped: finished work is kept. Call the same command again to go on."


def test_rays_folder_stays_short_and_the_users_cluster_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with private_home() as home:
        environment = private_environment(home)
        assert Path(environment["RAY_AUTH_TOKEN_PATH"]).stat().st_mode & 0o777 == 0o600
    assert len(environment["RAY_TMPDIR"]) <= 30
    assert "RAY_ADDRESS" not in environment

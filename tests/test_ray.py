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
from gcdbench.api import Watcher
from gcdbench.engine import hardware
from gcdbench.grid.local import descendants, private_environment, private_home

CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 4},
    "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
    "method": {"name": "simgcd", "hidden_width": 32},
    "ffn": {"primitives": {"epochs": 2}},
    "training": {"epochs": 2, "batch_size": 16, "views": 2},
    "grid": {"ffn": ["standard", "consensus"]},
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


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
    environment, handler, seen = dict(os.environ), signal.getsignal(signal.SIGINT), Inspector()
    on_ray = gcdbench.run_grid(CONFIG, "with spaces", _watcher=seen)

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
    assert "ray" not in sys.modules

    monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "another cache"))
    in_process = gcdbench.run(CONFIG, "again")
    assert [(each.hash, each.scores, each.history) for each in on_ray.records] == [
        (each.hash, each.scores, each.history) for each in in_process.records
    ]


def test_a_failed_trial_and_a_killed_one_leave_the_rest_of_the_grid(out):
    class Killer(Watcher):
        """Kills the workers while the endless run, which comes first, has the machine to itself."""

        def planned(self, plan):
            self.victim = plan.tasks[0].key

        def happened(self, event):
            if (event.task, event.state) == (self.victim, "running"):
                self.victim = None
                for process in descendants(os.getpid()):
                    if process.name().startswith("ray::ImplicitFu"):
                        process.kill()

    grid = [{"training.epochs": 10**6}, {"training.lr": 1e30}, {}]
    config = CONFIG | {"ffn": "standard", "training": {"epochs": 2, "batch_size": 16}, "grid": grid}
    outcome = gcdbench.run_grid(config, out, cpus_per_trial=hardware.cpus(), _watcher=Killer())
    killed, diverged = outcome.failures.values()
    assert "Its process died" in killed
    assert "not finite" in diverged
    assert len(outcome.records) == len(outcome.leaderboard) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_command_leaves_no_process_and_never_shows_rays_logs(stop, tmp_path):
    (tmp_path / "long.yaml").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "gcdbench", "grid", "long.yaml", "--set", "training.epochs=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            started = descendants(process.pid)
            home = Path(started[0].environ()["HOME"])
        finally:
            process.send_signal(stop)
        rest = process.stdout.read()
    assert [line.split()[0] for line in lines] == ["2", "Shared", "[1/6]"]
    assert len(started) > 3
    assert_all_end(started)
    assert not home.exists()
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert (
            rest.splitlines()[-1] == "Stopped: finished runs are kept. Call the same command again to go on."
        )


def test_rays_folder_stays_short_and_the_users_cluster_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with private_home() as home:
        environment = private_environment(home)
        assert Path(environment["RAY_AUTH_TOKEN_PATH"]).stat().st_mode & 0o777 == 0o600
    assert len(environment["RAY_TMPDIR"]) <= 30
    assert "RAY_ADDRESS" not in environment

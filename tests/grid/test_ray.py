"""`gcdbench grid` on a real Ray, which only the product starts, under its private HOME."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import gcdbench
from gcdbench.api.watcher import Watcher
from gcdbench.engine import host
from gcdbench.grid.ray.launch import private_environment, private_home, trial_environment
from support import ROOT
from trees import encoded, noise, write

CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 4},
    "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
    "method": {"name": "simgcd", "hidden_width": 32},
    "ffn": {"init": "slice", "primitives": {"epochs": 2}},
    "training": {"epochs": 2, "batch_size": 16, "views": 2},
    "grid": {"ffn": ["standard", "consensus"]},
}

TWELVE_AXES = CONFIG | {
    "plugins": [str(Path(__file__).with_name("upstream_addon.py"))],
    "addons": ["centred"],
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
    },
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


@pytest.mark.slow
def test_a_grid_on_a_private_ray_equals_the_same_runs_in_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    long = tmp_path / ("a long temporary folder " * 6)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr("tempfile.tempdir", None)
    environment, handler, seen = dict(os.environ), signal.getsignal(signal.SIGINT), Inspector()
    on_ray = gcdbench.run_grid(TWELVE_AXES, "with spaces", _watcher=seen)

    assert not on_ray.failures
    assert len(seen.done) == len(set(seen.done)) == 3 + 2 + 2  # bank views, upstream models, trainings
    logs = {path.stem: path.read_text() for path in Path("with spaces/logs").iterdir()}
    assert "centred: epoch" not in logs.pop("ray")
    assert logs == {each.hash: "centred: epoch 0\ncentred: epoch 1\n" for each in on_ray.records[::2]}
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


FAULTY = """\
import os, signal, sys
from gcdbench.components.evaluators.classifier import Classifier
from gcdbench.extend import register

@register("evaluator", "faulty")
class Faulty(Classifier):
    class Params(Classifier.Params):
        fault: str = "none"

    def assign(self, *arguments):
        print(os.getpid(), flush=True)
        if self.params.fault == "exit":
            sys.exit()
        if self.params.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().assign(*arguments)
"""


@pytest.mark.slow
def test_a_run_that_exits_or_kills_its_process_fails_alone_and_callbacks_see_it_all(out):
    from ray.tune import Callback
    from ray.tune.logger import JsonLoggerCallback

    class Tracker(Callback):
        def __init__(self):
            self.losses, self.scores, self.ends = [], [], []

        def on_trial_result(self, iteration, trials, trial, result, **info):
            self.place = [str(Path.cwd()), str(Path.home())]
            if "loss" in result:
                self.losses.append(
                    [trial.config["training.epochs"], result["timesteps_total"], result["loss"]]
                )
            if "faulty/all" in result:
                self.scores.append(result["faulty/all"])

        def on_trial_error(self, iteration, trials, trial, **info):
            self.ends.append("error")

        def on_trial_complete(self, iteration, trials, trial, **info):
            self.ends.append("complete")

    Path("faulty.py").write_text(FAULTY)
    config = CONFIG | {"ffn": "standard", "training": {"epochs": 2, "batch_size": 16}, "evaluator": "faulty"}
    tracker = Tracker()
    outcome = gcdbench.run_grid(
        config | {"grid": {"evaluator.fault": ["exit", "kill", "none"]}},
        out,
        plugins="faulty.py",
        cpus_per_trial=host.cpus(),
        callbacks=[tracker, JsonLoggerCallback()],
    )
    exited, killed = outcome.failures.values()
    assert "tried to exit the process" in exited
    assert "Its process died 3 times" in killed
    (record,) = outcome.records
    runs = gcdbench.status(out)
    assert [(run.state, bool(run.log)) for run in runs] == [
        ("failed", True),
        ("failed", True),
        ("done", False),
    ]
    logs = "".join((out / "logs" / f"{run.hash}.log").read_text() for run in runs)
    assert len(set(re.findall(r"(?m)^\d+$", logs))) == 5  # no process is used again after a failure

    assert tracker.ends == ["error"] * 4 + ["complete"]
    assert tracker.losses == [[2, entry["epoch"] + 1, entry["loss"]] for entry in record.history]
    assert any("faulty/all" in path.read_text() for path in out.glob("tune/*/*/*/result.json"))
    assert (tracker.scores, tracker.place) == ([record.scores.all], [str(Path.cwd()), str(Path.home())])


CRASHING = """\
import os, signal
from gcdbench.extend import Addon, ComponentSpec, register

@register("addon", "loud")
class Loud(Addon):
    class Params(ComponentSpec):
        word: str = ""

    def before_epoch(self, epoch):
        print(self.params.word, flush=True)
        if self.params.word == "fatal" and epoch.index:
            raise ValueError("a fatal word")
        if self.params.word == "once" and epoch.index and not os.path.exists({marker!r}):
            open({marker!r}, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_the_members_of_a_group_have_their_own_logs_and_tracker_runs_and_outlive_a_kill(out, tmp_path):
    from ray.tune import Callback

    class Tracker(Callback):
        def __init__(self):
            self.losses, self.ends = {}, []

        def on_trial_result(self, iteration, trials, trial, result, **info):
            if "loss" in result:
                self.losses.setdefault(trial.config["addons.loud.word"], {})[result["epoch"]] = result["loss"]

        def on_trial_error(self, iteration, trials, trial, **info):
            self.ends.append([trial.config["addons.loud.word"], "error"])

        def on_trial_complete(self, iteration, trials, trial, **info):
            self.ends.append([trial.config["addons.loud.word"], "complete"])

    Path("loud.py").write_text(CRASHING.format(marker=str(tmp_path / "killed")))
    words, tracker = ["calm", "fatal", "once"], Tracker()
    config = CONFIG | {"ffn": "standard", "training": {"epochs": 2, "batch_size": 16}, "addons": ["loud"]}
    config |= {"grid": {"addons.loud.word": words}, "plugins": ["loud.py"]}
    options = {"cpus_per_trial": host.cpus()}
    assert gcdbench.plan(config, out, **options).group_sizes == [3]
    outcome = gcdbench.run_grid(config, out, callbacks=[tracker], **options)
    assert ["a fatal word" in cause for cause in outcome.failures.values()] == [True]
    assert tracker.ends[:3] == [["fatal", "error"], ["calm", "error"], ["once", "error"]]
    assert sorted(tracker.ends[3:]) == [["calm", "complete"], ["once", "complete"]]
    for run, word in zip(gcdbench.status(out), words, strict=True):
        assert set((out / "logs" / f"{run.hash}.log").read_text().splitlines()) & set(words) == {word}
    alone = gcdbench.run(config, "alone", together=1, **options).records
    assert [each.history for each in outcome.records] == [each.history for each in alone]
    for word, record in zip(("calm", "once"), alone, strict=True):
        assert tracker.losses[word][1] == record.history[1]["loss"]


HASH_SPY = """\
import hashlib, os
from gcdbench.extend import SimGCD, register

if os.getpid() != {command}:
    def spy(file, *arguments, hash_file=hashlib.file_digest):
        with open({log!r}, "a") as log:
            print(file.name, file=log)
        return hash_file(file, *arguments)

    hashlib.file_digest = spy

@register("method", "spied")
class Spied(SimGCD):
    pass
"""


@pytest.mark.slow
def test_a_trial_hashes_no_image_that_the_command_has_hashed(out, tmp_path):
    for number in range(16):
        write(f"photos/{number % 4}/{number}.png", encoded(noise(number)))
    log = tmp_path / "hashed.txt"
    Path("spy.py").write_text(HASH_SPY.format(command=os.getpid(), log=str(log)))
    config = {
        "dataset": {"name": "folder", "root": "photos"},
        "backbone": {"name": "dinov2-vits14", "image_size": 28},
        "method": {"name": "spied", "hidden_width": 32},
        "training": {"epochs": 1, "batch_size": 8},
    }
    assert len(gcdbench.run_grid(config, out, plugins="spy.py").records) == 1
    hashed = {Path(line).suffix for line in log.read_text().splitlines()}
    assert ".safetensors" in hashed  # so the spy was at work
    assert ".png" not in hashed


@pytest.mark.slow
def test_what_is_no_callback_is_refused_before_any_work(out):
    with pytest.raises(gcdbench.InputError, match=r"print is no instance of ray\.tune\.Callback"):
        gcdbench.run_grid(CONFIG, out, callbacks=[print])


@pytest.mark.slow
def test_the_short_form_of_the_fault_script():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/faults.py", "--kills", "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed ") == 2


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_never_shows_rays_logs(tmp_path):
    """The fault script sends SIGTERM and SIGKILL."""
    (tmp_path / "long.yaml").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "gcdbench", "grid", "long.yaml", "--set", "training.epochs=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            lines = [process.stdout.readline() for _ in range(5)]
            started = descendants(process.pid)
            home = Path(started[0].environ()["HOME"])
        finally:
            process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert [line.split()[0] for line in lines] == ["2", "Shared", "Results", "Device:", "[1/6]"]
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


def test_a_trials_threads_do_not_spin_unless_the_user_asks(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert trial_environment(local=True)["OMP_WAIT_POLICY"] == "PASSIVE"
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert trial_environment(local=True)["OMP_WAIT_POLICY"] == "ACTIVE"

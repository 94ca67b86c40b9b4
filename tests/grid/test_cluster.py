"""`--address`, on two nodes of `ray.cluster_utils`."""

import socket
import subprocess
import sys
import types
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.api.watcher import Watcher
from gcdbench.grid import worker
from gcdbench.grid.ray import session
from gcdbench.grid.ray.launch import (
    end_session,
    private_environment,
    private_home,
    session_members,
    trial_environment,
)
from support import code_blocks

CONFIG = {
    "dataset": {"name": "digits", "images_per_class": 4},
    "backbone": {"name": "dinov2-vits14", "image_size": 28},
    "method": {"name": "simgcd", "hidden_width": 32},
    "training": {"epochs": 150, "batch_size": 16, "views": 2},
    "seeds": [0, 1],
}


@pytest.fixture
def cluster(monkeypatch):
    with private_home() as home:
        environment = private_environment(home) | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "start_new_session": True,
        }
        with subprocess.Popen(command, env=environment, cwd=home, **options) as process:
            try:
                _, process.address, mode = next(
                    line for line in process.stdout if line.startswith("address")
                ).split()
                # Whoever joins is under the private HOME too.
                for name, value in (
                    trial_environment(local=False) | environment | {"RAY_AUTH_MODE": mode}
                ).items():
                    monkeypatch.setenv(name, value)
                yield process
            finally:
                end_session(process.pid)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_cluster_refuses_what_a_node_lacks_and_finishes_a_grid_after_losing_a_node(
    cluster, out, monkeypatch
):
    """It is one test because a cluster is slow to start."""
    with monkeypatch.context() as patch:
        refuse_a_plugin_and_a_path_that_a_node_lacks(cluster, out, patch)
    run_on_two_nodes_and_lose_one(cluster, out, monkeypatch)


def refuse_a_plugin_and_a_path_that_a_node_lacks(cluster, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", types.ModuleType("only_here"))
    Path("mine.py").write_text("import only_here\n" + code_blocks("docs/tutorial.md", "python")[0])
    with pytest.raises(InputError, match=r"does not load.*\n  on .*mine\.py, line 1: ModuleNotFoundError"):
        gcdbench.run_grid(
            CONFIG, out, address=cluster.address, plugins="mine.py", overrides=["method=sinkhorn"]
        )

    # The nodes share this disk, but /proc/self is another folder in every process.
    Path("own cache").mkdir()
    monkeypatch.setattr(session, "cache_folder", lambda: Path("/proc/self/cwd/own cache"))
    with pytest.raises(
        InputError, match=r"cannot be seen:\n  /proc/self/cwd/own cache on .*\n.*own cache on "
    ) as caught:
        gcdbench.run_grid(CONFIG, out, address=cluster.address)
    assert str(out) not in str(caught.value)
    assert not list(Path("own cache").iterdir())


def run_on_two_nodes_and_lose_one(cluster, out, monkeypatch):
    class Remover(Watcher):
        """Removes a node once both trainings are under way, one on each."""

        def planned(self, plan):
            self.trainings = {task.key for task in plan.tasks if task.kind == "training"}
            assert (plan.threads, plan.trials_at_once) == (1, 2)  # the nodes' cores, not this machine's
            self.events, self.raylets = [], set()
            Path("mine.py").unlink()

        def happened(self, event):
            self.events.append(event)
            if not self.raylets and self.trainings <= {each.task for each in self.events if each.progress}:
                for process in session_members(cluster.pid):
                    with suppress(psutil.Error):
                        if process.name().startswith("ray::Implicit"):
                            self.raylets.add(process.ppid())
                print(file=cluster.stdin, flush=True)

    assert cluster.address.startswith("127.0.0.1:")
    # No node can import this file: it is gone once the grid is planned.
    Path("mine.py").write_text(code_blocks("docs/tutorial.md", "python")[0])
    remover, mine = Remover(), {"plugins": "mine.py", "overrides": ["method=sinkhorn"]}
    with monkeypatch.context() as patch:
        patch.setattr(worker, "execute", lambda *_: pytest.fail("a stage ran on the driver"))
        outcome = gcdbench.run_grid(CONFIG, out, address=cluster.address, _watcher=remover, **mine)
    states = [event.state for event in remover.events]
    assert (outcome.failures, len(outcome.records), len(remover.raylets)) == ({}, 2, 2)
    assert (states.count("done"), states.count("lost")) == (3 + 2, 1)
    assert not list(out.glob(".tune-*"))


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "", "closed"])
def test_a_wrong_address_starts_no_ray(address, out, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("Ray was started"))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(InputError, match="nothing answers" if address == "closed" else "HOST:PORT"):
            gcdbench.run_grid(CONFIG, out, address=closed if address == "closed" else address)
    assert not out.exists()

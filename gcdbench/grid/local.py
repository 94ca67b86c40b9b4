"""Starts a private Ray for one grid, and stops it again.

Ray's driver is a child process, so the caller's environment, signal handlers and terminal stay as they are,
whether or not it has imported Ray.
"""

import json
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gcdbench.tasks import Event, Task

_LONGEST_TEMP_PATH = 16
"""Ray adds about 65 characters to its folder to name a socket, and systems allow little over 100."""


def execute_on_ray(
    tasks: Sequence[Task], cpus: int, gpus: int, log: Path, emit: Callable[[Event], None]
) -> None:
    """Ray's own output goes to `log`. A task with no final event did not finish."""
    request = {
        "tasks": [task.model_dump(mode="json") for task in tasks],
        "cpus": cpus,
        "gpus": gpus,
        "home": str(Path.home()),
    }
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        private_home() as home,
        log.open("w") as log_file,
        subprocess.Popen(
            [sys.executable, "-m", "gcdbench.grid.driver"],
            env=private_environment(home),
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            start_new_session=True,  # Ctrl-C comes here alone: Tune would take it for success
        ) as driver,
    ):
        assert driver.stdin is not None
        assert driver.stdout is not None
        try:
            print(json.dumps(request), file=driver.stdin, flush=True)
            for line in driver.stdout:
                emit(Event.model_validate_json(line))
        finally:
            end_processes([*descendants(driver.pid), psutil.Process(driver.pid)])


@contextmanager
def private_home() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    short = parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="gcd", dir=short, ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        # Unless this file exists, Ray asks cloud metadata addresses where it runs, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / "token").touch(mode=0o600)
        (home / "token").write_text(secrets.token_hex(32))
        yield home


def private_environment(home: Path) -> dict[str, str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    # The user's Ray variables describe some other cluster.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        # What the real HOME and the current folder would have decided.
        "HF_HUB_CACHE": str(Path(HF_HUB_CACHE).resolve()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
    }


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def end_processes(processes: Sequence[psutil.Process]) -> None:
    """Results are written atomically, so nothing is gained by asking first."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()

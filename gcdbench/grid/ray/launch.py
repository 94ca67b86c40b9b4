"""Prepares the environments of Ray's driver and trials, and ends the processes that the driver started."""

import os
import re
import secrets
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gcdbench.core.errors import InputError
from gcdbench.engine.resources import WAIT_POLICY

BOOTSTRAP = "ray_bootstrap_config.yaml"
_LONGEST_TEMP_PATH = 16
"""Ray adds about 65 characters to its folder to name a socket, and systems allow little over 100."""
_SECONDS_TO_CONNECT = 5
_ROUNDS_OF_KILLING = 60


@contextmanager
def private_home() -> Iterator[Path]:
    """Makes a temporary HOME for a local Ray, with a fresh authentication token."""
    parent = tempfile.gettempdir()
    short = parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="gcd", dir=short, ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        # Unless this file exists, Ray asks cloud metadata addresses where it runs, even with statistics off.
        (home / BOOTSTRAP).write_text("{}\n")
        (home / "token").touch(mode=0o600)
        (home / "token").write_text(secrets.token_hex(32))
        yield home


def private_environment(home: Path) -> dict[str, str]:
    """Returns the environment of a local Ray that listens on loopback only and requires its token."""
    # The user's Ray variables describe some other cluster, apart from those that tune the memory monitor.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("RAY_") or "_memory_" in name
    }
    netrc = Path.home() / ".netrc"
    return (
        inherited
        | _driver_settings()
        | {
            "HOME": str(home),
            # These normally follow from the real HOME. Weights & Biases keeps its key in .netrc.
            "PYTHONUSERBASE": site.getuserbase(),
            **({"NETRC": os.environ.get("NETRC", str(netrc))} if netrc.exists() else {}),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
            "RAY_USAGE_STATS_ENABLED": "0",
        }
    )


def cluster_environment(address: str) -> dict[str, str]:
    """Checks that a cluster answers, and returns the user's own environment, which has its token."""
    if address != "auto":
        if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)):
            raise InputError(
                f"--address: expected the head node as HOST:PORT, or `auto`, got {address!r}. For a Ray on "
                "this machine alone, leave it out."
            )
        try:
            socket.create_connection((parts[1], int(parts[2])), _SECONDS_TO_CONNECT).close()
        except (OSError, OverflowError, UnicodeError) as error:
            raise InputError(
                f"--address: nothing answers at {address} ({error}). Start the cluster, or check the address."
            ) from None
    return dict(os.environ) | _driver_settings()


def trial_environment(*, local: bool) -> dict[str, str]:
    """Returns the variables that a trial sets before it imports torch."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return {
        "HF_HUB_CACHE": str(Path(HF_HUB_CACHE).resolve()),
        "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", WAIT_POLICY),
    } | ({"HOME": str(Path.home())} if local else {})


def _driver_settings() -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
    }


def session_members(leader: int) -> list[psutil.Process]:
    """Returns the processes in a driver's POSIX session, where its descendants stay even after it dies."""
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def end_session(leader: int) -> None:
    """Kills the processes of a driver's session. That is safe, since all results are written atomically."""
    for _ in range(_ROUNDS_OF_KILLING):  # one may start another just as it is killed
        if not (members := [process for process in session_members(leader) if process.pid != os.getpid()]):
            return
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)

"""Talks to Ray's driver, which is a child process.

The caller's environment, signal handlers and terminal stay as they are, whether or not it has imported Ray.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.files import cache_folder
from gcdbench.engine.resources import Node, TrialSize
from gcdbench.grid.plan import Plan
from gcdbench.grid.ray import callbacks as carried
from gcdbench.grid.ray.launch import cluster_environment, end_session, private_environment, private_home
from gcdbench.grid.ray.process import TrialProcess
from gcdbench.grid.ray.shipping import Shipment
from gcdbench.grid.search import SearchJob
from gcdbench.grid.tasks import Emit, Event
from gcdbench.store.records import OutputFolder, SearchTrial


class Session:
    """Sends requests to a running driver, and reads its replies."""

    def __init__(self, driver: "subprocess.Popen[str]", home: Path, log: Path, address: str | None) -> None:
        self._driver, self._home, self._log, self._address = driver, home, log, address

    def nodes(self) -> list[Node]:
        return [Node.model_validate(node) for node in self._answer({"do": "describe"})]

    def require_visible(self, plan: Plan, nodes: Sequence[Node]) -> None:
        """Refuses a plan whose folders or inputs some node cannot see.

        Each folder gets a new marker file, since a node may have a folder of its own with the same path.
        """
        markers = {folder / f".seen-{uuid.uuid4().hex}": folder for folder in (plan.out, cache_folder())}
        try:
            for marker in markers:
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            request = {
                "do": "look",
                "nodes": [node.name for node in nodes],
                "paths": list(map(str, [*markers, *plan.inputs])),
            }
            unseen = self._answer(request)
        finally:
            for marker in markers:
                marker.unlink(missing_ok=True)
        if lines := [
            f"{markers.get(Path(path), path)} on {node}" for node, paths in unseen.items() for path in paths
        ]:
            raise InputError(
                "--address: every node needs --out, GCDBENCH_CACHE, the data and the weights (HF_HOME) on a "
                f"shared disk, under the same paths. These cannot be seen:\n{first_few(lines)}"
            )

    def require_loadable(self, plugins: Shipment, nodes: Sequence[Node]) -> None:
        request = {"do": "load", "nodes": [node.name for node in nodes], "plugins": plugins.model_dump()}
        found = self._answer(request) if plugins.needed else {}
        if lines := [f"on {node}, {fault}" for node, faults in found.items() for fault in faults]:
            raise InputError(
                "--address: a plugin does not load. Install what it imports on every "
                f"node.\n{first_few(lines)}"
            )

    def execute(self, plan: Plan, plugins: Shipment, callbacks: Sequence[Any], emit: Emit) -> None:
        """Runs a plan's tasks. If the driver dies, this returns early, and some tasks get no last event."""
        tasks = [task.model_dump(mode="json") for task in plan.tasks]
        request = {"do": "execute", "tasks": tasks, "trials_at_once": plan.trials_at_once}
        for reply in self._tune(request, plan.out, plugins, callbacks):
            emit(Event.model_validate(reply["event"]))

    def search(
        self,
        job: SearchJob,
        size: TrialSize,
        plugins: Shipment,
        callbacks: Sequence[Any],
        record: Callable[[int, SearchTrial], None],
    ) -> list[Any]:
        """Runs a row's search, and returns Tune's results. If the driver dies, there are none."""
        results, at_once = [], job.resources.trials_at_once(size)
        request = {"do": "search", "job": carried.pack([job, size]), "trials_at_once": at_once}
        for reply in self._tune(request, job.out, plugins, callbacks):
            if "trial" in reply:
                record(reply["number"], SearchTrial.model_validate(reply["trial"]))
            else:
                results = carried.unpack(reply["results"])
        return results

    def _tune(
        self, request: dict[str, Any], out: Path, plugins: Shipment, callbacks: Sequence[Any]
    ) -> Iterator[dict[str, Any]]:
        """Has the driver run Tune, which is its last request, and yields what it reports meanwhile."""
        with ExitStack() as stack:
            storage = self._home
            if callbacks:  # they may write into the trials' folders
                storage = out / "tune" / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
            elif self._address:  # Tune wants a folder that every node sees
                shared = tempfile.TemporaryDirectory(prefix=".tune-", dir=out, ignore_cleanup_errors=True)
                storage = Path(stack.enter_context(shared))
            request = request | {
                "callbacks": carried.pack(callbacks),
                "process": TrialProcess.like_this_one(plugins, local=not self._address).model_dump(),
                "storage": str(storage),
            }
            for reply in self._replies(request):
                if "answer" in reply:
                    carried.update(callbacks, reply["answer"])
                else:
                    yield reply

    def _answer(self, request: dict[str, Any]) -> Any:
        for reply in self._replies(request):
            return reply["answer"]
        raise InputError(f"--address: Ray stopped while joining {self._address}. See {self._log}")

    def _replies(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        assert self._driver.stdin is not None
        assert self._driver.stdout is not None
        with suppress(BrokenPipeError):  # the driver has ended, but its reason may still be in the pipe
            print(json.dumps(request), file=self._driver.stdin, flush=True)
        for line in self._driver.stdout:
            if not line.endswith("\n"):  # the driver was killed in the middle of a reply
                return
            if "refusal" in (reply := json.loads(line)):
                raise InputError(reply["refusal"])
            yield reply


@contextmanager
def ray_session(out: Path, place: Node | str) -> Iterator[Session]:
    """Starts a driver, and afterwards ends every process that it started.

    Args:
        out: The output folder, which gets Ray's log.
        place: This machine, to start a private Ray on it, or the address of a cluster to join.
    """
    address, log = place if isinstance(place, str) else None, OutputFolder(out).log("ray")
    argument = place if isinstance(place, str) else place.model_dump_json()
    with private_home() as home:
        environment = private_environment(home) if address is None else cluster_environment(address)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as log_file:
            driver = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "gcdbench.grid.ray.driver",
                    argument,
                    str(Path.cwd()),
                    str(Path.home()),
                ],
                env=environment,
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                start_new_session=True,  # keeps Ctrl-C from Tune, which would report success
            )
        with suppress(BrokenPipeError), driver:
            try:
                yield Session(driver, home, log, address)
            finally:
                end_session(driver.pid)

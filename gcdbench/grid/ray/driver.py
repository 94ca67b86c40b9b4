"""The child process that owns Ray: requests come on standard input, and replies leave on standard output.

`session.ray_session` starts it, in the environment that keeps a local Ray private.
"""

import json
import os
import queue
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from gcdbench.core.errors import InputError
from gcdbench.core.startup import collect_garbage_rarely
from gcdbench.engine.resources import Node
from gcdbench.grid.ray import callbacks as carried
from gcdbench.grid.ray.launch import BOOTSTRAP, end_session
from gcdbench.grid.tasks import Task

_OBJECT_STORE_BYTES = 200 * 2**20
_SECONDS_TO_JOIN = 60


def main(place: str, folder: str, real_home: str) -> None:
    collect_garbage_rarely()
    scratch, requests = Path.cwd(), queue.SimpleQueue[dict[str, Any]]()
    # Keep the pipe for replies, and send whatever Ray prints to the log.
    pipe = os.dup(sys.stdout.fileno())  # a bare descriptor, since Tune pickles what holds it
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(**content: Any) -> None:
        with open(pipe, "w", closefd=False) as file:
            print(json.dumps(content), file=file)

    def refuse(message: str) -> None:
        reply(refusal=message)
        os._exit(2)

    threading.Thread(target=_read_until_the_parent_ends, args=(requests, scratch), daemon=True).start()
    if place.startswith("{"):
        _start(Node.model_validate_json(place))
    else:
        _join(place, refuse)
    # Ray's own processes have started. Callbacks look for their settings where the caller would.
    os.environ["HOME"] = real_home
    os.chdir(folder)

    import ray

    from gcdbench.grid.ray import nodes, trials, tuning
    from gcdbench.grid.ray.process import TrialProcess
    from gcdbench.grid.ray.shipping import Shipment

    try:
        while (request := requests.get())["do"] not in ("execute", "search"):
            if request["do"] == "describe":
                reply(answer=nodes.describe())
            elif request["do"] == "look":
                reply(answer=nodes.look(request["nodes"], request["paths"]))
            else:
                reply(answer=nodes.load(request["nodes"], Shipment.model_validate(request["plugins"])))
        # By default Tune waits for one worker to have started before it starts the next.
        os.environ.setdefault("TUNE_MAX_PENDING_TRIALS_PG", str(request["trials_at_once"]))
        callbacks = carried.unpack(request["callbacks"])
        setting = TrialProcess.model_validate(request["process"]), request["storage"], callbacks
        if request["do"] == "execute":
            tasks = [Task.model_validate(task) for task in request["tasks"]]
            trials.tune_tasks(tasks, *setting, lambda event: reply(event=event.model_dump()))
        else:
            job, size = carried.unpack(request["job"])
            results = tuning.tune_search(
                job, size, *setting, lambda number, trial: reply(number=number, trial=trial.model_dump())
            )
            reply(results=carried.pack(results))
        reply(answer=carried.pack([carried.plain_state(callback) for callback in callbacks]))
    except InputError as error:
        refuse(str(error))
    finally:
        if not place.startswith("{"):
            ray.shutdown()  # a private Ray is ended by the parent, which is quicker


def _start(node: Node) -> None:
    home = Path.home()
    if os.environ.get("RAY_TMPDIR") != str(home) or not (home / BOOTSTRAP).exists():
        sys.exit("This module is started by `gcdbench grid`, which prepares a private HOME for Ray.")
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=int(node.cpus),
        num_gpus=int(node.gpus),
        _memory=node.memory,  # Ray's own count misses SLURM's limit
        object_store_memory=_OBJECT_STORE_BYTES,
    )


def _join(address: str, refuse: Any) -> None:
    import ray

    fix = "Check the address, that Ray's version is the cluster's, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
    timeout = threading.Timer(
        _SECONDS_TO_JOIN, refuse, [f"--address: Ray does not answer at {address}. {fix}"]
    )
    timeout.start()
    try:
        ray.init(address=address)
    except Exception as error:  # Ray's own, gRPC's and the system's
        refuse(f"--address: cannot join {address} ({str(error).strip().partition(chr(10))[0]}). {fix}")
    timeout.cancel()


def _read_until_the_parent_ends(requests: "queue.SimpleQueue[dict[str, Any]]", scratch: Path) -> None:
    """Queues requests, and cleans up when standard input closes, as it does even if the parent is killed."""
    with open(sys.stdin.fileno(), closefd=False) as lines:
        for line in lines:
            if line.endswith("\n"):
                requests.put(json.loads(line))
    end_session(os.getpid())
    if (scratch / BOOTSTRAP).exists() and (scratch / "token").exists():
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    sys.stderr.flush()
    os._exit(0)

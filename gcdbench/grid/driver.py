"""The child process that owns Ray: tasks come on standard input, and events leave on standard output.

`local.execute_on_ray` starts it, in the environment that keeps Ray private.
"""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

from gcdbench.grid.local import descendants, end_processes
from gcdbench.tasks import Event, Task

_OBJECT_STORE_BYTES = 100 * 2**20


def main() -> None:
    home = Path.home()
    if os.environ.get("RAY_TMPDIR") != str(home) or not (home / "ray_bootstrap_config.yaml").exists():
        sys.exit("This module is started by `gcdbench grid`, which prepares a private HOME for Ray.")
    # Keep the pipe for events, and send whatever Ray prints to the log.
    events = os.dup(sys.stdout.fileno())  # a bare descriptor, since Tune pickles what holds it
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, args=(home,), daemon=True).start()

    import ray

    from gcdbench.grid.trials import tune_tasks

    def emit(event: Event) -> None:
        os.write(events, f"{event.model_dump_json()}\n".encode())

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=request["cpus"],
            num_gpus=request["gpus"],
            object_store_memory=_OBJECT_STORE_BYTES,
        )
        tasks = [Task.model_validate(task) for task in request["tasks"]]
        tune_tasks(tasks, min(1, request["gpus"]), request["home"], home / "tune", emit)
    finally:
        started = descendants(os.getpid())
        ray.shutdown()
        end_processes(started)


def _end_with_parent(home: Path) -> None:
    """Standard input closes when the parent ends, however it does."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    end_processes(descendants(os.getpid()))
    shutil.rmtree(home, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()

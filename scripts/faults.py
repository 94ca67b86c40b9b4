"""Kills a grid's command, Ray driver or worker at seeded moments, and calls the command again each time.

Usage: python scripts/faults.py [--kills 30] [--seed 0]

It fails unless the scores equal an undisturbed grid's, each run is listed once, no finished stage was made
again, and no process was left. It kills only what it started, by id. `gcdbench grid` keeps its Ray private.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import gcdbench
from gcdbench.grid.launch import session_members
from gcdbench.integrity import is_held

STAGES = {
    "bank": "cache/banks/*/view-*.json",
    "primitives": "cache/primitives/*/primitives.json",
    "masks": "cache/primitives/*/masks-*.json",
    "estimate": "out/estimates/*.json",
    "training": "out/trainings/*/training.json",
    "evaluation": "out/runs/*/record.json",
}
VICTIMS = ("worker", "command", "Ray driver")
KILLS_A_GRID, PATIENCE = 15, 300


def config(*, short: bool) -> dict[str, object]:
    return {
        "dataset": {"name": "digits", "images_per_class": 8 if short else 40},
        "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
        "method": {"name": "simgcd", "hidden_width": 32},
        "ffn": {"primitives": {"epochs": 20 if short else 60}},
        "training": {"epochs": 6, "batch_size": 32, "views": 2 if short else 4},
        "num_classes": "estimate",
        "estimator": {"max_classes": 30},
        "seeds": [0] if short else [0, 1, 2],
        "grid": {"ffn": ["standard", "consensus"], "evaluator": ["classifier", "ss-kmeans"]},
    }


class Grid:
    """One output folder with its own cache."""

    def __init__(self, folder: Path, settings: dict[str, object]) -> None:
        self.folder, self.log = folder, folder / "output.txt"
        self.finished: dict[Path, tuple[int, int]] = {}
        folder.mkdir()
        (folder / "grid.yaml").write_text(json.dumps(settings))

    def call(self, verb: str = "grid") -> subprocess.Popen[bytes]:
        with self.log.open("a") as log:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "gcdbench",
                    verb,
                    "grid.yaml",
                    "--out",
                    "out",
                    "--cpus-per-trial",
                    "1",
                ],
                cwd=self.folder,
                env=os.environ | {"GCDBENCH_CACHE": str(self.folder / "cache"), "CUDA_VISIBLE_DEVICES": ""},
                stdout=log,
                stderr=log,
            )

    def count_finished(self) -> int:
        for path in (path for pattern in STAGES.values() for path in self.folder.glob(pattern)):
            version = path.stat().st_ino, path.stat().st_mtime_ns
            require(self.finished.setdefault(path, version) == version, f"{path} was made twice")
        return len(self.finished)

    def under_way(self) -> dict[Path, str]:
        """The stage behind each lock that is held."""
        locks = {stage: "{}/.{}.lock".format(*pattern.rsplit("/", 1)) for stage, pattern in STAGES.items()}
        return {
            path: stage for stage, lock in locks.items() for path in self.folder.glob(lock) if is_held(path)
        }

    def results(self) -> list[object]:
        records = map(gcdbench.RunRecord.read, sorted(self.folder.glob(STAGES["evaluation"])))
        runs = [(each.hash, each.scores, each.metrics, each.history, each.files) for each in records]
        listed = [(run.hash, run.state) for run in gcdbench.status(self.folder / "out")]
        require(sorted(listed) == [(run[0], "done") for run in runs], f"the runs are listed as {listed}")
        return [runs, (self.folder / "out/leaderboard.csv").read_text()]


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def wait_for(condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"no {what} within {seconds} s")
        time.sleep(0.01)


def strike(grid: Grid, command: subprocess.Popen[bytes], after: int, delay: float, victim: str) -> str | None:
    """Gives the stage that was hit, or None if the grid ended first."""
    wait_for(
        lambda: command.poll() is not None or (grid.count_finished() >= after and grid.under_way()), "stage"
    )
    time.sleep(delay)
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess, ValueError):
            (driver,) = psutil.Process(command.pid).children()
            workers = [
                each for each in session_members(driver.pid) if each.name().startswith("ray::Implicit")
            ]
            locks = grid.under_way()
            for worker in workers:
                if hit := [
                    locks[Path(file.path)] for file in worker.open_files() if Path(file.path) in locks
                ]:
                    _kill(grid, command, driver, {"worker": worker, "Ray driver": driver}.get(victim))
                    return hit[0]
        time.sleep(0.01)
    return None


def _kill(
    grid: Grid, command: subprocess.Popen[bytes], driver: psutil.Process, victim: psutil.Process | None
) -> None:
    retries = grid.log.read_text().count("tried again")
    (victim or command).kill()
    if victim not in (None, driver):  # the grid outlives a worker, and is then told to stop
        wait_for(lambda: grid.log.read_text().count("tried again") > retries, "retry")
        command.terminate()
    expected = -9 if victim is None else 1 if victim == driver else 143
    wait_for(
        lambda: command.poll() is not None and not session_members(driver.pid), "end of all processes", 15
    )
    require(command.returncode == expected, f"the status was {command.returncode}, not {expected}")


def disturb(grid: Grid, moments: list[tuple[int, float, str]], hits: Counter[str]) -> None:
    """Calls the command until it ends by itself, striking at each moment in turn."""
    while True:
        command = grid.call()
        try:
            if moments and (stage := strike(grid, command, *moments[0])):
                after, _, victim = moments.pop(0)
                hits[stage] += 1
                print(f"killed the {victim} in a {stage} stage, aiming after {after} stages", flush=True)
                continue
            require(command.wait(PATIENCE) == 0, f"the last call failed:\n{grid.log.read_text()}")
            grid.count_finished()
            return
        finally:
            command.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws, hits, resumed = random.Random(options.seed), Counter[str](), 0
    short = options.kills < KILLS_A_GRID
    with tempfile.TemporaryDirectory() as scratch:
        calm = Grid(Path(scratch).resolve() / "calm", config(short=short))
        require(calm.call("run").wait() == 0, f"the undisturbed grid failed:\n{calm.log.read_text()}")
        stages, number = calm.count_finished(), 0
        while left := options.kills - hits.total():
            # One moment in each equal share of the stages, so that early and late ones are hit.
            count = min(left, KILLS_A_GRID)
            moments = [
                (
                    int((n + draws.random()) / count * (stages - 3)),
                    2 * draws.random() ** 2 / (4 if short else 1),
                    VICTIMS[(hits.total() + n) % 3],
                )
                for n in range(count)
            ]
            grid = Grid(calm.folder.with_name(f"disturbed {(number := number + 1)}"), config(short=short))
            disturb(grid, moments, hits)
            require(grid.results() == calm.results(), "the results differ from the undisturbed grid's")
            require(
                "Traceback" not in grid.log.read_text(), f"a traceback was shown:\n{grid.log.read_text()}"
            )
            resumed += grid.log.read_text().count("resumed after")
    print(
        f"Passed: {hits.total()} kills in {number} grids, by stage {dict(hits)}; {resumed} resumed "
        "checkpoints."
    )


if __name__ == "__main__":
    main()

"""Kills a grid's command, Ray driver or worker at seeded moments, and calls the command again each time.

Usage: python scripts/faults.py [--kills 30] [--seed 0] [--search]

It fails unless the scores equal an undisturbed grid's, each run is listed once, no finished stage was made
again, and no process was left. With --search it kills a search instead, whose ended trials must stay as
they are. It kills only what it started, by id. `gcdbench grid` keeps its Ray private.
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
from typing import NamedTuple

import pandas as pd
import psutil

import gcdbench
from gcdbench.grid.ray.launch import session_members
from gcdbench.store.integrity import is_held
from gcdbench.store.records import SearchRecord, SearchTrial

STAGES = {
    "bank": "cache/banks/*/view-*.json",
    "primitives": "cache/primitives/*/primitives.json",
    "masks": "cache/primitives/*/masks-*.json",
    "estimate": "out/estimates/*.json",
    "training": "out/trainings/*/training.json",
    "evaluation": "out/runs/*/record.json",
}
VICTIMS = ("worker", "command", "Ray driver")
LONG_STAGES = {"bank": 1.5, "primitives": 5.0, "training": 3.0}
"""How many seconds into one a kill may come. The others are struck at once."""
MOST_GRIDS, PATIENCE, SAMPLES = 4, 300, 12


class Moment(NamedTuple):
    stage: str
    after: int
    """How many stages of its kind are finished."""
    delay: float
    victim: str


def config(*, short: bool) -> dict[str, object]:
    return {
        "dataset": {"name": "digits", "images_per_class": 8 if short else 40},
        "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
        "method": {"name": "simgcd", "hidden_width": 32},
        "ffn": {"init": "slice", "primitives": {"epochs": 2 if short else 60}},
        "training": {"epochs": 6, "batch_size": 32, "views": 2 if short else 4},
        "seeds": [0] if short else [0, 1, 2],
        "grid": {"ffn": ["standard", "consensus"], "evaluator": ["classifier", "ss-kmeans"]},
    } | ({} if short else {"num_classes": "estimate", "estimator": {"max_classes": 30}})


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

    def count_finished(self) -> Counter[str]:
        found = {path: stage for stage, pattern in STAGES.items() for path in self.folder.glob(pattern)}
        for path in found:
            version = path.stat().st_ino, path.stat().st_mtime_ns
            require(self.finished.setdefault(path, version) == version, f"{path} was made twice")
        return Counter(found.values())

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
        table = pd.read_csv(self.folder / "out/leaderboard.csv", dtype=str)
        return [runs, table.drop(columns="seconds").to_csv()]


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def wait_for(condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"no {what} within {seconds} s")
        time.sleep(0.01)


def strike(grid: Grid, command: subprocess.Popen[bytes], moments: list[Moment]) -> Moment | None:
    """At the first of the moments to come. Gives None if the grid ended before any."""
    since: dict[Path, float] = {}
    deadline = time.monotonic() + PATIENCE
    while command.poll() is None:
        time.sleep(0.005)
        require((now := time.monotonic()) < deadline, "the grid hangs")
        finished = grid.count_finished()
        for lock, stage in grid.under_way().items():
            seconds = now - since.setdefault(lock, now)
            due = [
                m for m in moments if m.stage == stage and finished[stage] >= m.after and seconds >= m.delay
            ]
            with suppress(psutil.NoSuchProcess):
                if due and _kill_at(lock, grid, command, due[0].victim):
                    return due[0]
    return None


def _kill_at(lock: Path, grid: Grid, command: subprocess.Popen[bytes], victim: str) -> bool:
    if not (children := psutil.Process(command.pid).children()):
        return False  # the lock is that of a killed worker, which the system is still taking down
    driver = children[0]
    for worker in session_members(driver.pid):
        if worker.name().startswith("ray::Implicit") and str(lock) in (
            file.path for file in worker.open_files()
        ):
            _kill(grid, command, driver, {"worker": worker, "Ray driver": driver}.get(victim))
            return True
    return False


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


def disturb(grid: Grid, moments: list[Moment]) -> None:
    """Calls the command until it ends by itself, and takes out of `moments` those that it struck at."""
    while True:
        command = grid.call()
        try:
            if not (moment := strike(grid, command, moments)):
                require(command.returncode == 0, f"the last call failed:\n{grid.log.read_text()}")
                grid.count_finished()
                return
            moments.remove(moment)
            print(
                f"killed the {moment.victim} in {moment.stage} {moment.after + 1} or a later one", flush=True
            )
        finally:
            command.kill()


def draw_moments(count: int, seed: int, stages: Counter[str], longest_delay: float) -> list[Moment]:
    """Every kind of stage in turn, with every kind of victim."""
    draws, kinds = random.Random(seed), [*LONG_STAGES, *(kind for kind in STAGES if kind not in LONG_STAGES)]
    if count < len(LONG_STAGES):
        kinds = ["training", "bank"]
    moments = []
    for number in range(count):
        turn, place = divmod(number, len(kinds))
        stage = kinds[place]
        delay = draws.uniform(0, longest_delay * LONG_STAGES.get(stage, 0))
        moments.append(
            Moment(stage, draws.randrange(stages[stage]), delay, VICTIMS[(turn + place) % len(VICTIMS)])
        )
    return moments


def disturb_a_search(folder: Path) -> None:
    """Kills the command and then Ray's driver, each after some more trials have ended."""
    space = {"training.lr": {"loguniform": [0.001, 0.3]}, "ffn.K": {"choice": [2, 3]}}
    search = {"space": space, "samples": SAMPLES, "algorithm": "optuna", "scheduler": "asha"}
    grid = Grid(
        folder, config(short=False) | {"seeds": [0], "grid": {"ffn": ["consensus"]}, "search": search}
    )

    def ended() -> list[SearchTrial]:
        records = map(SearchRecord.read, folder.glob("out/validation/searches/*.json"))
        return [trial for record in records for trial in record.trials if trial.has_ended]

    kept: list[SearchTrial] = []
    for victim in ("command", "Ray driver"):
        command, wanted = grid.call(), len(kept) + 2
        try:
            wait_for(lambda wanted=wanted: len(ended()) >= wanted, "trials")
            (driver,) = psutil.Process(command.pid).children()
            _kill(grid, command, driver, driver if victim == "Ray driver" else None)
        finally:
            command.kill()
        require(all(trial in ended() for trial in kept), "a trial that had ended was changed")
        require(len(kept := ended()) < SAMPLES, "the search ended before it was killed")
        require(not grid.count_finished()["evaluation"], "an interrupted search trained a winner")
        print(f"killed the {victim} after {len(kept)} trials", flush=True)
    for _ in range(2):
        require(grid.call().wait() == 0, f"the last call failed:\n{grid.log.read_text()}")
        require(all(trial in ended() for trial in kept), "a trial that had ended was changed")
        require(len(kept := ended()) == SAMPLES, f"there are {len(kept)} trials, not {SAMPLES}")
        require(grid.count_finished()["evaluation"] == 1, "there is not exactly one winner")
    require("Traceback" not in grid.log.read_text(), f"a traceback was shown:\n{grid.log.read_text()}")
    print(f"Passed: a search of {SAMPLES} trials was killed twice.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", action="store_true")
    options = parser.parse_args()
    if options.search:
        with tempfile.TemporaryDirectory() as scratch:
            return disturb_a_search(Path(scratch).resolve() / "search")
    short, resumed = options.kills < len(STAGES), 0
    with tempfile.TemporaryDirectory() as scratch:
        calm = Grid(Path(scratch).resolve() / "calm", config(short=short))
        require(calm.call("run").wait() == 0, f"the undisturbed grid failed:\n{calm.log.read_text()}")
        moments = draw_moments(options.kills, options.seed, calm.count_finished(), 0.05 if short else 1)
        for number in range(1, MOST_GRIDS + 1):
            grid = Grid(calm.folder.with_name(f"disturbed {number}"), config(short=short))
            disturb(grid, moments)
            require(grid.results() == calm.results(), "the results differ from the undisturbed grid's")
            require(
                "Traceback" not in grid.log.read_text(), f"a traceback was shown:\n{grid.log.read_text()}"
            )
            resumed += grid.log.read_text().count("resumed after")
            if not moments:
                break
            moments = [
                moment._replace(after=0, delay=moment.delay / 2) for moment in moments
            ]  # they were missed
    require(not moments, f"these moments never came: {moments}")
    print(f"Passed: {options.kills} kills in {number} grids, which resumed {resumed} checkpoints.")


if __name__ == "__main__":
    main()

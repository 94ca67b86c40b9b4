"""Failures, `status`, `cache`, signals, and commands that share a folder."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import gcdbench
from gcdbench.api.watcher import Watcher
from gcdbench.components.evaluators.kmeans import KMeans
from gcdbench.engine.train.loop import Trainer
from support import ROOT, tiny_config
from trees import write


def out_of_memory(*arguments):
    torch.empty(2**50)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: {"loss": torch.tensor(torch.nan)}, "loss is not finite"),
        (out_of_memory, "Memory ran out"),
    ],
    ids=["exception", "nan", "memory"],
)
def test_a_failed_seed_is_recorded_kept_out_of_the_mean_and_tried_again(fault, cause, cli, out, monkeypatch):
    config, step = write("c.yaml", json.dumps(tiny_config(seeds=[0, 1, 2]))), Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, batch: (fault if self.seed == 1 else step)(self, batch))
        status, printed = cli("run", config, "--out", out)
    assert status == 1
    assert re.search(f"(?s)seeds 2 of 3.*missing-seeds.*Failed: simgcd standard seed=1: .*{cause}", printed)
    row, done = (
        gcdbench.leaderboard(out).iloc[0],
        map(gcdbench.RunRecord.read, out.glob("runs/*/record.json")),
    )
    assert (row["seeds"], row["seeds_asked"]) == (2, 3)
    assert row["all"] == pytest.approx(sum(record.scores.all for record in done) / 2, abs=0.01)

    status, printed = cli("status", out.rename("moved"))
    assert (status, printed.splitlines()[-1]) == (0, "3 runs: 2 done, 0 running, 1 failed, 0 missing.")
    assert (
        "Traceback"
        in Path(re.search(f"failed +simgcd standard seed=1: .*{cause}.* See (.*)", printed)[1]).read_text()
    )
    status, printed = cli("run", config, "--out", "moved")
    assert (status, printed.splitlines()[0]) == (0, "3 runs: 2 done, 1 to run.")
    assert "missing-seeds" not in printed
    assert not [*Path("moved/failures").iterdir(), *Path("moved/logs").iterdir()]


def test_a_failed_evaluator_leaves_the_others_of_its_training(out, monkeypatch):
    monkeypatch.setattr(KMeans, "assign", lambda *_: 1 / 0)
    gcdbench.run(tiny_config(grid={"evaluator": ["kmeans", "classifier"]}), out)
    assert [run.state for run in gcdbench.status(out)] == ["failed", "done"]


def test_status_and_prune_see_a_running_grid_and_a_pruned_cache_is_made_again(out):
    class Onlooker(Watcher):
        def planned(self, plan):
            self.seen, self.first = [], next(task.key for task in plan.tasks if task.kind == "training")

        def happened(self, event):
            if event.task == self.first and (event.metrics.get("epoch") == 0 or event.state == "done"):
                freed = gcdbench.prune_cache(older_than=0)
                self.seen.append(([run.state for run in gcdbench.status(out)], freed > 0))

    onlooker = Onlooker()
    assert len(gcdbench.run(tiny_config(seeds=[0, 1]), out, _watcher=onlooker).records) == 2
    assert onlooker.seen == [(["running", "missing"], False), (["done", "missing"], True)]


def test_the_cache_is_listed_and_pruned(cli, out, tmp_path):
    gcdbench.run(tiny_config(ffn="consensus"), out)
    status, printed = cli("cache")
    assert (status, cli("cache", "list")[1]) == (0, printed)
    for words in ("crop views of 80 images, tiny at 16 px", "centre views", "primitives, K=8", "3 entries"):
        assert words in printed
    old, named, kept = gcdbench.list_cache()
    mine, aside = (
        write(tmp_path / "cache/banks/mine/notes.txt", "x"),
        write(kept.folder / "a.damaged", "12345"),
    )
    os.utime(old.folder, (0, time.time() - 10 * 86_400))

    assert (gcdbench.prune_cache(), aside.exists(), len(gcdbench.list_cache())) == (5, False, 3)
    assert cli("cache", "prune", "../banks")[0] == 2
    assert cli("cache", "prune", named.folder.name, "--older-than", 9)[0] == 0
    assert [entry.folder for entry in gcdbench.list_cache()] == [kept.folder]
    assert "Left: 0 entries" in cli("cache", "prune", "--all")[1]
    assert mine.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("swallowed", [False, True])
def test_a_signal_says_how_to_go_on_and_never_exits_with_0(number, swallowed, cli, out, monkeypatch):
    step = Trainer.step

    def interrupted(self, batch):
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            if not swallowed:
                raise
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    status, printed = cli("run", write("c.yaml", json.dumps(tiny_config())), "--out", out)
    assert (status, printed.splitlines()[-1]) == (
        128 + number,
        "Stopped: finished work is kept. Call the same command again to go on.",
    )


SHARER = """
import json, sys, time
import gcdbench, support
from gcdbench.engine.views import bank
from gcdbench.engine.stages import evaluation
from gcdbench.engine.stages import training

for stage in (bank.BankView, training.Training, evaluation.Evaluation):
    def make(self, progress, original=stage.make):
        print(self.key, flush=True)
        time.sleep(1000 if sys.argv[1] == "hangs" else 0.1)
        original(self, progress)
    stage.make = make
print("ready", flush=True)
input()
sys.exit(len(gcdbench.run(support.tiny_config(seeds=[0, 1, 2, 3]), "out").records) != 4)
"""


def test_two_commands_share_the_work_and_a_dead_owners_lock_does_not_block():
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
    doomed, *sharers = processes = [
        subprocess.Popen([sys.executable, "-c", SHARER, role], env=environment, **options)
        for role in ("hangs", "", "")
    ]
    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        print(file=doomed.stdin, flush=True)
        abandoned = doomed.stdout.readline().strip()
        for process in sharers:
            print(file=process.stdin, flush=True)
        # Either may take every free stage, so only the first to begin one is waited for.
        assert select.select([process.stdout for process in sharers], [], [], 120)[0]
        doomed.kill()
        counts = Counter(key for process in sharers for key in process.stdout.read().split())
        assert [process.wait() for process in sharers] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert (len(counts), set(counts.values()), abandoned in counts) == (4 + 4 + 4, {1}, True)
    assert Path("out/leaderboard.csv").read_text() == gcdbench.leaderboard("out").to_csv(index=False)

"""Failures, `status`, `cache`, signals, and commands that share a folder."""

import json
import multiprocessing
import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import gcdbench
from gcdbench.api.watcher import Watcher
from gcdbench.components.evaluators.kmeans import KMeans
from gcdbench.engine.stages.evaluation import Evaluation
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.views.bank import BankView
from support import tiny_config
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
    gcdbench.run(tiny_config(ffn="consensus", ffn__init="beside"), out)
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


def share_the_grid(made, *, hangs):
    """Runs in a forked process, and puts the key of each stage that it begins into the queue `made`."""
    for stage in (BankView, Training, Evaluation):

        def make(self, progress, original=stage.make):
            made.put(self.key)
            time.sleep(1000 if hangs else 0.1)
            original(self, progress)

        stage.make = make
    assert len(gcdbench.run(tiny_config(seeds=[0, 1, 2, 3]), "out", cpus_per_trial=1).records) == 4


@pytest.mark.slow
def test_two_commands_share_the_work_and_a_dead_owners_lock_does_not_block():
    forking = multiprocessing.get_context("fork")  # a fresh process would take seconds to import torch
    begun, made = forking.Queue(), forking.Queue()
    doomed, *sharers = processes = [
        forking.Process(target=share_the_grid, args=[queue], kwargs={"hangs": queue is begun})
        for queue in (begun, made, made)
    ]
    try:
        doomed.start()
        abandoned = begun.get(timeout=120)
        for process in sharers:
            process.start()
        # Either may take every free stage, so only the first to begin one is waited for.
        counts = Counter([made.get(timeout=120)])
        doomed.kill()
        for process in sharers:
            process.join(120)
        assert [process.exitcode for process in sharers] == [0, 0]
        while not made.empty():
            counts[made.get()] += 1
    finally:
        for process in (process for process in processes if process.pid):
            process.kill()
            process.join()
    assert (len(counts), set(counts.values()), abandoned in counts) == (4 + 4 + 4, {1}, True)
    assert Path("out/leaderboard.csv").read_text() == gcdbench.leaderboard("out").to_csv(index=False)

"""Runs that train together: a run's result is the same alone, in any group and after a kill."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gcdbench
from gcdbench import InputError, RunSpec
from gcdbench.components.network.prefix import Prefix
from gcdbench.config.paths import nest
from gcdbench.engine import checkpoints, group
from gcdbench.engine.resources import Node, Resources
from gcdbench.engine.train.loop import Trainer
from gcdbench.extend import Addon, Crop, SimGCD, Term
from gcdbench.grid.planner import make_plan
from gcdbench.grid.tasks import Event, Schedule
from support import METHODS, ROOT, tiny_config, tiny_spec
from trees import write

LIVE = {"training__views": "live", "training__epochs": 3, "training__eval_every": 2}
EAGC = {"addons": ["eagc"], "addons__eagc__reference_epochs": 1}
MIXED = [
    *({"method": method} for method in METHODS),
    {"method": "selex", "training__lr": 0.01},
    {"method": "cms", "backbone__trained_blocks": 1},
    {"backbone__trained_blocks": 3, "training__epochs": 2},
    {"ffn": "consensus"},
    {"ffn": "moe", "training__optimizer": "adamw", "training__lr": 0.001},
    {"addons": ["bia", "lora"]},
    EAGC,
]


def specs(*changes, **common):
    return [tiny_spec(**LIVE | common | own) for own in changes]


def results(folder):
    """The weights and outputs of every training, and the history and scores of every run."""
    tensors = {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.safetensors")}
    records = (json.loads(path.read_text()) for path in Path(folder).glob("runs/*/record.json"))
    return tensors | {record["hash"]: (record["history"], record["scores"]) for record in records}


def finished(runs, folder, **options):
    assert not gcdbench.run(runs, folder, **options).failures
    return results(folder)


@pytest.fixture
def passes(monkeypatch):
    """Counts the rows that pass the frozen blocks, by the cuts that were asked for."""
    counts, tokens_at = Counter(), Prefix.tokens_at
    # The check for a collapse embeds the labelled images too, once in a process.
    monkeypatch.setattr("gcdbench.engine.stages.training.pretrained_diagnostics", lambda *_: {})

    def counted(self, pixels, cuts, **options):
        counts[tuple(sorted(cuts))] += len(pixels)
        return tokens_at(self, pixels, cuts, **options)

    monkeypatch.setattr(Prefix, "tokens_at", counted)
    return counts


KILLED = """
import json, os, signal, sys
import gcdbench, support, torch
from gcdbench.engine import checkpoints
from gcdbench.engine.train.loop import Trainer

checkpoints._LEAST_SECONDS_APART = checkpoints._WORK_PER_SAVING = 0
save, saved = checkpoints.Checkpoints.save, []

def save_and_die(self, state):
    save(self, state)
    saved.extend([self.key] * (len(state.get("history", ())) == 2))
    if len(saved) == 5:
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.Checkpoints.save = save_and_die
gcdbench.run([gcdbench.RunSpec.parse(each) for each in json.load(sys.stdin)], "killed")
"""


@pytest.mark.slow
def test_every_method_has_the_same_weights_alone_in_a_group_and_after_a_kill():
    runs = specs(*MIXED)
    assert max(gcdbench.plan(runs, "grouped", _in_parallel=False).group_sizes) > 10
    alone = finished(runs, "alone", together=1)
    assert len(alone) == 3 * len(MIXED)
    assert finished(runs, "grouped") == alone

    given = json.dumps([each.model_dump(mode="json") for each in runs])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)])}
    ended = subprocess.run([sys.executable, "-c", KILLED], input=given, text=True, env=environment)
    assert ended.returncode == -signal.SIGKILL
    saved = (checkpoints.Checkpoints(path, path.parent.name) for path in Path("killed").rglob("*.checkpoint"))
    assert {len(each.load(None)["history"]) for each in saved} == {1, 2}
    assert finished(runs, "killed") == alone


def test_bf16_runs_are_the_same_in_a_group():
    runs = specs({}, {"backbone__trained_blocks": 1}, {"ffn": "consensus"}, training__precision="bf16")
    assert finished(runs, "grouped") == finished(runs, "alone", together=1)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_sharing_the_frozen_blocks_equals_running_the_whole_network(precision, monkeypatch):
    runs = specs({"ffn": "consensus"}, {"method": "cms"}, training__precision=precision)
    shared = finished(runs, "shared")
    monkeypatch.setattr(Prefix, "is_as_pretrained", False)
    assert finished(runs, "whole") == shared


@pytest.mark.parametrize(("method", "embedded_views"), [("simgcd", 0), ("selex", 1), ("cms", 2)])
def test_a_group_passes_each_view_through_the_frozen_blocks_once(method, embedded_views, passes):
    finished(specs({}, {"training__lr": 0.01}, {"backbone__trained_blocks": 1}, method=method), "out")
    epochs, images, rows_in_an_epoch, scorings = 3, 80, 3 * 48, 2
    assert passes == {(1, 2): epochs * (rows_in_an_epoch + embedded_views * images) + scorings * images}


def test_a_member_that_resumes_later_is_joined_by_the_others(passes, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(checkpoints, "_WORK_PER_SAVING", 0)
    runs, batches = specs({}, {"backbone__trained_blocks": 1}, training__eval_every=0), Trainer.batches
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "batches", lambda self, epoch: interrupt() if epoch else batches(self, epoch))
        gcdbench.run(runs[0], "out")
    passes.clear()
    finished(runs, "out")
    assert passes == {(2,): 144, (1, 2): 2 * 144 + 80}


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def meddler(register):
    """Registers the add-on `meddler`, which calls a function in every step."""

    def make(meddle, set_up=lambda setup: None):
        @register("addon", "meddler")
        class Meddler(Addon):
            def __init__(self, params, setup):
                super().__init__(params, setup)
                set_up(setup)

            def before_epoch(self, epoch):
                self.embed = [epoch.embed_centre_crops]

            def loss(self, encoded, outputs, batch):
                return meddle(self, batch) or {}

        return {"addons": ["meddler"]}

    return make


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda self, batch: batch.epoch and 1 / 0, "ZeroDivisionError"),
        (lambda self, batch: batch.step and sys.exit(), "tried to exit"),
        (lambda self, batch: batch.step and os._exit(0), "tried to exit"),
        (lambda self, batch: {"wild": Term(1, torch.tensor(torch.nan))}, "not finite"),
    ],
    ids=["raises", "exits", "exits hard", "diverges"],
)
def test_a_member_that_fails_takes_no_other_with_it(fault, cause, meddler):
    sound, real_exit = [{"training__lr": 0.01}, {}], os._exit
    outcome = gcdbench.run(specs(sound[0], meddler(fault), sound[1]), "grouped")
    ((label, message),) = outcome.failures.items()
    assert "meddler" in label
    assert cause in message
    assert results("grouped") == finished(specs(*sound), "alone", together=1)
    assert os._exit is real_exit


@pytest.mark.parametrize(
    "meddling",
    [
        [lambda self, batch: batch.inputs.tokens.data.mul_(batch.inputs.pixels.zero_().sum()).any()],
        [lambda self, batch: {"noise": Term(0, torch.rand(()) + self.embed[0]()["features"].sum())}],
        [
            lambda self, batch: None,
            lambda setup: setup.encoder.prefix.register_forward_hook(lambda _, given, tokens: -tokens),
        ],
        [
            lambda self, batch: None,
            lambda setup: setup.encoder.prefix.model.blocks[0].mlp.fc1.weight.data.mul_(2),
        ],
    ],
    ids=["changes its inputs", "embeds within a step", "hooks the frozen blocks", "changes their weights"],
)
def test_what_a_plugin_does_reaches_no_other_member(meddling, meddler):
    runs = specs(meddler(*meddling), {})
    assert finished(runs, "grouped") == finished(runs, "alone", together=1)


def test_each_member_has_its_own_random_generators(register):
    @register("method", "noisy")
    class Noisy(SimGCD):
        def loss(self, encoded, batch):
            return super().loss(replace(encoded, features=torch.dropout(encoded.features, 0.5, True)), batch)

    runs, state = specs({}, {"training__lr": 0.01}, method="noisy"), torch.get_rng_state()
    assert finished(runs, "grouped") == finished(runs, "alone", together=1)
    assert torch.equal(state, torch.get_rng_state())


def test_an_augmentation_that_fails_is_the_cause_for_every_run_that_uses_it(register):
    @register("augmentation", "broken")
    class Broken(Crop):
        def __call__(self, image, size, random):
            raise ValueError("no view today")

    failures = gcdbench.run(specs({}, {"training__lr": 0.01}, augmentation="broken"), "out").failures
    assert ["no view today" in cause for cause in failures.values()] == [True, True]


def test_a_group_that_runs_out_of_memory_goes_on_in_smaller_ones(monkeypatch):
    runs, step, sizes = specs(*({"training__lr": 0.01 * n} for n in range(1, 5))), Trainer.step, []
    expected, together = finished(runs, "roomy"), group.together

    def greedy(self, batch):
        if sizes[-1] > 2:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return step(self, batch)

    monkeypatch.setattr(group, "together", lambda jobs: sizes.append(len(jobs)) or together(jobs))
    monkeypatch.setattr(Trainer, "step", greedy)
    assert (finished(runs, "tight"), sizes) == (expected, [4, 2, 2])


def test_ctrl_c_stops_a_member_in_the_middle_of_its_turn_and_frees_every_lock(meddler, out, request):
    def interrupt_and_spin(self, batch):
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for _ in range(3000):
            time.sleep(0.01)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        gcdbench.run(specs({}, meddler(interrupt_and_spin), {"training__lr": 0.01}), out)
    assert [run.state for run in gcdbench.status(out)] == ["missing"] * 3


def test_fail_fast_stops_the_whole_group(meddler, out):
    gcdbench.run(specs({}, meddler(lambda self, batch: 1 / 0)), out, fail_fast=True)
    assert sorted(run.state for run in gcdbench.status(out)) == ["failed", "missing"]


def test_a_members_time_is_its_share_of_the_groups(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr(group.time, "monotonic", lambda: now[0])

    def job():
        for _ in group.share((0, 0), "key", None, lambda wants: [wants] * 3):
            now[0] += 1
        seen.append(group.seconds())

    group.together([group.Job(job, group.alone)] * 4)
    assert seen == [3.0] * 4


def cub_sized(count, **changes):
    config = {"dataset": "digits", "backbone": "dino-vitb16", "method": "simgcd"}
    return [RunSpec.parse(config | nest({"training.lr": 0.01 * (1 + n)} | changes)) for n in range(count)]


def machine(cpus=16, gpus=1, card=24e9, memory=128e9):
    sizes = {"memory": int(memory), "gpu_memory": int(card) if gpus else 0}
    return Resources([Node(name="", cpus=cpus, gpus=gpus, cpu_bf16=True, gpu_bf16=True, **sizes)])


@pytest.mark.parametrize(
    ("resources", "options", "sizes"),
    [
        (machine(), {}, [12]),
        (machine(), {"together": 5}, [4, 4, 4]),
        (machine(), {"together": 1}, []),
        (machine(card=16e9), {}, [6, 6]),
        (machine(gpus=4), {}, [3, 3, 3, 3]),
        (machine(gpus=4), {"in_parallel": False}, [12]),
        (machine(cpus=2, gpus=0), {}, [6, 6]),
        (machine(cpus=1, gpus=0, memory=8e9), {}, [4, 4, 4]),
    ],
)
def test_groups_fit_the_memory_and_spread_over_the_cards_and_cores(resources, options, sizes, out):
    assert make_plan(cub_sized(12), out, resources, fetch=False, **options).group_sizes == sizes


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"training__batch_size": 20},
        {"augmentation__flip": False, "augmentation": "color-jitter"},
        {"method": "selex"},
        {"training__precision": "bf16"},
        {"training__views": 3},
        {"method": "sptnet"},
    ],
    ids=str,
)
def test_runs_that_draw_other_batches_are_not_grouped(change, out):
    assert gcdbench.plan(specs({}, {"training__lr": 0.01}, change), out, _in_parallel=False).group_sizes == [
        2
    ]


def test_a_group_whose_process_dies_is_halved_until_the_run_to_blame_is_alone(out):
    tasks = make_plan(cub_sized(4), out, machine(), fetch=False).tasks
    schedule, culprit, attempts, ended = Schedule(tasks), tasks[2].key, [], {}
    while members := [task.key for task in schedule.take()]:
        attempts.append(len(members))
        for key in members:
            for event in schedule.finish(Event(task=key, state="lost" if culprit in members else "done")):
                ended[key] = event.state
    assert sorted(attempts) == [1, 1, 1, 1, 2, 2, 4]
    assert list(ended.values()) == ["done", "done", "failed", "done"]


def test_the_command_says_what_trains_together_and_refuses_a_size_below_one(cli):
    config = tiny_config(training__views="live", grid={"training.lr": [0.1, 0.2, 0.3, 0.4]})
    file = write("c.yaml", json.dumps(config))
    assert "4 in 2 groups" in cli("run", file, "--dry-run", "--together", 2)[1]
    with pytest.raises(InputError, match="--together"):
        gcdbench.run(config, "out", together=0)

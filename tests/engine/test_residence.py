"""The paths that keep a GPU busy, as far as a CPU can show them."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gcdbench
from gcdbench import TrainingError
from gcdbench.checks.recording import waits_for_the_device
from gcdbench.components.clustering.kmeans import device_kmeans
from gcdbench.engine import hardware
from gcdbench.engine.resources import Node, Resources
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.views import ahead, arrays, resident
from gcdbench.engine.views.bank import BankView
from gcdbench.grid.planner import make_plan
from gcdbench.grid.worker import execute_all
from support import (
    METHODS,
    VARIANTS,
    assert_identical,
    make,
    stored,
    tiny_config,
    tiny_run,
    tiny_spec,
    tiny_trainer,
    weights_of,
)

PAIRS = [*((method, "standard") for method in METHODS), *(("simgcd", ffn) for ffn in VARIANTS[1:])]


@pytest.fixture
def views(out):
    stages = tiny_run(out).training.source.banks[0]
    make(*stages)
    return stages


def read(views, rows):
    """Reads some rows of each array, with the arrays taking turns in the batch."""
    places = np.arange(len(rows)) * len(views)
    parts = [arrays.Part(view, np.array(rows), places + first) for first, view in enumerate(views)]
    return list(arrays.read_batches([parts] * 2))[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("on_the_card", [0, 1, 3])
def test_a_batch_has_the_stored_rows(on_the_card, device, views, monkeypatch):
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 10**9)
    monkeypatch.setattr(arrays, "_CACHED_BYTES", 2000)
    for view in views[:on_the_card]:
        view.provide(unwatched)
    rows = [79, 0, 64, 63, 0]
    plain = torch.from_numpy(np.stack([np.load(view.path)[row] for row in rows for view in views])).float()
    assert_identical(read(views, rows), plain.to(device))

    for view in views:
        view.path.write_bytes(b"")
    if on_the_card == len(views):
        assert_identical(read(views, rows).cpu(), plain)
    else:
        with pytest.raises(TrainingError, match="cut short"):
            read(views, rows)


def test_reading_from_disk_opens_each_file_once_for_a_batch(views, monkeypatch):
    opened, open_file = [], Path.open
    monkeypatch.setattr(arrays, "_CACHED_BYTES", 2000)
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or open_file(path, *a, **k))
    read(views, range(20))
    assert opened == [view.path for view in views] * 2


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("share", "step", "room"), [(1, 4.5, 18.5), (0.5, 4.5, 7.5), (0.1, 3, 0), (0, 3, 0), (1, None, 11.5)]
)
def test_a_bank_may_take_what_a_step_leaves_of_the_trials_share(share, step, room, two_gpus, monkeypatch):
    """In GB, on a card of 24 of which 23 are free."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (23e9, 24e9))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)
    with hardware.using(1, gpu=share, reserved_bytes=step and step * 1e9):
        assert hardware.room_on_the_card() == room * 1e9


def test_the_prefetching_thread_uses_the_callers_gpu(two_gpus, monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
    torch.cuda.set_device(1)
    assert list(ahead.in_a_thread(lambda _: torch.cuda.current_device(), range(2))) == [1, 1]


def on_a_card(gigabytes):
    sizes = {"memory": 10**11, "gpu_memory": int(gigabytes * 1e9)}
    return Resources([Node(name="", cpus=1, gpus=1, cpu_bf16=False, gpu_bf16=False, **sizes)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_bank_that_fits_the_card_is_made_there_once_with_no_file(device, out, monkeypatch):
    specs = [tiny_spec(ffn="consensus", ffn__init="fitted", seed=seed) for seed in (0, 1)]
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 10**9)
    made, compute = [], BankView.compute
    monkeypatch.setattr(BankView, "compute", lambda self, rows: made.append(self.key) or compute(self, rows))
    plan, events = make_plan(specs, out, on_a_card(24), fetch=True), []
    assert (plan.cache_bytes, {task.kind for task in plan.tasks}) == (0, {"primitives", "fit", "training"})
    needs = {task.kind: set(next(iter(task.stages.values())).needs) for task in plan.tasks}
    assert needs["fit"] <= {task.key for task in plan.tasks if task.kind == "primitives"}
    assert needs["fit"]
    execute_all(plan, events.append)
    assert "failed" not in {event.state for event in events}
    assert (len(made), len(set(made)), list(Path().rglob("*.npy"))) == (4, 4, [])

    resident.release()
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 0)
    for record in gcdbench.run(specs, "from files").records if device == "cpu" else ():
        assert_identical(stored(out, record, "weights"), stored(Path("from files"), record, "weights"))


def test_a_bank_that_does_not_fit_the_card_is_planned_as_files(out):
    plan = make_plan([tiny_spec()], out, on_a_card(1), fetch=False)
    assert ([task.kind for task in plan.tasks], plan.card_bytes) == (["bank"] * 4 + ["training"], 0)


def test_what_an_earlier_task_kept_goes_only_when_its_room_is_needed(monkeypatch):
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 10 - 3 * len(resident._on_the_card))
    for key in "abc":
        resident.keep(key, key, on_the_card=True)
    resident.start_task("a")
    assert (resident.make_room(1), list(map(resident.get, "abc"))) == (True, ["a", "b", "c"])
    assert (resident.make_room(4), list(map(resident.get, "abc"))) == (True, ["a", None, "c"])
    assert (resident.make_room(8), list(map(resident.get, "abc"))) == (False, ["a", None, None])


@pytest.mark.parametrize("views", [3, "live"])
def test_a_bank_or_the_images_leave_the_card_when_a_step_needs_their_room(views, out, monkeypatch):
    config, step, on_the_card = tiny_config(training__views=views), Trainer.step, []
    monkeypatch.setattr(hardware, "room_on_the_card", lambda: 10**9 * (hardware._reserved_bytes != np.inf))
    (expected,) = gcdbench.run(config, "with room").records
    assert not resident.release()

    def step_without_room(self, batch):
        on_the_card.append(bool(resident._on_the_card))
        if on_the_card[-1]:
            raise torch.OutOfMemoryError
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", step_without_room)
    (record,) = gcdbench.run(config, out).records
    assert (on_the_card[:2], record.history) == ([True, False], expected.history)


def test_the_next_item_is_read_unasked_and_its_error_reaches_the_caller(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    reached = threading.Event()

    def read(item):
        if item == 2:
            reached.set()
            raise KeyError("the second")
        return item

    items = ahead.in_a_thread(read, [1, 2])
    assert next(items) == 1
    assert reached.wait(60)
    with pytest.raises(KeyError, match="the second"):
        next(items)


class Waits(TorchDispatchMode):
    """Notes the operations that make the host wait for a value on the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if waits_for_the_device(function, args):
            self.found.append(str(function))
        return function(*args, **(kwargs or {}))


def ready_to_step(out, method, ffn):
    trainer = tiny_trainer(out, method=method, ffn=ffn)
    trainer.before_epoch(0)
    return trainer


@pytest.mark.parametrize(("method", "ffn"), PAIRS)
def test_no_step_reads_a_value_back(method, ffn, out):
    trainer = ready_to_step(out, method, ffn)
    for batch in trainer.batches(0):
        with Waits() as waits:
            loss = trainer.step(batch)["loss"]
        assert waits.found == []
    with Waits() as control:
        loss.item(), batch.labels[batch.labels >= 0]
    assert len(control.found) == 2


def test_k_means_on_a_device_waits_far_less_often_than_it_iterates():
    points = torch.randn(2000, 4)
    with Waits() as waits:
        device_kmeans(points, 50, seed=0, restarts=1, iterations=16)
    assert len(waits.found) == 2 + 1  # two looks at the convergence, and the inertia


@pytest.mark.cuda
@pytest.mark.parametrize(("method", "ffn"), PAIRS)
def test_no_step_synchronises_on_cuda(method, ffn, out):
    trainer = ready_to_step(out, method, ffn)
    for need in tiny_run(out, method=method, ffn=ffn).training.needs:
        need.provide(unwatched)
    trainer.step(next(trainer.batches(0)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.step(batch)["loss"] for batch in trainer.batches(0)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_the_fused_optimiser_equals_the_plain_one_even_where_a_gradient_starts_late(out):
    fused, plain = tiny_trainer(out), tiny_trainer(out)
    plain.optimisers.model.state.clear()
    for group in plain.optimisers.model.param_groups:
        group["fused"] = False
    for trainer in (fused, plain):
        late = trainer.model.method.prototypes.weight
        (group,) = (each for each in trainer.optimisers.model.param_groups if late in set(each["params"]))
        assert len(group["params"]) > 1
        late.requires_grad_(False)
        trainer.train(None, unwatched, after_epoch=late.requires_grad_)
    torch.testing.assert_close(weights_of(fused), weights_of(plain), atol=1e-4, rtol=1e-4)

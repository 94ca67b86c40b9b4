"""The paths that keep a GPU busy, as far as a CPU can show them."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gcdbench
from gcdbench import TrainingError
from gcdbench.engine import hardware
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.views import feeding
from support import METHODS, VARIANTS, assert_identical, make, tiny_config, tiny_run, tiny_trainer, weights_of

aten = torch.ops.aten
PAIRS = [*((method, "standard") for method in METHODS), *(("simgcd", ffn) for ffn in VARIANTS[1:])]


@pytest.fixture
def views(out):
    stages = tiny_run(out).training.source.banks[0]
    make(*stages)
    return {stage.key: stage for stage in stages}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("room", [0, 10**9], ids=["from disk", "resident"])
def test_a_reader_gives_the_stored_rows(room, device, views, monkeypatch):
    monkeypatch.setattr(hardware, "room_for_a_bank", lambda: room)
    monkeypatch.setattr(feeding, "_CACHED_BYTES", 2000)
    picks = [(key, row) for row in (79, 0, 64, 63, 0) for key in views]
    reader, plain = (
        feeding.ArrayReader(views),
        np.stack([np.load(views[key].path)[row] for key, row in picks]),
    )
    assert_identical(reader.take(picks), torch.from_numpy(plain).float().to(device))

    for view in views.values():
        view.path.write_bytes(b"")
    if room:
        assert_identical(reader.take(picks).cpu(), torch.from_numpy(plain).float())
    else:
        with pytest.raises(TrainingError, match="cut short"):
            reader.take(picks)


def test_reading_from_disk_opens_each_file_once_for_a_batch(views, monkeypatch):
    opened, open_file = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or open_file(path, *a, **k))
    feeding.ArrayReader(views).take([(key, row) for row in range(20) for key in views])
    assert opened == [view.path for view in views.values()]


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("share", "step", "room"), [(1, 3, 18.5), (0.5, 3, 7.5), (0.1, 3, 0), (0, 3, 0), (1, None, 11.5)]
)
def test_a_bank_may_take_what_a_step_leaves_of_the_trials_share(share, step, room, two_gpus, monkeypatch):
    """In GB, on a card of 24 of which 23 are free."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (23e9, 24e9))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)
    with hardware.using(1, gpu=share, step_bytes=step and step * 1e9):
        assert hardware.room_for_a_bank() == room * 1e9


def test_the_prefetching_thread_uses_the_callers_gpu(two_gpus, monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
    torch.cuda.set_device(1)
    assert list(feeding.prefetched(torch.cuda.current_device() for _ in range(2))) == [1, 1]


def test_a_bank_leaves_the_device_after_each_stage_and_when_a_step_needs_its_room(out, monkeypatch):
    config, step, resident = tiny_config(num_classes="estimate", estimator__max_classes=8), Trainer.step, []
    monkeypatch.setattr(hardware, "room_for_a_bank", lambda: 0 if hardware._step_bytes == np.inf else 10**9)
    (expected,) = gcdbench.run(config, "with room").records
    assert not feeding.release()

    def step_without_room(self, batch):
        resident.append(any(copy is not None for copy in feeding._on_gpu.values()))
        if resident[-1]:
            raise torch.OutOfMemoryError
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", step_without_room)
    (record,) = gcdbench.run(config, out).records
    assert (resident[:2], record.history) == ([True, False], expected.history)


@pytest.mark.parametrize("views", [3, "live"])
def test_prefetching_changes_no_batch(views, out):
    trainer = tiny_trainer(out, training__views=views)
    plain, ahead = (
        [(batch.images, batch.labels, batch.inputs.pixels, batch.inputs.tokens) for batch in batches]
        for batches in (trainer.batches(0), feeding.prefetched(trainer.batches(0)))
    )
    assert_identical(ahead, plain)


def test_the_next_item_is_made_unasked_and_its_error_reaches_the_caller():
    reached = threading.Event()

    def items():
        yield 1
        reached.set()
        raise KeyError("the second")

    ahead = feeding.prefetched(items())
    assert next(ahead) == 1
    assert reached.wait(60)
    with pytest.raises(KeyError, match="the second"):
        next(ahead)


class Waits(TorchDispatchMode):
    """Notes the operations that make the host wait for a value on the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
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


@pytest.mark.cuda
@pytest.mark.parametrize(("method", "ffn"), PAIRS)
def test_no_step_synchronises_on_cuda(method, ffn, out):
    trainer = ready_to_step(out, method, ffn)
    trainer.step(next(trainer.batches(0)))  # uploads the bank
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
        assert any(late is weight for weight in trainer.optimisers.model.param_groups[4]["params"])
        late.requires_grad_(False)
        trainer.train(None, unwatched, after_epoch=late.requires_grad_)
    torch.testing.assert_close(weights_of(fused), weights_of(plain), atol=1e-4, rtol=1e-4)

import pytest
import torch

import gcdbench
from gcdbench.engine import hardware
from support import METHODS, VARIANTS, tiny_config, tiny_trainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("avx2 fma", "float32"), ("avx512f avx512bw", "float32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")],
)
def test_bf16_is_chosen_only_where_the_cpu_has_it(flags, precision, monkeypatch):
    monkeypatch.setattr(hardware, "_cpu_fact", lambda name: flags)
    assert hardware.best_precision.__wrapped__() == precision


def test_cuda_is_picked_when_there_is_one(monkeypatch):
    assert hardware.device().type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert hardware.device().type == "cuda"


def test_a_run_leaves_the_callers_threads_and_random_state(out):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    (record,) = gcdbench.run(tiny_config(ffn="consensus"), out, cpus_per_trial=hardware.cpus()).records
    assert record.hardware["threads"] == hardware.cpus()
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


@needs_cuda
@pytest.mark.cuda
@pytest.mark.parametrize("views", [3, "live"])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_every_variant_and_evaluator_runs_on_cuda(views, precision, out):
    grid = {"ffn": VARIANTS, "evaluator": ["classifier", "kmeans", "ss-kmeans"]}
    config = tiny_config(ffn="consensus", training__views=views, training__precision=precision, grid=grid)
    outcome = gcdbench.run(config, out)
    assert not outcome.failures
    assert {record.hardware["gpu"] for record in outcome.records} == {torch.cuda.get_device_name()}


@needs_cuda
@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_every_method_and_clusterer_runs_on_cuda(method, out):
    grid = {"evaluator": ["balanced-ss-kmeans", "mean-shift-ward"], "estimator": ["gcd", "cms"]}
    config = tiny_config(method=method, num_classes="estimate", training__precision="auto", grid=grid)
    outcome = gcdbench.run(config, out)
    assert (len(outcome.records), outcome.failures) == (4, {})


@needs_cuda
@pytest.mark.cuda
@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_on_cuda_equals_one_on_the_cpu(name, out, monkeypatch):
    def first_loss():
        trainer = tiny_trainer(out, ffn=name)
        return trainer.step(next(trainer.batches(0)))["loss"].item()

    on_cuda = first_loss()
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    assert on_cuda == pytest.approx(first_loss(), rel=1e-3)

import pytest
import torch

import gcdbench
from gcdbench import InputError
from gcdbench.engine import hardware
from gcdbench.engine.resources import Node, Resources
from support import METHODS, VARIANTS, tiny_config, tiny_trainer


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("avx2 fma", "float32"), ("avx512f avx512bw", "float32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")],
)
def test_bf16_is_chosen_only_where_the_cpu_has_it(flags, precision, monkeypatch):
    monkeypatch.setattr(hardware, "_cpu_fact", lambda name: flags)
    assert hardware.best_precision() == precision


def test_cuda_is_picked_when_there_is_one(monkeypatch):
    assert hardware.device().type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert hardware.device().type == "cuda"
    with hardware.using(1, gpu=False):
        assert hardware.device().type == "cpu"


def node(cpus, gpus=0, gigabytes=1000, bf16=False):
    return Node(name="", cpus=cpus, gpus=gpus, memory=gigabytes * 10**9, cpu_bf16=bf16, gpu_bf16=gpus > 0)


@pytest.mark.parametrize(
    ("nodes", "asked", "expected"),
    [
        ([node(2)], (), (1, 0, 1, False)),
        ([node(64, bf16=True)], (), (8, 0, 8, True)),
        ([node(64, gigabytes=20)], (), (16, 0, 16, False)),  # memory for four trials of 4 GB
        ([node(64, gigabytes=2)], (), (64, 0, 64, False)),
        ([node(64, bf16=True), node(16)], (), (2, 0, 2, False)),
        ([node(4), node(32, gpus=4)], (), (8, 1, 8, True)),
        ([node(32, gpus=4)], (None, 0.25), (2, 0.25, 2, True)),
        ([node(32, gpus=4)], (0.5, 0), (0.5, 0, 1, False)),
    ],
)
def test_trials_fill_the_nodes_within_their_memory(nodes, asked, expected):
    resources = Resources(nodes, *asked)
    size = resources.trial_size(4 * 10**9)
    assert (size.cpus, size.gpus, size.threads, resources.has_bf16) == expected
    assert size.memory < min(each.memory for each in nodes)


def test_a_request_must_fit_one_node():
    with pytest.raises(InputError, match=r"--cpus-per-trial: 6 is not possible here\. Give 0\.01 to 4\."):
        Resources([node(4, gpus=1), node(8)], 6)
    with pytest.raises(InputError, match="no node of the cluster has a CPU"):
        Resources([])


def test_a_run_leaves_the_callers_threads_and_random_state(out):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    (record,) = gcdbench.run(tiny_config(ffn="consensus"), out, cpus_per_trial=hardware.cpus()).records
    assert record.hardware["threads"] == hardware.cpus()
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.cuda
@pytest.mark.parametrize("views", [3, "live"])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_every_variant_and_evaluator_runs_on_cuda(views, precision, out):
    grid = {"ffn": VARIANTS, "evaluator": ["classifier", "kmeans", "ss-kmeans"]}
    config = tiny_config(ffn="consensus", training__views=views, training__precision=precision, grid=grid)
    outcome = gcdbench.run(config, out)
    assert not outcome.failures
    assert {record.hardware["gpu"] for record in outcome.records} == {torch.cuda.get_device_name()}


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_every_method_and_clusterer_runs_on_cuda(method, out):
    grid = {"evaluator": ["balanced-ss-kmeans", "mean-shift-ward"], "estimator": ["gcd", "cms"]}
    config = tiny_config(method=method, num_classes="estimate", training__precision="auto", grid=grid)
    outcome = gcdbench.run(config, out)
    assert (len(outcome.records), outcome.failures) == (4, {})


@pytest.mark.cuda
@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_on_cuda_equals_one_on_the_cpu(name, out, monkeypatch):
    def first_loss():
        trainer = tiny_trainer(out, ffn=name)
        return trainer.step(next(trainer.batches(0)))["loss"].item()

    on_cuda = first_loss()
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    assert on_cuda == pytest.approx(first_loss(), rel=1e-3)

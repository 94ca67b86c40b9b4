import gc
import re
import subprocess
import weakref
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import gcdbench
from gcdbench import InputError, RunSpec
from gcdbench.config.paths import nest
from gcdbench.core.files import cache_folder
from gcdbench.engine import hardware, host
from gcdbench.engine.provenance import package_commit
from gcdbench.engine.resources import Node, Resources
from gcdbench.engine.stages.chain import bind
from gcdbench.grid.memory import step_bytes
from gcdbench.grid.planner import make_plan
from gcdbench.grid.ray.launch import private_environment
from gcdbench.store.records import OutputFolder
from support import tiny_config, tiny_run, tiny_spec


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("avx2 fma", "float32"), ("avx512f avx512bw", "float32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")],
)
def test_bf16_is_chosen_only_where_the_cpu_has_it(flags, precision, monkeypatch):
    monkeypatch.setattr(host, "_cpu_fact", lambda name: flags)
    assert host.best_precision() == precision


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
    assert size.memory <= min(each.memory for each in nodes)


@pytest.mark.parametrize(("share", "trials"), [(1, 4), (0.6, 4), (0.4, 8), (0.3, 12), (0.1, 40)])
def test_shares_of_a_gpu_are_counted_card_by_card(share, trials):
    resources = Resources([node(120, gpus=4)], None, share)
    size = resources.trial_size(10**9)
    assert (resources.trials_at_once(size), size.cpus) == (trials, 120 // trials)


@pytest.mark.parametrize("ray_memory", [0, 500 * 10**9])
@pytest.mark.parametrize(("gigabytes", "trials"), [(3, 1), (8, 1), (10, 2), (40, 8)])
def test_what_trials_reserve_keeps_ray_within_the_jobs_memory(gigabytes, trials, ray_memory):
    job = node(64, gigabytes=gigabytes).model_copy(update={"ray_memory": ray_memory})
    resources = Resources([job], 1)
    size = resources.trial_size(4 * 10**9)
    assert resources.trials_at_once(size) == (ray_memory or job.memory) // size.memory == trials


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        (node(32, gpus=4), (None, None, 32), r"3 of the 4 .*OMP_NUM_THREADS.*--cpus-per-trial 8\.$"),
        (node(32, gpus=4), (8, 0.5, None), r"2 of the 4 .*--cpus-per-trial 4\.$"),
        (node(2, gpus=4), (), r"2 of the 4 .*--cpus-per-trial 0\.5\.$"),
        (node(32, gpus=4, gigabytes=10), (), "2 of the 4 .*memory"),
        (node(32, gpus=4), (), "^$"),
        (node(32, gpus=4), (None, None, 8), "^$"),
        (node(32, gpus=4), (32, 0), "^$"),
    ],
)
def test_idle_gpus_are_named_with_their_cause(machine, asked, expected):
    resources = Resources([machine], *asked)
    assert re.search(expected, "".join(resources.warnings(resources.trial_size(4 * 10**9))))


@pytest.mark.slow
def test_ray_gets_the_jobs_memory_and_starts_its_workers_side_by_side(out, monkeypatch):
    from ray import tune

    class AtFirstStart(tune.Callback):
        found = None

        def on_trial_start(self, iteration, trials, trial, **info):
            import ray

            workers_asked_for = len(ray.util.placement_group_table())
            self.found = self.found or [ray.cluster_resources()["memory"], workers_asked_for]

    monkeypatch.setenv("SLURM_MEM_PER_NODE", "6000")
    config = {"dataset": {"name": "digits", "images_per_class": 4}, "method": "frozen"}
    config |= {"backbone": "dinov2-vits14", "grid": {"backbone.image_size": [14, 28]}}
    outcome = gcdbench.run_grid(config, out, cpus_per_trial=0.5, callbacks=[callback := AtFirstStart()])
    assert (outcome.failures, callback.found) == ({}, [host.memory(), 2])


def test_a_private_ray_keeps_the_users_settings_of_its_memory_monitor(monkeypatch, tmp_path):
    kept = {"RAY_memory_usage_threshold": "0.99", "RAY_memory_monitor_refresh_ms": "0"}
    for name, value in kept.items():
        monkeypatch.setenv(name, value)
    assert private_environment(tmp_path).items() >= kept.items()


def test_a_request_must_fit_one_node():
    with pytest.raises(InputError, match=r"--cpus-per-trial: 6 is not possible here\. Give 0\.01 to 4\."):
        Resources([node(4, gpus=1), node(8)], 6)
    with pytest.raises(InputError, match="no node of the cluster has a CPU"):
        Resources([])


@pytest.mark.parametrize(
    ("value", "cpus_asked", "expected"),
    [("2", None, (2, 2, 32)), ("2,1", 8, (8, 2, 8)), ("16", 4, (4, 4, 16)), ("", None, (8, 8, 8))],
)
def test_omp_num_threads_limits_the_threads_of_a_trial(value, cpus_asked, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    resources = Resources([node(64)], cpus_asked)
    size = resources.trial_size(10**9)
    assert (size.cpus, size.threads, resources.trials_at_once(size)) == expected


def test_a_wrong_omp_num_threads_is_explained(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "all")
    with pytest.raises(InputError, match="OMP_NUM_THREADS: expected a number"):
        Resources([node(4)])


@pytest.mark.parametrize(
    "variables",
    [{"MEM_PER_NODE": 600}, {"MEM_PER_CPU": 200, "CPUS_ON_NODE": 3}, {"MEM_PER_GPU": 300, "GPUS_ON_NODE": 2}],
    ids=["--mem", "--mem-per-cpu", "--mem-per-gpu"],
)
def test_slurms_memory_limit_is_honoured(variables, monkeypatch):
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    monkeypatch.delenv("SLURM_MEM_PER_CPU", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert host.memory() == 600 * 2**20


A100 = "NVIDIA A100-SXM4-40GB"
FAKE_TORCH = """
from types import SimpleNamespace as Fields

class OutOfMemoryError(RuntimeError): ...

cards = [Fields(name=f"sm_{major}", major=major, total_memory=major * 10**9) for major in MAJORS]
cuda = Fields(init=lambda: None, device_count=cards.__len__, get_device_properties=cards.__getitem__)

def ones(size, device):
    if error := {6: RuntimeError("no kernel image"), 10: OutOfMemoryError()}.get(MAJORS[int(device[-1])]):
        raise error
    return Fields(item=lambda: 1)
"""


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Gives the machine cards of some generations. Torch has no kernels for the 6th, and the 10th is full."""

    def install(*majors):
        (folder := tmp_path / "fakes").mkdir()
        listing = f"GPU 0: {A100}" if majors else "No devices were found"
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "torch.py").write_text(f"MAJORS = {majors}{FAKE_TORCH}")
        monkeypatch.setenv("PATH", str(folder), prepend=":")
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(tmp_path))  # a new value, so no result is cached

    return install


@pytest.mark.parametrize(
    ("majors", "gigabytes", "bf16"),
    [((), 0, False), ((9, 8), 8, True), ((9, 7), 7, False), ((10,), 10, True)],
)
def test_the_weakest_card_sets_a_machines_gpu_memory_and_bf16(majors, gigabytes, bf16, cards):
    cards(*majors)
    found = host.this_node()
    assert (found.gpu_memory, found.gpu_bf16, found.gpu_fault) == (gigabytes * 10**9, bf16, "")


def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(cards, out, monkeypatch):
    cards(8, 6)
    with pytest.raises(InputError, match=r"(?s)no kernel image.*pip install .*--gpus-per-trial 0"):
        gcdbench.run(tiny_config(), out)
    assert not out.exists()
    assert gcdbench.plan(tiny_config(), out, gpus_per_trial=0).device == "CPU"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gcdbench.plan(tiny_config(), out).device == "CPU"


def test_the_plan_names_the_device_and_warns_where_a_step_cannot_fit_it(out):
    def plan(share):
        machine = node(32, gpus=2).model_copy(update={"gpu_name": A100, "gpu_memory": 40 * 10**9})
        spec = tiny_spec(training__precision="auto", backbone__image_size=224, training__batch_size=2048)
        return make_plan([spec], out, Resources([machine], None, share), fetch=False)

    whole, quarter = plan(None), plan(0.25)
    assert (whole.device, whole.precision, whole.threads, whole.trials_at_once) == (A100, "bf16", 16, 2)
    assert (quarter.device, quarter.threads, quarter.trials_at_once) == (f"0.25 of {A100}", 4, 8)
    assert whole.warnings == []
    assert re.search(r"GPU memory, and a trial has 10\.0 GB.*--gpus-per-trial", quarter.warnings[0])


@pytest.mark.parametrize(
    ("changes", "in_bf16", "in_float32"),
    [
        ({"backbone.trained_blocks": 2}, 5.2, 7.1),
        ({"backbone.trained_blocks": 4}, 9.3, 14.6),
        ({"backbone.trained_blocks": 2, "ffn.name": "consensus"}, 7.2, 9.8),
        ({"training.views": "live"}, 3.9, 5.3),
        ({"method.name": "sptnet", "training.views": "live"}, 18.8, 27.4),
    ],
)
def test_the_estimate_of_gpu_memory_is_a_little_above_what_an_h100_took(changes, in_bf16, in_float32, out):
    """The GB come from `benchmarks/test_gpu.py`."""
    config = {"dataset.name": "digits", "backbone.name": "dinov2-vitb14", "method.name": "simgcd"}
    spec = RunSpec.parse(nest(config | {"training.views": 2} | changes))
    for precision, gigabytes in (("bf16", in_bf16), ("float32", in_float32)):
        (run,) = bind([spec], OutputFolder(out), cache_folder(), precision)
        assert 1 <= step_bytes(run.training) / (1e9 * gigabytes) <= 1.5


@pytest.mark.parametrize("method", ["simgcd", "gcd"])
def test_stages_that_estimate_the_class_count_form_no_reference_cycle(method, out):
    gc.disable()
    try:
        run = tiny_run(out, method=method, num_classes="estimate")
        source = weakref.ref(run.count.source.source)
        del run
        assert source() is None
    finally:
        gc.enable()


def test_a_record_names_the_packages_version_and_commit(out):
    (record,) = gcdbench.run(tiny_config(method="frozen"), out).records
    assert record.libraries["gcdbench"] == version("gcdbench")
    assert record.libraries.get("gcdbench_commit", "")[:40] == package_commit()[:40]


def test_the_commit_of_a_checkout_says_whether_the_package_was_edited(tmp_path):
    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *author, *arguments], text=True).strip()

    (package := tmp_path / "package").mkdir()
    (package / "method.py").touch()
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    Path("notes.txt").touch()
    assert package_commit(package) == git("rev-parse", "HEAD")
    (package / "new_method.py").touch()
    assert package_commit(package) == git("rev-parse", "HEAD") + "-dirty"


def test_a_run_leaves_the_callers_threads_and_random_state(out):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    (record,) = gcdbench.run(tiny_config(ffn="consensus"), out, cpus_per_trial=host.cpus()).records
    assert record.hardware["threads"] == host.cpus()
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)

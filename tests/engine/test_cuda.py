"""Whole runs on a real GPU. They need no download, and skip where there is no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.metrics import adjusted_rand_score

import gcdbench
from gcdbench.components.backbones.pretrained import skeleton
from gcdbench.core import registry
from gcdbench.engine import checkpoints, hardware, host
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.views import resident
from support import METHODS, VARIANTS, blobs, build, stored, tiny_config, tiny_run, tiny_trainer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("views", [3, "live"])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_every_variant_and_evaluator_runs(views, precision, out):
    grid = {"ffn": VARIANTS, "evaluator": ["classifier", "kmeans", "ss-kmeans"]}
    config = tiny_config(ffn="consensus", training__views=views, training__precision=precision, grid=grid)
    outcome = gcdbench.run(config, out)
    assert not outcome.failures
    assert {record.hardware["gpu"] for record in outcome.records} == {torch.cuda.get_device_name()}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_clusterer_and_estimator_runs(method, out):
    estimators = registry.names("estimator")
    grid = {"evaluator": ["balanced-ss-kmeans", "mean-shift-ward"], "estimator": estimators}
    config = tiny_config(method=method, num_classes="estimate", training__precision="auto", grid=grid)
    outcome = gcdbench.run(config, out)
    assert (len(outcome.records), outcome.failures) == (2 * len(estimators), {})


@pytest.mark.parametrize("addon", registry.names("addon"))
def test_every_addon_runs(addon, out):
    outcome = gcdbench.run(tiny_config(addons=[addon], training__precision="auto"), out)
    assert (len(outcome.records), outcome.failures) == (1, {})


@pytest.mark.parametrize(
    "changes",
    [{"method": name} for name in METHODS]
    + [{"ffn": name, "ffn__init": init} for name in VARIANTS[1:] for init in ("beside", "fitted")],
    ids=lambda changes: "-".join(changes.values()),
)
def test_a_steps_loss_and_gradients_equal_the_cpus(changes, out, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def first_step():
        trainer = tiny_trainer(out, **changes)
        trainer.before_epoch(0)
        gradients = {}
        for name, weight in trainer.model.trained_weights().items():
            weight.register_hook(lambda gradient, name=name: gradients.update({name: gradient.cpu().clone()}))
        loss = trainer.step(next(trainer.batches(0)))["loss"]
        return loss, torch.cat([gradients[name].flatten() for name in sorted(gradients)])

    loss, gradient = first_step()
    with hardware.using(1, gpu=0):
        plain_loss, plain_gradient = first_step()
    assert (loss.device.type, plain_loss.device.type) == ("cuda", "cpu")
    assert loss.item() == pytest.approx(plain_loss.item(), rel=1e-3)
    assert (gradient - plain_gradient).norm() < 1e-2 * plain_gradient.norm()


@pytest.mark.parametrize("name", ["kmeans", "ss-kmeans", "balanced-ss-kmeans", "mean-shift-ward"])
def test_an_evaluator_finds_the_cpus_clusters(name):
    rows, labels, _ = blobs(600, spread=0.25)
    assign = build("evaluator", name).assign
    on_cpu, on_gpu = (
        assign(F.normalize(rows).to(at), labels.to(at), 6, np.random.default_rng(0)) for at in ("cpu", "cuda")
    )
    assert on_gpu.is_cuda
    assert adjusted_rand_score(on_cpu, on_gpu.cpu()) == 1


def test_a_run_that_was_stopped_on_the_gpu_resumes(out, monkeypatch):
    config, train_epoch, begun = tiny_config(training__epochs=4), Trainer._train_epoch, []
    (expected,) = gcdbench.run(config, "undisturbed").records

    def stopping_once(self, epoch, progress):
        begun.append(epoch)
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_epoch(self, epoch, progress)

    monkeypatch.setattr(Trainer, "_train_epoch", stopping_once)
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(checkpoints, "_WORK_PER_SAVING", 0)
    with pytest.raises(KeyboardInterrupt):
        gcdbench.run(config, out)
    (resumed,) = gcdbench.run(config, out).records
    assert begun == [0, 1, 2, 2, 3]
    losses = [[epoch["loss"] for epoch in record.history] for record in (resumed, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("changes", [{"ffn": "consensus"}, {"method": "sptnet"}], ids=str)
def test_a_model_that_trained_on_the_gpu_gives_its_outputs_on_either_device(changes, out, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    changes = changes | {"training__views": "live"}
    (record,) = gcdbench.run(tiny_config(**changes), out).records
    images = [picture.open() for picture in tiny_run(out, **changes).split.visible.images.pictures[:5]]
    expected = stored(out, record, "outputs")["features"][:5]
    for share, device in ((1, "cuda"), (0, "cpu")):
        with hardware.using(1, gpu=share):
            model = gcdbench.load_model(gcdbench.load_results(out)["run"][0])
            features = model(model.preprocess(images))["features"]
        torch.testing.assert_close(features, expected.to(device), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("bank_is_to_blame", [True, False])
def test_running_out_of_memory_moves_the_bank_to_disk_and_then_names_the_fix(
    bank_is_to_blame, out, monkeypatch
):
    step, on_the_card = Trainer.step, []

    def greedy_step(self, batch):
        on_the_card.append(bool(resident._on_the_card))
        if on_the_card[-1] or not bank_is_to_blame:
            torch.empty(torch.cuda.mem_get_info()[1], device="cuda")
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", greedy_step)
    outcome = gcdbench.run(tiny_config(), out)
    assert on_the_card[:2] == [True, False]
    assert len(outcome.records) == bank_is_to_blame
    assert ("Lower training.batch_size" in str(outcome.failures)) != bank_is_to_blame


@pytest.fixture
def small_vit(tmp_path):
    """A config that another process can run, since it needs no backbone of the tests."""
    weights = tmp_path / "random.safetensors"
    save_file(skeleton(registry.get("backbone", "dinov2-vits14").timm_name, 28, "cpu").state_dict(), weights)
    return {
        "dataset": {"name": "digits", "images_per_class": 4},
        "backbone": {"name": "dinov2-vits14", "weights": str(weights), "image_size": 28},
        "method": {"name": "simgcd", "hidden_width": 32},
        "training": {"epochs": 2, "batch_size": 16},
    }


@pytest.mark.slow
def test_rays_trials_share_the_gpu(small_vit, out):
    config = small_vit | {"grid": {"training.views": [2, "live"]}}
    outcome = gcdbench.run_grid(config, out, gpus_per_trial=0.5, cpus_per_trial=min(2, host.cpus()))
    assert not outcome.failures
    assert [record.hardware["gpu"] for record in outcome.records] == [torch.cuda.get_device_name()] * 2


OUT_OF_RANGE = """
import torch
from gcdbench import register
from gcdbench.extend import Addon

@register("addon", "out-of-range")
class OutOfRange(Addon):
    def change_features(self, features):
        return features[torch.full((len(features),), 10**6, device=features.device)]
"""


@pytest.mark.slow
@pytest.mark.parametrize(("command", "next_run"), [("run", "missing"), ("grid", "done")])
def test_a_device_side_assertion_fails_only_its_own_run(command, next_run, small_vit, out):
    Path("faulty.py").write_text(OUT_OF_RANGE)
    config = small_vit | {"plugins": ["faulty.py"], "grid": {"addons": [["out-of-range"], []]}}
    Path("config.yaml").write_text(json.dumps(config))
    arguments = [sys.executable, "-m", "gcdbench", command, "config.yaml", "--out", out]
    ended = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert ended.returncode == 1, ended.stdout + ended.stderr
    assert sorted(run.state for run in gcdbench.status(out)) == sorted(["failed", next_run])

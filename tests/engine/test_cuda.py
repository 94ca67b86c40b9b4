"""Whole runs on a real GPU. They need no download, and skip where there is no GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.metrics import adjusted_rand_score

import gcdbench
from gcdbench.components.backbones.pretrained import skeleton
from gcdbench.core import registry
from gcdbench.engine import checkpoints, hardware
from gcdbench.engine.train.loop import Trainer
from support import METHODS, VARIANTS, blobs, build, tiny_config, tiny_trainer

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


@pytest.mark.slow
def test_rays_trials_share_the_gpu(out, tmp_path):
    weights = tmp_path / "random.safetensors"
    save_file(skeleton(registry.get("backbone", "dinov2-vits14").timm_name, 28, "cpu").state_dict(), weights)
    config = {
        "dataset": {"name": "digits", "images_per_class": 4},
        "backbone": {"name": "dinov2-vits14", "weights": str(weights), "image_size": 28},
        "method": {"name": "simgcd", "hidden_width": 32},
        "training": {"epochs": 2, "batch_size": 16},
        "grid": {"training.views": [2, "live"]},
    }
    outcome = gcdbench.run_grid(config, out, gpus_per_trial=0.5, cpus_per_trial=min(2, hardware.cpus()))
    assert not outcome.failures
    assert [record.hardware["gpu"] for record in outcome.records] == [torch.cuda.get_device_name()] * 2

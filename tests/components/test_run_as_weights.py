"""`backbone.weights` as the folder of a finished run."""

import pytest
import torch
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

import gcdbench
from gcdbench import InputError
from gcdbench.components.backbones import dinov2, pretrained
from gcdbench.components.backbones.base import Architecture
from support import scramble, stored, tiny_config


def small_vit(*_):
    return VisionTransformer(16, 4, embed_dim=16, depth=3, num_heads=2, num_classes=0, init_values=1.0)


@pytest.fixture(autouse=True)
def small(monkeypatch, register):
    class Small(pretrained.Pretrained):
        architecture, timm_name = Architecture(patch_size=4, width=16, depth=3), "small"
        published = dinov2.HubWeights("none")

    monkeypatch.setattr(pretrained, "skeleton", small_vit)
    register("backbone", "small")(Small)
    register("backbone", "other")(type("Other", (Small,), {}))
    save_file(scramble(small_vit(), 0.1).state_dict(), "start.safetensors")


def config(weights, **changes):
    return tiny_config(
        **{"backbone": "small", "training__views": "live"} | changes, backbone__weights=weights
    )


def finished(out, weights="start.safetensors", **changes):
    (record,) = gcdbench.run(config(weights, **changes), out).records
    return out / "runs" / record.hash, stored(out, record, "outputs")["features"]


def test_a_runs_folder_gives_its_network_also_with_lora_and_after_another_run(out):
    first, _ = finished(out)
    second, features = finished(out, first, addons=["lora"], backbone__trained_blocks=1)
    torch.testing.assert_close(finished(out, second, method="frozen")[1], features, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(finished(out, first, method="frozen")[1], features, atol=1e-3)


@pytest.mark.parametrize(
    ("earlier", "now", "message"),
    [
        ({}, {"dataset__split_seed": 1}, "labels of .* that are scored here"),
        ({}, {"dataset__images_per_class": 9}, "labels of .* that are scored here"),
        ({}, {"backbone": "other"}, "backbone.name: small"),
        ({"addons": ["vpt"]}, {}, "parent_method"),
        ({"training__keep_weights": False}, {}, "no trained weights"),
    ],
)
def test_a_run_that_cannot_serve_is_refused(earlier, now, message, out):
    folder, _ = finished(out, **earlier)
    with pytest.raises(InputError, match=message):
        gcdbench.plan(config(folder, **now), out)


def test_a_run_whose_own_start_has_changed_is_refused(out):
    folder, _ = finished(out)
    save_file(small_vit().state_dict(), "start.safetensors")
    with pytest.raises(InputError, match="has changed since"):
        gcdbench.plan(config(folder), out)

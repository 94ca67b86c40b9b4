"""The real weights, which are downloaded on first use."""

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from transformers import Dinov2Model

from gcdbench import InputError, RunSpec, registry
from gcdbench.components.backbones import dinov2
from gcdbench.components.backbones.hub import HubWeights
from gcdbench.components.encoder import Encoder, Inputs


def build(name, size, **settings):
    backbone = {"name": name, "image_size": size, **settings}
    spec = RunSpec.parse({"dataset": "digits", "method": "simgcd", "backbone": backbone})
    return registry.build("backbone", spec.backbone), spec.ffn


@pytest.mark.parametrize(
    ("name", "repository", "size", "settings"),
    [
        ("dinov2-vits14", "facebook/dinov2-small", 112, {"trained_blocks": 2, "antialias": False}),
        ("dinov2-vits14", "facebook/dinov2-small", 518, {}),
        ("dinov2-vits14", "facebook/dinov2-small", 224, {}),
        ("dinov2-vitb14", "facebook/dinov2-base", 224, {}),
    ],
)
@torch.no_grad()
def test_output_equals_the_transformers_library(name, repository, size, settings):
    backbone, ffn = build(name, size, **settings)
    pixels = torch.randn(2, 3, size, size)
    expected = Dinov2Model.from_pretrained(repository).eval()(pixels).last_hidden_state

    assert expected.shape[1:] == (backbone.tokens, backbone.architecture.width)
    torch.testing.assert_close(backbone.load().forward_features(pixels), expected, atol=2e-4, rtol=1e-4)
    encoded = Encoder(backbone, ffn, frozenset(), None)(Inputs(pixels=pixels))
    torch.testing.assert_close(encoded.features, expected[:, 0], atol=2e-4, rtol=1e-4)


def test_small_images_antialias_the_position_grid_and_change_nothing_else():
    default, plain = (
        build("dinov2-vits14", 112, **each)[0].load().state_dict() for each in ({}, {"antialias": False})
    )
    assert [name for name in plain if not torch.equal(default[name], plain[name])] == ["pos_embed"]
    grid = dinov2.load_file(dinov2.DinoV2Small.weights.path())["embeddings.position_embeddings"][0, 1:]
    smooth = F.interpolate(grid.T.reshape(1, -1, 37, 37), 8, mode="bicubic", antialias=True)
    torch.testing.assert_close(default["pos_embed"][0, 1:], smooth.flatten(2)[0].T)


@pytest.mark.parametrize("change", ["missing", "unexpected"])
def test_weights_are_loaded_strictly(change, monkeypatch):
    weights = dinov2.load_file(dinov2.DinoV2Small.weights.path())
    if change == "missing":
        del weights["encoder.layer.3.layer_scale1.lambda1"]
    else:
        weights["embeddings.register_tokens"] = torch.zeros(1, 4, 384)
    monkeypatch.setattr(dinov2, "load_file", lambda path: weights)
    with pytest.raises(RuntimeError, match=f"{change.title()} key"):
        build("dinov2-vits14", 28)[0].load()


def test_an_altered_weight_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda *_: str(tmp_path / "model.safetensors")
    )
    with pytest.raises(InputError, match="is not the published facebook/dinov2-small"):
        dinov2.DinoV2Small.weights.path()


def test_no_network_and_no_cached_weights_is_explained(monkeypatch):
    def offline(*arguments):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"not cached.*HF_HOME"):
        HubWeights("nobody/nothing", "0").path()

"""DINO's and DINOv2's weights are real, and downloaded on first use. The others are random."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import gcdbench
from gcdbench import InputError, RunSpec
from gcdbench.components.backbones import dinov2, pretrained, timm_vit
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.core import registry
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.engine.views.pixels import centre_crops
from support import scramble, tiny_config


def build(name, size, **settings):
    backbone = {"name": name, "image_size": size, **settings}
    spec = RunSpec.parse({"dataset": "digits", "method": "simgcd", "backbone": backbone})
    return registry.build("backbone", spec.backbone), spec.ffn


def config(name, size=32, **settings):
    return tiny_config(backbone=name, backbone__image_size=size, dataset__images_per_class=2, **settings)


@pytest.fixture
def shallow(monkeypatch):
    """Two of timm's blocks are enough, and quick."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *name, **options: create(*name, depth=2, **options))
    monkeypatch.setattr(timm_vit, "_describe", timm_vit._describe.__wrapped__)


@pytest.mark.parametrize(
    ("name", "repository", "size", "settings"),
    [
        ("dinov2-vits14", "facebook/dinov2-small", 112, {"trained_blocks": 2, "antialias": False}),
        ("dinov2-vits14", "facebook/dinov2-small", 518, {}),
        ("dinov2-vits14", "facebook/dinov2-small", 224, {}),
        ("dinov2-vitb14", "facebook/dinov2-base", 224, {}),
        ("dinov2-vits14-reg", "facebook/dinov2-with-registers-small", 224, {"trained_blocks": 2}),
        ("dinov2-vitb14-reg", "facebook/dinov2-with-registers-base", 56, {}),
    ],
)
@pytest.mark.slow
@torch.no_grad()
def test_output_equals_the_transformers_library(name, repository, size, settings):
    backbone, ffn = build(name, size, **settings)
    pixels = torch.randn(2, 3, size, size)
    original = transformers.AutoModel.from_pretrained(repository, revision=backbone.published.revision)
    expected = original.eval()(pixels).last_hidden_state

    assert expected.shape[1:] == (backbone.tokens, backbone.architecture.width)
    torch.testing.assert_close(backbone.load().forward_features(pixels), expected, atol=2e-4, rtol=1e-4)
    encoded = Encoder(backbone, ffn, frozenset(), None)(Inputs(pixels=pixels))
    torch.testing.assert_close(encoded.features, expected[:, 0], atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_register_tokens_are_no_patches():
    backbone, ffn = build("dinov2-vits14-reg", 28)
    encoded = Encoder(backbone, ffn, frozenset({"patch_outputs"}), None)(
        Inputs(pixels=torch.randn(1, 3, 28, 28))
    )
    assert (backbone.tokens, backbone.patches, encoded.patches.shape[1]) == (9, 4, 4)


@pytest.mark.slow
@torch.no_grad()
def test_dinos_real_weights_give_timms_own_features():
    backbone, ffn = build("dino-vitb16", 224)
    original = timm.create_model(
        backbone.timm_name, pretrained=True, pretrained_cfg_overlay={"file": backbone.published.path()}
    )
    pixels = torch.randn(1, 3, 224, 224)
    encoded = Encoder(backbone, ffn, frozenset(), None)(Inputs(pixels=pixels))
    torch.testing.assert_close(encoded.features, original.eval()(pixels), atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_dinos_key_mapping_equals_the_transformers_library_on_random_weights():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 4 * 384}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=32, layer_norm_eps=1e-6))
    scramble(model, 0.02).eval().save_pretrained("dino")
    backbone, ffn = build("dino-vits16", 32, weights="dino")
    pixels = torch.randn(2, 3, 32, 32)
    encoded = Encoder(backbone, ffn, frozenset(), None)(Inputs(pixels=pixels))
    torch.testing.assert_close(encoded.features, model(pixels).last_hidden_state[:, 0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("vit_base_patch16_224.dino", "dino-vitb16"),
        ("hf-hub:timm/vit_small_patch16_224.dino", "dino-vits16"),
        ("vit_base_patch14_dinov2.lvd142m", "dinov2-vitb14"),
        ("vit_small_patch14_reg4_dinov2", "dinov2-vits14-reg"),
    ],
)
@pytest.mark.parametrize("method", ["hyp-simgcd", "selex"])
def test_a_backbone_has_the_same_defaults_whatever_name_loads_it(model, name, method):
    run = {"dataset": {"name": "cars", "root": "."}, "method": method, "ffn": "consensus", "addons": ["eagc"]}
    by_timm, by_name = (
        RunSpec.parse(run | {"backbone": each}).identity()
        for each in ({"name": "timm", "model": model}, name)
    )
    assert by_timm.pop("backbone")["antialias"] == by_name.pop("backbone")["antialias"]
    assert by_timm == by_name


@pytest.mark.parametrize(
    ("model", "settings", "activation"),
    [
        ("vit_base_patch32_clip_224.openai", {}, "QuickGELU"),
        ("vit_base_patch32_clip_quickgelu_224.openai", {}, "QuickGELU"),
        ("vit_base_patch32_clip_224.laion2b", {}, "GELU"),
        ("vit_base_patch32_clip_224.openai", {"quick_gelu": False}, "GELU"),
    ],
)
def test_clip_is_built_with_the_activation_that_it_was_trained_with(model, settings, activation, shallow):
    backbone = build("timm", 32, model=model, **settings)[0]
    assert type(backbone.unloaded().blocks[0].mlp.act).__name__ == activation


def test_a_stored_clip_run_keeps_the_activation_that_it_had(shallow):
    backbone = {"name": "timm", "model": "vit_base_patch32_clip_224.openai"}
    stored = RunSpec.parse({"dataset": "digits", "method": "simgcd", "backbone": backbone}).model_dump()
    del stored["given"], stored["backbone"]["quick_gelu"]  # Earlier releases stored neither.
    model = registry.build("backbone", RunSpec.from_record(stored).backbone).unloaded()
    assert type(model.blocks[0].mlp.act).__name__ == "GELU"


@pytest.mark.parametrize("name", ["dino-vits16", "dino-vitb16"])
def test_dinos_source_and_architecture_are_those_that_timm_records(name):
    backbone = build(name, 224)[0]
    assert timm_vit._describe(backbone.timm_name) == (backbone.architecture, backbone.published.repository)


@pytest.mark.parametrize(
    "model",
    [
        "vit_tiny_patch16_224",
        "vit_xsmall_patch16_clip_224",  # a norm before the blocks
        "vit_wee_patch16_reg1_gap_256",  # no class token, and no bias in attention
        "vit_base_patch16_siglip_224",  # pooled by attention
        "deit_tiny_distilled_patch16_224",
        "deit3_small_patch16_224",
        "vit_small_patch16_dinov3",  # rotary positions
        "vit_small_patch16_rope_mixed_224",
        "eva02_tiny_patch14_224",  # a gated FFN
    ],
)
@torch.no_grad()
def test_any_timm_vit_gives_timms_own_features(model, shallow):
    size = 28 if "patch14" in model else 32
    original = scramble(timm.create_model(model, img_size=size, num_classes=3), 0.05).eval()
    save_file(original.state_dict(), "w.safetensors")
    backbone, ffn = build("timm", size, model=model, weights="w.safetensors")
    pixels = torch.randn(2, 3, size, size)
    tokens = original.forward_features(pixels)
    encoded = Encoder(backbone, ffn, frozenset(), None)(Inputs(pixels=pixels))
    assert tokens.shape[1:] == (backbone.tokens, backbone.architecture.width)
    torch.testing.assert_close(encoded.features, original.forward_head(tokens, True), atol=2e-4, rtol=1e-4)


def test_each_backbone_owns_its_normalisation():
    white = Images([Picture("", torch.full((8, 8, 3), 255, dtype=torch.uint8).numpy())], [""])
    for settings, red in (
        ({"name": "timm", "model": "vit_tiny_patch16_224"}, 1),
        ({"name": "dino-vits16"}, 2.2489),
    ):
        assert centre_crops(white.pictures, build(size=16, **settings)[0])[0, 0, 0, 0] == pytest.approx(
            red, 1e-4
        )


@pytest.mark.slow
def test_unpinned_weights_are_fetched_once_a_grid_and_then_enter_the_keys(shallow, monkeypatch, out):
    name, downloads = "vit_small_patch16_dinov3", []

    def download(repository, file, revision=None):
        downloads.append(repository)
        save_file(timm.create_model(name).state_dict(), "w.safetensors")
        return cached()

    def cached(*arguments, **options):
        return str(Path("w.safetensors").absolute()) if downloads else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    grid = config("timm", backbone__model=name, grid={"ffn": ["standard", "consensus"]})
    assert len(gcdbench.plan(grid, out).runs) == 2
    assert not downloads
    outcome = gcdbench.run(grid, out)
    assert (len(outcome.records), downloads) == (2, [f"timm/{name}.lvd1689m"])

    shutil.copy("w.safetensors", "mine.safetensors")
    assert not gcdbench.plan(grid, out, overrides=["backbone.weights=mine.safetensors"]).tasks
    download("another upload", "")
    assert gcdbench.plan(grid, out).tasks
    assert (
        len(
            gcdbench.predict(
                out / "runs" / outcome.records[1].hash, picture(), weights="mine.safetensors"
            ).assignments
        )
        == 1
    )


def picture():
    Picture("", torch.zeros(8, 8, 3, dtype=torch.uint8).numpy()).open().save("black.png")
    return "black.png"


@pytest.mark.slow
def test_small_images_antialias_the_position_grid_and_change_nothing_else():
    default, plain = (
        build("dinov2-vits14", 112, **each)[0].load().state_dict() for each in ({}, {"antialias": False})
    )
    assert [name for name in plain if not torch.equal(default[name], plain[name])] == ["pos_embed"]
    grid = load_file(dinov2.DinoV2Small.published.path())["embeddings.position_embeddings"][0, 1:]
    smooth = F.interpolate(grid.T.reshape(1, -1, 37, 37), 8, mode="bicubic", antialias=True)
    torch.testing.assert_close(default["pos_embed"][0, 1:], smooth.flatten(2)[0].T)


@pytest.mark.parametrize("change", [r"not found:\n  blocks.3.ls1.gamma", r"not expected:\n  reg_token"])
@pytest.mark.slow
def test_weights_are_loaded_strictly(change, monkeypatch):
    weights = load_file(dinov2.DinoV2Small.published.path())
    if "ls1" in change:
        del weights["encoder.layer.3.layer_scale1.lambda1"]
    else:
        weights["embeddings.register_tokens"] = torch.zeros(1, 4, 384)
    monkeypatch.setattr(pretrained, "read_tensors", lambda path: weights)
    with pytest.raises(InputError, match=change):
        build("dinov2-vits14", 28)[0].load()


@pytest.mark.parametrize(
    ("name", "size", "settings", "message"),
    [
        ("dinov2-vits14", 320, {}, "320 is not a multiple of the 14-pixel patches.*322"),
        (
            "dinov2-vitb14",
            28,
            {"weights": "small"},
            r"(?s)another architecture.*\(1, 1, 384\), not \(1, 1, 768\)",
        ),
        ("dino-vits16", 32, {"weights": "small"}, r"(?s)another architecture.*\(384, 3, 14, 14\)"),
        ("dinov2-vits14-reg", 28, {"weights": "small"}, "not found:\n  reg_token"),
        ("dino-vits16", 32, {"weights": "none"}, "does not exist"),
        ("dino-vits16", 32, {"weights": "w.pth"}, "is damaged, or is not a state dict"),
        ("dino-vits16", 32, {"weights": "w.safetensors"}, "not a complete safetensors file"),
        ("timm", 32, {}, "backbone.model: is required"),
        ("timm", 32, {"model": "vit_tiny_patch16_244"}, "Did you mean 'vit_tiny_patch16_224'"),
        ("timm", 32, {"model": "resnet18"}, "not a plain ViT"),
        ("timm", 32, {"model": "vit_base_patch16_rpn_224"}, "cannot be cut"),
        ("timm", 28, {"model": "eva02_tiny_patch14_224"}, "'moe' cannot be built.*not two plain layers"),
    ],
)
@pytest.mark.slow
def test_a_wrong_backbone_is_explained_when_planning(name, size, settings, message, out):
    Path("small").symlink_to(dinov2.DinoV2Small.published.path().parent)
    for file in ("w.pth", "w.safetensors"):
        Path(file).write_text("cut short")
    wrong = config(name, size, ffn="moe", **{f"backbone__{key}": value for key, value in settings.items()})
    with pytest.raises(InputError, match=message):
        gcdbench.plan(wrong, out)


def test_an_altered_weight_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(tmp_path / "model.safetensors")
    )
    with pytest.raises(InputError, match="is not the published facebook/dinov2-small"):
        dinov2.DinoV2Small.published.path()


@pytest.mark.slow
def test_offline_only_weights_that_are_not_cached_are_refused(monkeypatch, out):
    def offline(*arguments, **options):
        raise ConnectionError

    path = dinov2.DinoV2Small.published.path()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert dinov2.DinoV2Small.published.path() == path
    monkeypatch.setattr(dinov2.DinoV2Small, "published", HubWeights("nobody/nothing", "0"))
    with pytest.raises(InputError, match=r"not cached.*HF_HOME.*backbone\.weights"):
        gcdbench.run(config("dinov2-vits14", 28), out)
    assert not out.exists()

"""ConGCD in a model and a training loop of one's own."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torchvision.transforms.functional import normalize, to_tensor

from gcdbench import InputError, RunSpec
from gcdbench.components.network.inputs import Inputs
from gcdbench.congcd import Context, add_consensus, consensus_ffn
from gcdbench.core import registry
from support import SHARED_DATA, VARIANTS, needs_shared_data, scramble, tiny_encoder, tiny_spec

QUICK = {"primitives": {"epochs": 20, "decoder_width": 16, "lr": 0.01}, "fit": {"steps": 2}}
SPARSE = {"variant": "moe", "top_k": 1, "init": "slice"}


def vit(backbone="tiny-reg"):
    return registry.build("backbone", tiny_spec(backbone=backbone).backbone).load()


def quick_settings(variant):
    return {name: QUICK[name] for name in QUICK if name in registry.get("ffn", variant).Params.model_fields}


@pytest.mark.parametrize("init", ["beside", "fitted"])
@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_one_call_gives_a_timm_vit_the_benchmarks_network(variant, init):
    model, pixels = vit(), torch.randn(6, 3, 16, 16)
    quick = quick_settings(variant)
    added = add_consensus(model, pixels, variant, init=init, **quick)
    scramble(added.blocks, 0.05)
    encoder = tiny_encoder(backbone="tiny-reg", ffn=variant, ffn__init=init)
    state = {
        name.replace(".0.gamma", ".gamma") if name.count(".") == 3 else name: value
        for name, value in added.blocks.state_dict().items()
    }
    encoder.tail.blocks.load_state_dict(state)
    encoder.primitives = added.primitives
    torch.testing.assert_close(model(pixels), encoder(Inputs(pixels=pixels)).features, atol=1e-4, rtol=1e-4)


def test_the_patched_vit_trains_saves_and_loads():
    def new():
        return VisionTransformer(
            img_size=16, patch_size=4, embed_dim=16, depth=3, num_heads=2, num_classes=5, drop_path_rate=0.5
        ).double()

    model, pixels = new(), torch.randn(8, 3, 16, 16, dtype=torch.float64)
    loader = torch.utils.data.DataLoader(list(zip(pixels, range(8), strict=True)), batch_size=3)
    added, fresh = add_consensus(model, loader, K=3, **QUICK), new()
    untrained = add_consensus(fresh, K=3, **QUICK)
    assert model.training
    assert not torch.equal(model(pixels), model(pixels))  # stochastic depth is kept
    model.eval()(pixels).square().sum().backward()
    assert all((weight.grad is None) == ("primitives" in name) for name, weight in model.named_parameters())
    patches = model.blocks[:1](model._pos_embed(model.patch_embed(pixels)))[:, 1:]
    assert added.primitives.loss(patches) < 0.9 * untrained.primitives.loss(patches)

    with pytest.warns(UserWarning, match="primitives and units are untrained"):
        fresh(pixels)
    fresh.load_state_dict(model.state_dict())
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(copy.deepcopy(fresh).eval()(pixels), model(pixels))


def test_a_state_dict_loads_only_with_the_start_that_it_was_saved_with():
    pixels, saved = torch.randn(4, 3, 16, 16), vit()
    add_consensus(saved, pixels, init="slice", allow_changed_features=True, **QUICK)
    named, default = vit(), vit()
    add_consensus(named, init="slice", **QUICK)
    named.load_state_dict(saved.state_dict())
    torch.testing.assert_close(named(pixels), saved(pixels))
    add_consensus(default, **QUICK)
    with pytest.raises(RuntimeError, match="fitted_start"):
        default.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("settings", [QUICK | {"init": "slice"}, QUICK | {"init": "copy"}, SPARSE])
def test_a_start_without_a_fit_is_measured_and_refused_unless_changed_features_are_wanted(
    settings, monkeypatch
):
    model, pixels = scramble(vit(), 0.3), torch.randn(6, 3, 16, 16)
    pretrained, changed = model(pixels), copy.deepcopy(model)
    torch.manual_seed(0)
    add_consensus(changed, pixels, allow_changed_features=True, **settings)
    cosine = F.cosine_similarity(changed(pixels), pretrained).mean().item()

    def add_under(limit):
        monkeypatch.setattr("gcdbench.congcd._LEAST_COSINE", limit)
        torch.manual_seed(0)
        add_consensus(model, pixels, **settings)

    with pytest.raises(InputError, match=r"init='fitted' or init='beside'.*allow_changed_features"):
        add_under(cosine + 0.002)
    assert torch.equal(model(pixels), pretrained)
    add_under(cosine - 0.002)
    torch.testing.assert_close(model(pixels), changed(pixels))


@pytest.mark.parametrize(
    "settings", [*({"init": each} for each in ("fitted", "slice", "copy", "beside")), SPARSE]
)
def test_without_images_a_model_keeps_its_features_and_refuses_to_train(settings):
    model, pixels = vit(), torch.randn(4, 3, 16, 16)
    pretrained = model(pixels)
    add_consensus(model, **settings)
    with pytest.warns(UserWarning, match="untrained"):
        features = model(pixels)
    torch.testing.assert_close(features, pretrained)
    with pytest.raises(InputError, match="without ConGCD"):
        features.sum().backward()


def test_a_fit_that_cannot_restore_the_features_is_refused_and_leaves_the_model_as_it_was(monkeypatch):
    monkeypatch.setattr("gcdbench.congcd._LEAST_COSINE", 0.9999)
    model, pixels = vit(), torch.randn(2, 3, 16, 16)
    pretrained = model(pixels)
    with pytest.raises(InputError, match="more images than these 2"):
        add_consensus(model, pixels, "consensus-no-dominant", blocks=1)
    assert torch.equal(model(pixels), pretrained)


@pytest.mark.slow
@needs_shared_data
def test_dinov2_keeps_its_features_of_unseen_birds_without_images_and_with_too_short_a_fit():
    backbone = {"name": "dinov2-vits14", "image_size": 56}
    spec = RunSpec.parse({"dataset": "digits", "method": "simgcd", "backbone": backbone})
    dinov2 = registry.build("backbone", spec.backbone)
    dinov2.prepare(download=True)
    files = sorted((SHARED_DATA / "cub50").rglob("*.jpg"))[::9]
    birds = torch.stack([to_tensor(Image.open(file).convert("RGB").resize((56, 56))) for file in files])
    birds = normalize(birds, dinov2.architecture.mean, dinov2.architecture.std)[torch.randperm(len(files))]
    unseen, training, pretrained = birds[:32], birds[32:], dinov2.load()

    @torch.no_grad()
    def cosine(images):
        model = copy.deepcopy(pretrained)
        add_consensus(model, images, primitives={"epochs": 1}, fit={"steps": 6, "batch_size": 16})
        return F.cosine_similarity(model(unseen), pretrained(unseen)).mean()

    with pytest.warns(UserWarning, match="untrained"):
        assert cosine(None) > 0.9999
    assert cosine(training) > 0.85


def test_what_cannot_take_congcd_is_refused_and_left_as_it_was():
    patched = vit()
    add_consensus(patched)
    for model, settings, message in [
        (torch.nn.Linear(2, 2), {}, "Expected a timm VisionTransformer"),
        (patched, {}, "has ConGCD already"),
        (vit(), {"blocks": 4}, "only 3"),
        (vit(), {"k": 4}, "Did you mean 'K'"),
        (vit(), {"images": []}, "there is none"),
    ]:
        before = list(model.state_dict())
        with pytest.raises(InputError, match=message):
            add_consensus(model, **settings)
        assert list(model.state_dict()) == before


def test_the_ffn_works_alone():
    ffn, z = consensus_ffn(vit().blocks[0].mlp, K=3), torch.randn(2, 17, 16)
    masks = torch.rand(2, 16, 3).softmax(dim=-1)
    assert ffn(z, Context(1, z[:, 1:], masks)).tokens.shape == z.shape

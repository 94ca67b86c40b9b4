"""The add-on `lora`, against peft."""

import pytest
import torch

from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import TailBlock
from gcdbench.core import registry
from gcdbench.engine.stage import unwatched
from support import PATCHES, VARIANTS, WIDTH, random_masks, scramble, tiny_spec, tiny_trainer, weights_of

LAYERS = {"attention": ["attn.qkv", "attn.proj"], "ffn": ["ffn.mlp.fc1", "ffn.mlp.fc2"]}
LAYERS["both"] = LAYERS["attention"] + LAYERS["ffn"]


def lora(out, training=None, **params):
    return tiny_trainer(out, addons=[{"name": "lora", **params}], **training or {})


@pytest.mark.slow
@pytest.mark.parametrize("layers", LAYERS)
def test_the_network_equals_timms_under_peft_in_values_and_gradients(layers, out):
    from peft import LoraConfig, inject_adapter_in_model

    encoder = lora(out, rank=3, alpha=5.0, layers=layers).model.encoder.double()
    names = {
        f"blocks.{block + 1}.{layer.removeprefix('ffn.')}": f"tail.blocks.{block}.{layer}"
        for block in (0, 1)
        for layer in LAYERS[layers]
    }
    vit = registry.build("backbone", tiny_spec().backbone).load()
    vit = inject_adapter_in_model(LoraConfig(r=3, lora_alpha=5, target_modules=list(names)), vit).double()
    ours, theirs = [], []
    for their_name, our_name in names.items():
        layer, twin = encoder.get_submodule(our_name), vit.get_submodule(their_name)
        ours += [layer.A, layer.B]
        theirs += [twin.lora_A.default.weight, twin.lora_B.default.weight]
    for weight, twin in zip(ours, theirs, strict=True):
        twin.data = weight.data.normal_(std=0.2).clone()

    pixels, direction = torch.randn(4, 3, 16, 16).double(), torch.randn(4, WIDTH).double()
    features, expected = encoder(Inputs(pixels=pixels)).features, vit.forward_features(pixels)[:, 0]
    torch.testing.assert_close(features, expected)
    torch.testing.assert_close(
        torch.autograd.grad(features, ours, direction), torch.autograd.grad(expected, theirs, direction)
    )


@pytest.mark.parametrize("ffn", VARIANTS)
@pytest.mark.parametrize("freeze", [True, False])
def test_adapted_blocks_keep_the_shortcuts_which_change_no_value_or_gradient(ffn, freeze, out, monkeypatch):
    tail = lora(out, {"ffn": ffn}, freeze=freeze).model.encoder.tail.double()
    scramble(tail)
    x, direction = torch.randn(5, 1 + PATCHES, WIDTH).double(), torch.randn(5, WIDTH).double()
    masks, weights = random_masks(5, 8, torch.float64), [w for w in tail.parameters() if w.requires_grad]
    sizes, whole = [], TailBlock._whole
    monkeypatch.setattr("gcdbench.components.network.tail._TOKENS_AT_ONCE", 2 * (1 + PATCHES))
    monkeypatch.setattr(
        TailBlock, "_whole", lambda block, x, *rest: sizes.append(len(x)) or whole(block, x, *rest)
    )

    def with_gradients():
        features = tail(x, masks).features
        return features, torch.autograd.grad(features, weights, direction, materialize_grads=True)

    fast = with_gradients()
    assert sizes == [2, 2, 1]  # the first block in pieces, and the last on the class token alone
    for block in tail.blocks:
        block.register_forward_hook(lambda *_: None)  # any hook turns the shortcuts off
    torch.testing.assert_close(fast, with_gradients())
    assert sizes[3:] == [5, 5]


@pytest.mark.parametrize("change", ["extended", "base replaced", "base hooked"])
def test_an_adapter_whose_weight_may_not_be_all_that_it_computes_is_called(change, out):
    block = lora(out).model.encoder.tail.blocks[-1]
    assert block.allows_class_token_alone
    layer = block.attn.qkv
    if change == "base hooked":
        layer.base.register_forward_hook(lambda *_: None)
    else:
        changed = layer if change == "extended" else layer.base
        changed.__class__ = type("Changed", (type(changed),), {})
    assert not block.allows_class_token_alone


def test_the_network_starts_unchanged(out):
    plain, adapted = tiny_trainer(out), lora(out)
    torch.testing.assert_close(adapted.embed_centre_crops(), plain.embed_centre_crops())


@pytest.mark.parametrize(
    ("freeze", "training", "adapters_move", "pretrained_move"),
    [
        (True, {}, True, False),
        (False, {}, True, True),
        (False, {"training__backbone_lr_scale": 0.0}, True, False),
        (False, {"training__adapter_lr_scale": 0.0}, False, True),
    ],
)
def test_adapters_train_at_their_own_rate_in_every_trained_block(
    freeze, training, adapters_move, pretrained_move, out
):
    trainer = lora(out, training, freeze=freeze)
    before = weights_of(trainer)
    trainer.train(None, unwatched)
    blocks = {name: weight for name, weight in weights_of(trainer).items() if name.startswith("tail.blocks.")}
    assert sum(name.endswith((".A", ".B")) for name in blocks) == 2 * 4 * 2
    for name, weight in blocks.items():
        should_move = adapters_move if name.endswith((".A", ".B")) else pretrained_move
        assert torch.equal(weight, before[name]) != should_move, name


def test_the_class_tokens_attention_includes_the_adapters(out):
    block = scramble(lora(out).model.encoder.tail.blocks[-1])
    x, seen = torch.randn(3, 17, WIDTH), []
    attention = block.class_attention(x)
    block.attn.fused_attn = False
    block.attn.attn_drop.register_forward_hook(lambda module, given, weights: seen.append(weights))
    block(x, None)
    torch.testing.assert_close(attention, seen[0][:, :, 0])

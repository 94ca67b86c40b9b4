"""The class-token last block against the whole one."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gcdbench import TrainingError
from gcdbench.components.ffn.base import FFNOutput
from gcdbench.components.ffn.standard import Standard
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import TailBlock
from gcdbench.components.precision import quick_attention
from gcdbench.core import registry
from support import PATCHES, VARIANTS, WIDTH, random_masks, scramble, tiny_encoder, tiny_spec


def gradients(output, direction, tensors):
    return torch.autograd.grad((output * direction).sum(), tensors, materialize_grads=True)


@pytest.mark.parametrize("backbone", ["tiny", "tiny-reg"])
@pytest.mark.parametrize("trained_blocks", [1, 2, 3])
def test_the_standard_encoder_equals_timm_in_values_and_gradients(backbone, trained_blocks):
    changes = {"backbone": backbone, "backbone__trained_blocks": trained_blocks}
    encoder = tiny_encoder(**changes).double()
    model = registry.build("backbone", tiny_spec(**changes).backbone).load().double()
    pixels = torch.randn(5, 3, 16, 16, dtype=torch.float64, requires_grad=True)
    direction = torch.randn(5, WIDTH, dtype=torch.float64)

    fast, plain = encoder(Inputs(pixels=pixels)).features, model.forward_features(pixels)[:, 0]
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        gradients(fast, direction, [pixels, *encoder.trained_weights(new=False)]),
        gradients(plain, direction, [pixels, *model.blocks[-trained_blocks:].parameters()]),
    )


@pytest.mark.parametrize("backbone", ["tiny", "tiny-reg"])
@pytest.mark.parametrize(
    "changes",
    [{"ffn": name} for name in VARIANTS]
    + [{"ffn": "consensus", "ffn__rank": rank} for rank in ("channel", "token", "within-token")]
    + [{"ffn": "consensus", "ffn__init": "slice"}, {"ffn": "moe", "ffn__top_k": 2}],
    ids=str,
)
def test_the_class_token_block_equals_the_whole_block(backbone, changes):
    block = scramble(tiny_encoder(backbone=backbone, **changes).tail.blocks[-1]).double()
    x = torch.randn(6, block.prefix_tokens + PATCHES, WIDTH, dtype=torch.float64, requires_grad=True)
    direction = torch.randn(6, 1, WIDTH, dtype=torch.float64)

    fast, fast_ffn = block.class_token(x)
    whole, whole_ffn = block(x, random_masks(6, 8, torch.float64))
    torch.testing.assert_close((fast, fast_ffn.loss), (whole[:, :1], whole_ffn.loss))
    torch.testing.assert_close(fast_ffn.logs, whole_ffn.logs)
    tensors = [x, *block.parameters()]
    torch.testing.assert_close(
        gradients(fast, direction, tensors), gradients(whole[:, :1], direction, tensors)
    )


@torch.no_grad()
def test_patches_and_attention_are_given_only_to_a_method_that_reads_them():
    model = registry.build("backbone", tiny_spec(backbone="tiny-reg").backbone).load()
    inputs = Inputs(pixels=torch.randn(3, 3, 16, 16))
    seen = []
    attention = model.blocks[-1].attn
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, given, weights: seen.append(weights))
    tokens = model.forward_features(inputs.pixels)

    encoded = tiny_encoder({"patch_outputs", "attention"}, backbone="tiny-reg")(inputs)
    torch.testing.assert_close(encoded.patches, tokens[:, 3:])
    torch.testing.assert_close(encoded.attention, seen[0][:, :, 0])
    cheapest = tiny_encoder(backbone="tiny-reg")(inputs)
    assert (cheapest.patches, cheapest.attention) == (None, None)


def test_ffn_blocks_replaces_the_last_ones_and_never_changes_which_train():
    encoder = tiny_encoder(ffn="consensus", backbone__trained_blocks=3)
    assert [type(block.ffn).__name__ for block in encoder.tail.blocks] == [
        "Standard",
        "Consensus",
        "Consensus",
    ]
    trained = {name for name, weight in encoder.named_parameters() if weight.requires_grad}
    assert trained == {name for name, _ in encoder.named_parameters() if name.startswith("tail.blocks.")}


def test_the_class_token_block_holds_in_float32_for_tokens_off_centre_or_with_outliers():
    block = tiny_encoder().tail.blocks[-1]
    x = torch.randn(6, 1 + PATCHES, WIDTH) + 5
    x[:, 3, 0], x[:, 4] = 1000, 0
    torch.testing.assert_close(block.class_token(x)[0], block(x, None)[0][:, :1], atol=1e-4, rtol=1e-4)


def test_the_prefix_does_not_depend_on_its_chunks(monkeypatch):
    prefix, pixels = tiny_encoder().prefix, torch.randn(7, 3, 16, 16)
    at_once = prefix(pixels)
    monkeypatch.setattr("gcdbench.components.network.prefix._PATCHES_AT_ONCE", 2 * PATCHES)
    torch.testing.assert_close(prefix(pixels), at_once)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("tokens_need_a_gradient", [False, True])
def test_pieces_and_the_folded_norm_change_no_value_gradient_or_log(
    name, tokens_need_a_gradient, monkeypatch
):
    tail, masks = scramble(tiny_encoder(ffn=name).tail).double(), random_masks(5, 8, torch.float64)
    x = torch.randn(5, 1 + PATCHES, WIDTH, dtype=torch.float64, requires_grad=tokens_need_a_gradient)
    direction, sizes, whole = torch.randn(5, WIDTH, dtype=torch.float64), [], TailBlock._whole
    monkeypatch.setattr("gcdbench.components.network.tail._TOKENS_AT_ONCE", 2 * (1 + PATCHES))
    monkeypatch.setattr(
        TailBlock, "_whole", lambda block, x, *rest: sizes.append(len(x)) or whole(block, x, *rest)
    )

    def with_gradients():
        encoded, tensors = tail(x, masks), [x] * tokens_need_a_gradient + [*tail.blocks.parameters()]
        return encoded.features, encoded.ffn_logs, gradients(encoded.features, direction, tensors)

    fast = with_gradients()
    for block in tail.blocks:
        block.register_forward_hook(lambda *_: None)  # any hook turns the shortcuts off
    torch.testing.assert_close(fast, with_gradients())
    assert sizes == [2, 2, 1, 5, 5]


def test_an_ffn_with_a_loss_sees_the_whole_batch(monkeypatch):
    tail, x = tiny_encoder(ffn="moe", ffn__top_k=2).tail, torch.randn(5, 1 + PATCHES, WIDTH)
    at_once = tail(x).ffn_loss
    monkeypatch.setattr("gcdbench.components.network.tail._TOKENS_AT_ONCE", 1)
    torch.testing.assert_close(tail(x).ffn_loss, at_once)


def test_a_plugin_that_extends_a_built_in_ffn_sees_the_whole_batch(monkeypatch):
    class Counting(Standard):
        def forward(self, z, context):
            return FFNOutput(self.mlp(z), loss=torch.tensor(len(z)))

    monkeypatch.setattr("gcdbench.components.network.tail._TOKENS_AT_ONCE", 1)
    pretrained = registry.build("backbone", tiny_spec().backbone).load().blocks[-1]
    block = TailBlock(pretrained, Counting(Standard.Params(name="standard"), pretrained.mlp), 1)
    assert block(torch.randn(5, 1 + PATCHES, WIDTH), None)[1].loss == 5


@pytest.mark.parametrize(("most_tokens", "dtype"), [(PATCHES, torch.float32), (1 + PATCHES, torch.bfloat16)])
def test_attention_under_a_cpus_bf16_equals_torchs_own_to_bf16s_rounding(most_tokens, dtype, monkeypatch):
    monkeypatch.setattr("gcdbench.components.precision._MOST_TOKENS_UNFUSED", most_tokens)
    block = scramble(tiny_encoder().tail.blocks[-1])
    x, direction = torch.randn(2, 6, 1 + PATCHES, WIDTH)
    widths = []
    block.attn.proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].dtype))

    def with_gradients():
        with torch.autocast("cpu", torch.bfloat16):
            output = block(x, None)[0]
        return output, *gradients(output, direction, [block.attn.qkv.weight])

    ours = with_gradients()
    monkeypatch.setattr("gcdbench.components.network.tail.quick_attention", nullcontext)
    for wide, narrow in zip(ours, with_gradients(), strict=True):
        assert (wide - narrow).norm() < 0.02 * narrow.norm()
    assert widths == [dtype, torch.bfloat16]


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.eye(9, dtype=torch.bool)}],
    ids=str,
)
def test_quick_attention_keeps_the_options_of_the_call(options):
    parts = torch.randn(3, 2, 4, 9, 16, dtype=torch.float64)  # autocast leaves float64 as it is
    with torch.autocast("cpu", torch.bfloat16), quick_attention(parts):
        ours = F.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(*parts, **options))


class MixesTokens(nn.Module):
    """Wraps a layer in a way that no shortcut could know: every token gets a part of the mean token."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x, *rest):
        return self.base(x + x.mean(dim=1, keepdim=True), *rest)

    def __getattr__(self, name):
        """Passes for the wrapped layer, as peft's wrappers do."""
        return getattr(self.base, name) if name in ("weight", "bias") else super().__getattr__(name)


@pytest.mark.parametrize("how", ["wrapped", "hooked"])
@pytest.mark.parametrize(
    "layer",
    ["", ".norm1", ".attn", ".attn.qkv", ".attn.proj", ".ls1", ".norm2", ".ffn", ".ffn.mlp.fc1", ".ls2"],
)
def test_a_changed_layer_makes_the_last_block_take_the_plain_path(layer, how):
    tail, x = tiny_encoder().tail.double(), torch.randn(3, 1 + PATCHES, WIDTH, dtype=torch.float64)
    before, name = tail(x).features, f"blocks.1{layer}"
    if how == "wrapped":
        tail.set_submodule(name, MixesTokens(tail.get_submodule(name)))
    else:
        tail.get_submodule(name).register_forward_pre_hook(
            lambda _, given: (given[0] + given[0].mean(dim=1, keepdim=True), *given[1:])
        )
    plain = tail.norm(tail.blocks[1](tail.blocks[0](x, None)[0], None)[0])[:, 0]
    torch.testing.assert_close(tail(x).features, plain)
    assert not torch.allclose(plain, before)


class Prompted(torch.nn.Module):
    def __init__(self, block, prompts):
        super().__init__()
        self.block, self.prompts = block, prompts

    def forward(self, x, masks):
        tokens, output = self.block(torch.cat([x, self.prompts], dim=1), masks)
        return tokens[:, : x.shape[1]], output


@pytest.mark.parametrize("name", VARIANTS)
def test_every_ffn_treats_appended_tokens_as_registers(name):
    block, masks = scramble(tiny_encoder(ffn=name).tail.blocks[-1]), random_masks(3, 8)
    first, extra, patches = torch.randn(3, 3 + PATCHES, WIDTH).split([1, 2, PATCHES], dim=1)
    appended = block(torch.cat([first, patches, extra], dim=1), masks)[0].split([1, PATCHES, 2], dim=1)
    block.prefix_tokens, block.tokens = 3, None
    as_registers = block(torch.cat([first, extra, patches], dim=1), masks)[0].split([1, 2, PATCHES], dim=1)
    torch.testing.assert_close(appended, tuple(as_registers[part] for part in (0, 2, 1)))


@pytest.mark.parametrize(
    "change",
    [
        lambda blocks: blocks.__setitem__(1, Prompted(blocks[1], torch.randn(3, 2, WIDTH))),
        lambda blocks: blocks[1].register_forward_pre_hook(lambda _, given: (given[0].flip(2), given[1])),
        lambda blocks: blocks[1].attn.qkv.register_forward_hook(lambda _, given, result: 2 * result),
        lambda blocks: setattr(blocks[1], "attn", torch.nn.Sequential(torch.nn.Tanh(), blocks[1].attn)),
    ],
    ids=["prompts", "a hook on the block", "a hook on a layer", "a wrapped attention"],
)
def test_the_attention_is_what_a_changed_block_really_computes(change):
    tail, real = scramble(tiny_encoder(reads=["attention", "patch_outputs"]).tail), []
    attention = tail.blocks[1].attn
    change(tail.blocks)
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, given, weights: real.append(weights))
    encoded = tail(torch.randn(3, 1 + PATCHES, WIDTH))
    torch.testing.assert_close(encoded.attention, real[0][:, :, 0])
    assert (encoded.attention.requires_grad, encoded.patches.shape[1]) == (True, PATCHES)


def test_an_attention_that_was_replaced_is_an_error():
    tail = tiny_encoder(reads=["attention"]).tail
    tail.blocks[1].attn.forward = lambda x: x
    with pytest.raises(TrainingError, match="attention was replaced"):
        tail(torch.randn(3, 1 + PATCHES, WIDTH))


@pytest.mark.parametrize("layer", ["", "attn", "attn.qkv"])
@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_backward_hooks_on_the_last_block_are_called(layer, hook):
    tail, calls = tiny_encoder().tail, []
    getattr(tail.blocks[1].get_submodule(layer), hook)(lambda *_: calls.append(layer))
    tail(torch.randn(3, 1 + PATCHES, WIDTH)).features.square().sum().backward()
    assert calls == [layer]

"""The six variants against a slow, literal reading of ConGCD's Eq. 6-10."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Mlp

from gcdbench.components.ffn.base import Context
from gcdbench.components.ffn.thresholds import sort_descending
from gcdbench.components.network.encoder import Inputs
from gcdbench.core import registry
from support import HIDDEN, PATCHES, VARIANTS, WIDTH, random_masks, scramble, tiny_encoder

# What each variant has, written out and not read from the code: dominant and contextual units, scheduler.
PARTS = {
    "consensus": (3, 2, True),
    "consensus-no-dominant": (0, 2, True),
    "consensus-no-contextual": (3, 0, True),
    "consensus-no-scheduler": (3, 2, False),
}


@pytest.fixture
def mlp():
    return Mlp(WIDTH, HIDDEN).double()


@pytest.fixture
def z():
    return torch.randn(2, 1 + PATCHES, WIDTH, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def masks():
    return random_masks(2, 3, torch.float64)


def build(name, mlp, **settings):
    variant = registry.get("ffn", name)
    own = {key: value for key, value in ({"K": 3} | settings).items() if key in variant.Params.model_fields}
    return variant(variant.Params(name=name, **own), mlp).double()


def apply(ffn, z, masks):
    return ffn(z, Context(1, z[:, 1:].detach(), masks if "masks" in ffn.reads else None))


def expert(ffn, unit, count, a):
    """E_u(a) = W2_u gelu(W1_u a)."""
    units = ffn.units
    own = np.array_split(np.arange(len(units.w1)), count)[unit]
    scale = count if ffn.params.init == "slice" else 1
    return scale * units.w2[:, own] @ F.gelu(units.w1[own] @ a + units.b1[own]) + units.b2


def kept_entries(ffn, image, token, rank, dominant):
    """1 where a token's activation is at least (or at most) the rank-th largest over the patches."""
    kept = []
    for channel in range(WIDTH):
        values = (image[:, channel] if ffn.params.rank == "channel" else image.mean(dim=1)).tolist()
        threshold = sorted(values[1:], reverse=True)[rank - 1]
        kept.append(values[token] >= threshold if dominant else values[token] <= threshold)
    return torch.tensor(kept, dtype=image.dtype)


def literal_consensus(ffn, name, image, token, masks):
    (dominants, contextuals, scheduled), params = PARTS[name], ffn.params
    count, z = dominants + contextuals, image[token]
    total = 0
    for unit in range(count):
        gate, real_rank = 1 / count, torch.tensor(PATCHES * params.r)
        if scheduled:
            gate = (ffn.gate.weight @ z).softmax(dim=0)[unit]
            separation = (ffn.separation.weight @ image[0]).softmax(dim=0)[unit]
            real_rank = PATCHES * (params.r + params.eta * separation)
        rank, dominant = min(max(round(real_rank.item()), 1), PATCHES), unit < dominants
        kept = kept_entries(ffn, image, token, rank, dominant)
        if scheduled:  # zero in value; in gradient, the slope of `kept` over the window
            window = round(params.gradient_window * PATCHES)
            low, high = max(rank - window, 1), min(rank + window, PATCHES)
            change = kept_entries(ffn, image, token, high, dominant) - kept_entries(
                ffn, image, token, low, dominant
            )
            kept = kept + change / (high - low) * (real_rank - real_rank.detach())
        mask = masks[token - 1, unit] if dominant and token > 0 else 1
        total = total + gate * expert(ffn, unit, count, z * mask * kept)
    return total


def literal(ffn, name, mlp, image, token, masks):
    z = image[token]
    pretrained = mlp.fc2.weight @ F.gelu(mlp.fc1.weight @ z + mlp.fc1.bias) + mlp.fc2.bias
    if name == "standard":
        return pretrained
    if name == "moe":
        mixed = sum(
            gate * expert(ffn, unit, 5, z) for unit, gate in enumerate((ffn.gate.weight @ z).softmax(0))
        )
    else:
        mixed = literal_consensus(ffn, name, image, token, masks)
    return mixed + pretrained if ffn.params.init == "beside" else mixed


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"init": "copy", "r": 0.2, "eta": 2.0},
        {"init": "beside", "beside_width": 0.1, "r": 0.01},
        {"rank": "token", "r": 0.3},
        {"r": 1.0},
    ],
    ids=str,
)
def test_each_variant_equals_the_literal_loop_in_values_and_gradients(name, settings, mlp, z, masks):
    ffn = scramble(build(name, mlp, **settings))
    fast = apply(ffn, z, masks).tokens
    slow = torch.stack(
        [
            torch.stack([literal(ffn, name, mlp, image, token, its_masks) for token in range(len(image))])
            for image, its_masks in zip(z, masks, strict=True)
        ]
    )
    torch.testing.assert_close(fast, slow)
    direction, tensors = torch.randn_like(fast), [z, *ffn.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(fast, tensors, direction), torch.autograd.grad(slow, tensors, direction)
    )


def test_a_selection_does_not_depend_on_its_pieces(mlp, monkeypatch):
    ffn, masks = scramble(build("consensus", mlp)), random_masks(5, 3, torch.float64)
    z = torch.randn(5, 1 + PATCHES, WIDTH, dtype=torch.float64, requires_grad=True)

    def with_gradients():
        tokens = apply(ffn, z, masks).tokens
        return tokens, torch.autograd.grad(tokens.square().sum(), [z, *ffn.parameters()])

    at_once = with_gradients()
    monkeypatch.setattr("gcdbench.components.ffn.thresholds._VALUES_AT_ONCE", 2 * z[0].numel())
    torch.testing.assert_close(with_gradients(), at_once)


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 5), st.booleans())
def test_numpys_sort_equals_torchs_and_leaves_its_input(images, patches, channels, with_ties):
    scores = torch.randn(images, patches, channels, generator=torch.Generator().manual_seed(patches))
    scores = scores.round() if with_ties else scores
    before = scores.clone()
    assert torch.equal(sort_descending(scores), before.mT.sort(descending=True).values)
    assert torch.equal(scores, before)


@pytest.mark.parametrize(
    ("name", "init"), [("moe", "slice"), ("moe", "copy"), *[(name, "beside") for name in VARIANTS[1:]]]
)
def test_these_starts_are_exactly_the_pretrained_ffn(name, init, mlp, z, masks):
    torch.testing.assert_close(apply(build(name, mlp, init=init), z, masks).tokens, mlp(z))


@pytest.mark.parametrize("name", VARIANTS[1:])
def test_slices_keep_the_pretrained_parameter_count(name, mlp):
    def count(module):
        return sum(weight.numel() for weight in module.parameters())

    assert count(build(name, mlp).units) == count(mlp)


@pytest.mark.parametrize("name", PARTS)
def test_r_changes_the_output(name, mlp, z, masks):
    low, high = (apply(build(name, mlp, r=r), z, masks).tokens for r in (0.25, 0.5))
    assert (low - high).abs().max() > 0.01


@pytest.mark.parametrize("name", [name for name, (*_, scheduled) in PARTS.items() if scheduled])
def test_eta_changes_the_output_and_the_logged_ratio(name, mlp, z, masks):
    low, high = (apply(build(name, mlp, eta=eta), z, masks) for eta in (0.0, 0.75))
    assert (low.tokens - high.tokens).abs().max() > 0.01
    units = sum(PARTS[name][:2])
    assert low.logs["ratio"].tolist() == [0.5] * units
    assert high.logs["ratio"].tolist() == [round(PATCHES * (0.5 + 0.75 / units)) / PATCHES] * units


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("trained_blocks", [1, 2])
def test_shuffling_masks_across_patches_matters_with_two_blocks_and_dominant_units(name, trained_blocks):
    encoder = tiny_encoder(ffn=name, backbone__trained_blocks=trained_blocks)
    tokens, masks = torch.randn(4, 1 + PATCHES, WIDTH), random_masks(4, 8)
    kept, shuffled = (
        encoder(Inputs(tokens=tokens, masks=each)).features
        for each in (masks, masks[:, torch.randperm(PATCHES)])
    )
    if trained_blocks == 2 and PARTS.get(name, [0])[0]:
        assert (kept - shuffled).abs().max() > 0.01
    else:
        assert torch.equal(kept, shuffled)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("consensus-no-dominant", {"K", "primitives"}),
        ("consensus-no-contextual", {"M"}),
        ("consensus-no-scheduler", {"eta", "gradient_window"}),
    ],
)
def test_an_ablation_loses_just_the_settings_of_its_part(name, lost):
    whole, ablated = (set(registry.get("ffn", each).Params.model_fields) for each in ("consensus", name))
    assert ablated == whole - lost


@pytest.mark.parametrize(
    ("name", "units"), [("consensus-no-dominant", slice(3, 5)), ("consensus-no-contextual", slice(0, 3))]
)
def test_removing_units_equals_consensus_with_those_units_shut(name, units, mlp, z, masks):
    whole, ablated = (build(each, mlp, init="copy") for each in ("consensus", name))
    neurons = slice(units.start * HIDDEN, units.stop * HIDDEN)
    with torch.no_grad():
        scramble(whole)
        z = z.detach()
        z[..., 0] = 1  # a constant channel, through which a weight can shut a unit for every token
        shut = torch.ones(5, dtype=torch.bool).index_fill(0, torch.arange(5)[units], False)
        whole.gate.weight[shut, 0] = whole.separation.weight[shut, 0] = -1e3
        ablated.load_state_dict(
            {
                "units.w1": whole.units.w1[neurons],
                "units.b1": whole.units.b1[neurons],
                "units.w2": whole.units.w2[:, neurons],
                "units.b2": whole.units.b2,
                "gate.weight": whole.gate.weight[units],
                "separation.weight": whole.separation.weight[units],
            }
        )
    torch.testing.assert_close(apply(ablated, z, masks).tokens, apply(whole, z, masks).tokens)


def test_removing_the_scheduler_equals_consensus_at_equal_gates_without_eta(mlp, z, masks):
    whole, ablated = build("consensus", mlp, eta=0.0), build("consensus-no-scheduler", mlp)
    ablated.load_state_dict(scramble(whole.units).state_dict(prefix="units."))
    torch.testing.assert_close(apply(ablated, z, masks).tokens, apply(whole, z, masks).tokens)


@pytest.mark.parametrize("top_k", [1, 2])
def test_sparse_moe_mixes_its_top_units_and_has_a_balance_loss(top_k, mlp, z):
    ffn = scramble(build("moe", mlp, top_k=top_k, balance_weight=0.5))
    output = apply(ffn, z, None)
    gates = (z @ ffn.gate.weight.T).softmax(dim=-1)
    weights, units = gates[1, 4].topk(top_k)
    expected = sum(
        w * expert(ffn, u, 5, z[1, 4]) for w, u in zip(weights / weights.sum(), units, strict=True)
    )
    torch.testing.assert_close(output.tokens[1, 4], expected)

    load = gates[:, 0].topk(top_k).indices.flatten().bincount(minlength=5) / (2 * top_k)
    torch.testing.assert_close(output.loss, 0.5 * 5 * (load * gates[:, 0].mean(dim=0)).sum())
    assert torch.autograd.grad(output.tokens.sum(), ffn.gate.weight)[0].abs().max() > 1e-3

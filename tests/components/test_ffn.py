"""The six variants against a slow, literal reading of ConGCD's Eq. 6-10."""

import math
import os
import subprocess
import sys
import warnings
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Mlp

from gcdbench import InputError, RunSpec
from gcdbench.components.ffn import sorting
from gcdbench.components.ffn.base import Context
from gcdbench.components.ffn.sorting import sort_descending
from gcdbench.components.network.inputs import Inputs
from gcdbench.core import registry
from support import HIDDEN, PATCHES, VARIANTS, WIDTH, random_masks, scramble, tiny_encoder, tiny_spec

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


def expert(ffn, unit, count, a, keep=lambda hidden: 1):
    """E_u(a) = W2_u gelu(W1_u a). `keep` selects among the hidden activations."""
    units = ffn.units
    own = np.array_split(np.arange(len(units.w1)), count)[unit]
    scale = count if ffn.params.init in ("slice", "fitted") else 1
    hidden = units.w1[own] @ a + units.b1[own]
    return scale * units.w2[:, own] @ (F.gelu(hidden) * keep(hidden)) + units.b2


def gates_of(ffn, z):
    logits, limit = ffn.gate.weight @ z, ffn.params.gate_limit
    return (logits if limit is None else limit * torch.tanh(logits / limit)).softmax(dim=0)


def kept_entries(values, ranked, ratio, dominant, window_share):
    """1 where a value is at least (or at most) the R-th largest in its own list of `ranked`."""
    size = len(ranked[0])

    def at(rank):
        thresholds = [sorted(each, reverse=True)[rank - 1] for each in ranked]
        pairs = zip(values, thresholds, strict=True)
        return torch.tensor([a >= b if dominant else a <= b for a, b in pairs], dtype=torch.float64)

    real_rank = size * ratio
    rank, window = min(max(round(real_rank.item()), 1), size), max(1, round(window_share * size))
    low, high = max(rank - window, 1), min(rank + window, size)
    # The second term is zero in value. In gradient it is the slope of the selection over the window.
    return at(rank) + (at(high) - at(low)) / (high - low) * (real_rank - real_rank.detach())


def literal_unit(ffn, name, unit, image, token, masks):
    (dominants, contextuals, scheduled), params = PARTS[name], ffn.params
    count, z, dominant = dominants + contextuals, image[token], unit < dominants
    gate, window = 1 / count, getattr(params, "gradient_window", 0)
    ratio = torch.tensor(params.r_per_unit[unit] if params.r_per_unit else params.r, dtype=torch.float64)
    if scheduled:
        gate, share = gates_of(ffn, z)[unit], (ffn.separation.weight @ image[0]).softmax(dim=0)[unit]
        ratio = ratio + params.eta * (share if params.schedule == "literal" else share - 1 / count)
    masked = z * (masks[token - 1, unit] if dominant and token > 0 else 1)
    if params.rank == "within-token":

        def keep(hidden):
            return kept_entries(hidden.tolist(), [hidden.tolist()] * len(hidden), ratio, dominant, window)

        return gate * expert(ffn, unit, count, masked, keep)
    scores = image if params.rank == "channel" else image.mean(dim=1, keepdim=True).expand_as(image)
    kept = kept_entries(scores[token].tolist(), scores[1:].T.tolist(), ratio, dominant, window)
    return gate * expert(ffn, unit, count, masked * kept)


def literal(ffn, name, mlp, image, token, masks):
    z = image[token]
    pretrained = mlp.fc2.weight @ F.gelu(mlp.fc1.weight @ z + mlp.fc1.bias) + mlp.fc2.bias
    if name == "standard":
        return pretrained
    if name == "moe":
        mixed = sum(gate * expert(ffn, unit, 5, z) for unit, gate in enumerate(gates_of(ffn, z)))
    else:
        units = range(sum(PARTS[name][:2]))
        mixed = sum(literal_unit(ffn, name, unit, image, token, masks) for unit in units)
    return mixed + pretrained if ffn.params.init == "beside" else mixed


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"init": "slice"},
        {"init": "copy", "r": 0.2, "eta": 2.0},
        {"init": "beside", "beside_width": 0.1, "r": 0.01, "rank": "channel"},
        {"init": "fitted", "rank": "token", "r": 0.3, "gate_limit": 0.5},
        {"init": "fitted", "rank": "within-token", "r_per_unit": [0.2, 0.9, 0.5, 0.7, 0.3]},
        {"init": "slice", "r": 1.0},
    ],
    ids=str,
)
def test_each_variant_equals_the_literal_loop_in_values_and_gradients(
    name, settings, mlp, z, masks, monkeypatch
):
    if "r_per_unit" in settings and name in PARTS:
        settings = settings | {"r_per_unit": settings["r_per_unit"][: sum(PARTS[name][:2])]}
    ffn = scramble(build(name, mlp, **settings))
    unit_by_unit = apply(ffn, z, masks).tokens
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        batched = apply(ffn, z, masks).tokens
    slow = torch.stack(
        [
            torch.stack([literal(ffn, name, mlp, image, token, its_masks) for token in range(len(image))])
            for image, its_masks in zip(z, masks, strict=True)
        ]
    )
    direction, tensors = torch.randn_like(slow), [z, *ffn.parameters()]
    gradients = torch.autograd.grad(slow, tensors, direction)
    for fast in (unit_by_unit, batched):
        torch.testing.assert_close(fast, slow)
        torch.testing.assert_close(torch.autograd.grad(fast, tensors, direction), gradients)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [
        ("consensus", {"init": "slice"}, 1 + PATCHES),
        ("consensus", {"init": "fitted", "rank": "within-token"}, 1 + PATCHES),
        ("consensus-no-dominant", {"init": "beside"}, 1),
        ("consensus-no-contextual", {"init": "copy", "rank": "token"}, 1 + PATCHES),
        ("consensus-no-scheduler", {"init": "slice"}, 1 + PATCHES),
        ("moe", {"init": "slice", "top_k": 2}, 1 + PATCHES),
    ],
    ids=str,
)
def test_the_batched_form_compiles_as_one_graph_and_equals_the_eager_one(name, settings, tokens, bf16, mlp):
    ffn, z = scramble(build(name, mlp, **settings)).float(), torch.randn(2, 1 + PATCHES, WIDTH)
    context = Context(1, z[:, 1:], random_masks(2, 3) if "masks" in ffn.reads else None)
    z, direction = z[:, :tokens].clone().requires_grad_(), torch.randn(2, tokens, WIDTH)

    def results(layer):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = layer(z, context)
        loss = (output.tokens * direction).sum() + (0 if output.loss is None else output.loss)
        return [output.tokens, *output.logs.values(), *torch.autograd.grad(loss, [z, *ffn.parameters()])]

    torch.compiler.reset()
    compiled = results(torch.compile(ffn, backend="aot_eager", fullgraph=True, dynamic=False))
    for batched, eager in zip(compiled, results(ffn), strict=True):
        assert batched.dtype == eager.dtype
        assert (batched - eager).norm() <= (0.02 if bf16 else 1e-5) * eager.norm()


def test_runs_that_differ_in_r_and_eta_share_their_compiled_code(mlp, z, masks):
    torch.compiler.reset()
    compiled = torch.compile(apply, backend="eager", fullgraph=True, dynamic=False)
    first, second = (
        build("consensus", mlp, init="slice", r=r, eta=eta) for r, eta in [(0.5, 0.5), (0.2, 2.0)]
    )
    compiled(first, z, masks)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(second, z, masks).tokens, apply(second, z, masks).tokens)


def test_a_selection_does_not_depend_on_its_pieces(mlp, monkeypatch):
    ffn, masks = scramble(build("consensus", mlp, rank="channel")), random_masks(5, 3, torch.float64)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sort_is_one_operation_whose_result_a_compiler_can_foresee(dtype):
    scores = torch.randn(2, 6, 3).to(dtype)[:, 1:]
    torch.library.opcheck(sort_descending, (scores,), test_utils=["test_schema", "test_faketensor"])
    assert torch.equal(sort_descending(scores), scores.mT.sort(descending=True).values)


KERNEL_CHECK = """
import torch
from gcdbench.components.sort_kernel import sort_into

device = "cuda" if torch.cuda.is_available() else "cpu"
for patches, channels in [(1, 1), (5, 11), (8, 8)]:
    plain = torch.randn(2, patches + 1, channels, device=device)[:, 1:]
    for scores in (plain, plain.round().mT.contiguous().mT):
        ranked = scores.new_zeros(3, channels, patches)
        sort_into(scores, ranked[:2])
        assert torch.equal(ranked[:2], scores.mT.sort(descending=True).values)
        assert not ranked[2].any()
"""
KERNEL_COMPILATION = """
import triton
from triton.backends.compiler import GPUTarget
from gcdbench.components.sort_kernel import _sort

sizes = {"channel_stride": 1, "patches": 5, "channels": 11, "padded": 8, "rows": 8}
types = {"scores": "*fp32", "ranked": "*fp32", "image_stride": "i32", "patch_stride": "i32"}
source = triton.compiler.ASTSource(_sort, types | dict.fromkeys(sizes, "constexpr"), sizes)
triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1})
"""
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.mark.slow
@needs_triton
def test_tritons_sort_equals_torchs_for_any_size_and_strides():
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env=os.environ | interpret, check=True)


@pytest.mark.slow
@needs_triton
def test_tritons_sort_compiles_for_an_h100(tmp_path):
    """Triton's interpreter accepts code that its compiler refuses."""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", KERNEL_COMPILATION], env=environment, check=True)


def test_triton_is_tried_only_on_request_and_its_failure_is_reported_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcdbench.components.sort_kernel", None)
    monkeypatch.setattr(sorting, "_triton_has_failed", False)
    monkeypatch.delenv("GCDBENCH_TRITON", raising=False)
    tensors = torch.randn(1, 4, 2), torch.empty(1, 2, 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (sorting._sorted_by_triton(*tensors), caught) == (False, [])
        monkeypatch.setenv("GCDBENCH_TRITON", "1")
        assert [sorting._sorted_by_triton(*tensors) for _ in range(2)] == [False, False]
    assert ["ModuleNotFoundError" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("name", "init"), [("moe", "slice"), ("moe", "copy"), *[(name, "beside") for name in VARIANTS[1:]]]
)
def test_these_starts_are_exactly_the_pretrained_ffn(name, init, mlp, z, masks):
    torch.testing.assert_close(apply(build(name, mlp, init=init), z, masks).tokens, mlp(z))


@pytest.mark.parametrize("name", VARIANTS[1:])
def test_slices_keep_the_pretrained_parameter_count(name, mlp):
    def count(module):
        return sum(weight.numel() for weight in module.parameters())

    assert count(build(name, mlp, init="slice").units) == count(mlp)


@pytest.mark.parametrize("name", PARTS)
def test_r_changes_the_output(name, mlp, z, masks):
    low, high = (apply(build(name, mlp, init="slice", r=r), z, masks).tokens for r in (0.25, 0.5))
    assert (low - high).abs().max() > 0.01


@pytest.mark.parametrize("name", [name for name, (*_, scheduled) in PARTS.items() if scheduled])
def test_under_the_literal_schedule_eta_changes_the_output_and_the_starting_ratio(name, mlp, z, masks):
    low, high = (apply(build(name, mlp, init="slice", eta=eta), z, masks) for eta in (0.0, 0.75))
    assert (low.tokens - high.tokens).abs().max() > 0.01
    units = sum(PARTS[name][:2])
    assert low.logs["ratio"].tolist() == [0.5] * units
    assert high.logs["ratio"].tolist() == [round(PATCHES * (0.5 + 0.75 / units)) / PATCHES] * units


@pytest.mark.parametrize("init", ["beside", "fitted"])
@pytest.mark.parametrize("rank", ["channel", "within-token"])
@pytest.mark.parametrize("r", [0.25, 0.5])
def test_all_ablations_start_at_one_ratio_whatever_the_unit_counts_and_eta(init, rank, r, z):
    mlp = Mlp(WIDTH, 960).double()  # every unit's width is then a multiple of 4
    for name, (dominants, contextuals, eta) in product(PARTS, [(3, 2, 0.5), (8, 2, 2.0), (1, 1, 0.0)]):
        ffn = build(name, mlp, init=init, rank=rank, r=r, K=dominants, M=contextuals, eta=eta)
        logs = apply(ffn, z, random_masks(2, dominants, torch.float64)).logs
        assert set(logs["ratio"].tolist()) == {r}, name


def test_eta_moves_the_ratios_apart_and_leaves_their_mean_at_r(mlp, z, masks):
    ratios = {}
    for eta in (0.25, 0.5):
        ffn = build("consensus", mlp, rank="channel", eta=eta)
        torch.manual_seed(0)
        scramble(ffn.separation, 1.0)
        ratios[eta] = apply(ffn, z, masks).logs["ratio"]
        assert ratios[eta].mean() == pytest.approx(0.5, abs=0.5 / PATCHES)  # ranks are whole numbers
    assert ratios[0.5].std() > 1.5 * ratios[0.25].std() > 0


@pytest.mark.parametrize("name", ["moe", "consensus"])
def test_a_gate_cannot_run_away_however_large_its_weights_grow(name, mlp, z):
    bounded, unbounded = (
        scramble(build(name, mlp, **settings).gate, 1000)(z) for settings in ({}, {"gate_limit": None})
    )
    assert (bounded.amax(dim=-1) / bounded.amin(dim=-1)).max() <= math.exp(2) + 1e-9
    assert unbounded.max() > 0.999


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ffn__r_per_unit": [0.5, 0.5]}, "expected 10 ratios"),
        ({"ffn__r_per_unit": [0.5] * 9 + [0.0]}, "above 0"),
        ({"ffn__r_per_unit": [0.5] * 10, "ffn__r": 0.2}, "Set only one of the two"),
        ({"ffn__unit_lr_scale": "head"}, "'backbone' or 'ffn'"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        tiny_spec(ffn="consensus", **settings)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("trained_blocks", [1, 2])
def test_shuffling_masks_across_patches_matters_with_two_blocks_and_dominant_units(name, trained_blocks):
    init = {} if name == "standard" else {"ffn__init": "slice"}  # new units start with an output of zero
    encoder = tiny_encoder(ffn=name, backbone__trained_blocks=trained_blocks, **init)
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
        ("consensus-no-scheduler", {"eta", "schedule", "gradient_window", "gate_limit", "gate_lr_scale"}),
    ],
)
def test_an_ablation_loses_just_the_settings_of_its_part(name, lost):
    whole, ablated = (set(registry.get("ffn", each).Params.model_fields) for each in ("consensus", name))
    assert ablated == whole - lost


def first_step(name, mlp, z, **settings):
    """How far one step of SGD lowers a linear loss, with the pretrained weights held still."""
    ffn = build(name, mlp, beside_width=1.0, **settings)
    with torch.no_grad():  # equal units, so that only their number differs
        ffn.units.w1.copy_(mlp.fc1.weight.repeat(len(ffn.units.widths), 1))
    masks = z.new_ones(len(z), PATCHES, settings.get("K", 3))
    before = apply(ffn, z, masks).tokens.sum()
    before.backward()
    with torch.no_grad():
        for weight, scale in ffn.lr_scales(backbone=0.0, ffn=0.0).items():
            weight -= 1e-4 * scale * weight.grad
        return (before - apply(ffn, z, masks).tokens.sum()).item()


@pytest.mark.parametrize(
    ("name", "count"), [("moe", "K"), ("consensus-no-dominant", "M"), ("consensus-no-contextual", "K")]
)
def test_a_step_moves_the_output_equally_far_with_few_units_and_with_many(name, count, mlp, z):
    def steps(**settings):
        others = 2 if name == "moe" else 0
        return [first_step(name, mlp, z, **{count: units - others}, **settings) for units in (4, 10, 20)]

    four, ten, twenty = steps()
    assert ten > 0
    assert [four, twenty] == pytest.approx([ten, ten])
    assert steps(lr_reference_units=20) == pytest.approx([ten / 2] * 3)


@pytest.mark.parametrize("top_k", [None, 1, 2, 5])
def test_a_step_moves_a_mixture_of_experts_no_further_than_consensus(top_k, mlp, z):
    consensus = first_step("consensus", mlp, z, K=8)
    assert 0 < first_step("moe", mlp, z, K=8, top_k=top_k) < consensus
    undamped = first_step("moe", mlp, z, K=8, top_k=top_k, unit_lr_scale=1, lr_reference_units=top_k or 10)
    assert undamped > consensus


def test_the_gates_rate_grows_with_the_units_too_and_only_beside_the_pretrained_ffn(mlp):
    def scales(**settings):
        ffn = build("consensus", mlp, K=3, M=2, **settings)
        found = ffn.lr_scales(backbone=0.1, ffn=0.01)
        return found[ffn.units.w2], found[ffn.gate.weight]

    assert scales() == (0.5, 0.5)
    assert scales(unit_lr_scale="backbone", gate_lr_scale=3) == (0.1, 1.5)
    assert scales(unit_lr_scale="backbone", gate_lr_scale="ffn") == (0.1, 0.01)
    assert scales(init="fitted", unit_lr_scale=2, gate_lr_scale=3) == (2, 3)
    assert [scales(init=init) for init in ("slice", "copy", "fitted")] == [(0.1, 0.1)] * 3


@pytest.mark.parametrize("init", ["beside", "fitted", "slice", "copy"])
def test_only_the_chosen_starts_settings_tell_runs_apart(init):
    def matters(**change):
        plain, changed = (tiny_spec(ffn="consensus", ffn__init=init, **each) for each in ({}, change))
        return plain.identity() != changed.identity()

    assert matters(ffn__beside_width=0.5) == matters(ffn__lr_reference_units=5) == (init == "beside")
    assert matters(ffn__fit__lr=0.5) == (init == "fitted")


@pytest.mark.parametrize("name", VARIANTS[1:])
@pytest.mark.parametrize(
    ("backbone", "init"), [("dino-vitb16", "slice"), ("dino-vits16", "slice"), ("dinov2-vitb14", "beside")]
)
def test_the_default_is_the_papers_on_dino_and_is_remarked_on_elsewhere(name, backbone, init):
    spec = RunSpec.parse({"dataset": "digits", "backbone": backbone, "method": "simgcd", "ffn": name})
    assert spec.ffn.init == init
    assert bool(spec.component("ffn").remark(spec.ffn)) == (init == "beside")
    assert set(spec.component("ffn").unpublished) <= set(spec.ffn.leaves())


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
    ffn = scramble(build("moe", mlp, init="slice", top_k=top_k, balance_weight=0.5))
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

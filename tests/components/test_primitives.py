import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import adjusted_rand_score

import gcdbench
from gcdbench.components.primitives import PrimitiveModel, PrimitiveSettings
from support import scramble, tiny_config


def made_up_maps(count, materials):
    """6 x 6 token maps of three materials: a top band, and two sides whose borders and order vary."""
    rows, columns = torch.meshgrid(torch.arange(6), torch.arange(6), indexing="ij")
    top, left = torch.randint(1, 4, (count, 1, 1)), torch.randint(2, 5, (count, 1, 1))
    regions = torch.where(rows < top, 0, torch.where(columns < left, 1, 2))
    regions = torch.where(torch.rand(count, 1, 1) < 0.5, regions, regions.flip(2)).flatten(1)
    # Each image has its own shade of a material, which only a slot can tell the decoder.
    shades = materials + 0.5 * torch.randn(count, *materials.shape)
    tokens = shades[torch.arange(count)[:, None], regions]
    # Like a ViT's, the tokens tell their place. A slot is a mean of tokens, and has no other way to know it.
    places = torch.stack([rows.flatten(), columns.flatten()], dim=1) / 2.5 - 1
    tokens = torch.cat([tokens, 2 * places.expand(count, -1, -1)], dim=-1)
    return tokens + 0.1 * torch.randn_like(tokens), regions


@pytest.mark.slow
def test_the_model_separates_the_regions_of_a_made_up_token_map():
    materials = torch.randn(3, 14)
    model = PrimitiveModel(16, 36, 3, PrimitiveSettings(slot_width=32, decoder_width=64))
    unseen, regions = made_up_maps(50, materials)

    def agreement():
        slots = model.masks(unseen).argmax(dim=-1)
        return sum(map(adjusted_rand_score, regions, slots)) / len(regions)

    before = agreement()
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(1600):
        optimiser.zero_grad()
        model.loss(made_up_maps(32, materials)[0], model.slots.draw_noise(32)).backward()
        optimiser.step()
    assert before < 0.3
    assert agreement() > 0.9
    assert model.masks(unseen).amax(dim=-1).mean() > 0.8


def test_the_model_equals_a_literal_reading_of_its_equations():
    model = scramble(PrimitiveModel(8, 5, 3, PrimitiveSettings(slot_width=4, decoder_width=6))).double()
    attention, decoder = model.slots, model.decoder
    patches = torch.randn(1, 5, 8, dtype=torch.float64)
    z = F.layer_norm(patches[0], [8])

    slots = attention.mean
    for _ in range(3):
        scores = attention.key(z) @ attention.query(attention.slot_norm(slots)).T / 4**0.5
        claims = scores.softmax(dim=1)
        slots = attention.update((claims / claims.sum(dim=0)).T @ attention.value(z), slots)
    hidden = F.relu(decoder.second(F.relu(decoder.first(slots[:, None] + decoder.position))))
    masks = decoder.logit(hidden).softmax(dim=0)
    reconstruction = (masks * decoder.reconstruction(hidden)).sum(dim=0)

    close = {"atol": 1e-6, "rtol": 1e-6}
    torch.testing.assert_close(model.masks(patches)[0], masks[..., 0].T, **close)
    fast = decoder.reconstruct(attention(z[None]))[0]
    torch.testing.assert_close(fast, reconstruction, **close)
    weights = [attention.mean, *decoder.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(F.mse_loss(fast, z), weights),
        torch.autograd.grad(F.mse_loss(reconstruction, z), weights),
        **close,
    )


def test_uniform_masks_are_recorded_and_flagged(out):
    outcome = gcdbench.run(tiny_config(ffn="consensus", ffn__primitives__epochs=1), out)
    assert 1 / 8 <= outcome.records[0].diagnostics["mask_peak"] < 0.2
    assert "uniform-masks" in outcome.leaderboard["warnings"][0]


def test_one_block_warns_and_trains_no_primitives(out):
    plan = gcdbench.plan(tiny_config(ffn="consensus", ffn__init="fitted", backbone__trained_blocks=1), out)
    assert "K only counts units" in plan.warnings[0]
    assert {task.kind for task in plan.tasks} == {"bank", "fit", "training"}
    assert not gcdbench.plan(tiny_config(ffn="consensus"), out).warnings

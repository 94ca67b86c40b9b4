"""The token bank against live views."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gcdbench
from gcdbench import InputError
from gcdbench.engine.stage import unwatched
from support import make, tiny_config, tiny_run, tiny_trainer

FIXED_SEEDS = {"ffn.primitives.seed": 0, "ffn.fit.seed": 0}


def test_centre_crops_and_their_masks_equal_the_live_ones(out):
    banked, live = (tiny_trainer(out, ffn="consensus", training__views=views) for views in (3, "live"))
    rows = np.arange(80)
    stored = banked.source.centre_crops(rows)
    tokens = live.model.encoder.prefix(live.source.centre_crops(rows).pixels)
    torch.testing.assert_close(stored.tokens, tokens, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(
        stored.masks, live.model.encoder.primitives.masks(tokens[:, 1:]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("ffn", ["standard", "moe"])
def test_training_on_a_bank_equals_live_training_where_views_cannot_differ(ffn, out):
    # The crop is the whole image, so only the rounding to 16 bits sets the two apart.
    banked, live = (
        tiny_trainer(out, ffn=ffn, augmentation__crop_fraction=1.0, training__views=views)
        for views in (2, "live")
    )
    untrained = live.embed_centre_crops()["logits"]
    for trainer in (banked, live):
        trainer.train(None, unwatched)
    torch.testing.assert_close(banked.embed_centre_crops(), live.embed_centre_crops(), atol=0.02, rtol=0)
    assert (live.embed_centre_crops()["logits"] - untrained).abs().max() > 0.2


def test_a_batch_pairs_two_stored_views_of_each_image_with_their_own_masks(out):
    trainer = tiny_trainer(out, ffn="consensus", augmentation__crop_fraction=0.1)
    views = torch.from_numpy(np.stack([np.load(view.path) for view in trainer.source.banks[0]])).float()
    batch = next(trainer.batches(0))
    matches = (views[:, batch.images] == batch.inputs.tokens).flatten(2).all(dim=2)
    distinct = matches.sum(dim=0) == 1  # two blank crops of a digit can be equal
    assert matches.any(dim=0).all()
    first, second = matches.int().argmax(dim=0).chunk(2)
    both = torch.logical_and(*distinct.chunk(2))
    assert (first != second)[both].all()
    assert set(first[both].tolist()) == {0, 1, 2}
    fresh = trainer.model.encoder.primitives.masks(batch.inputs.tokens[:, 1:])
    torch.testing.assert_close(batch.inputs.masks, fresh, atol=2e-4, rtol=0)


def test_raising_the_views_adds_files_and_changes_none(out):
    gcdbench.run(tiny_config(training__views=2), out)
    plan = gcdbench.plan(tiny_config(training__views=4), out)
    assert [task.label for task in plan.tasks[:-1]] == ["token bank, view 3", "token bank, view 4"]
    assert plan.cache_bytes == 2 * 80 * 17 * 16 * 2


def test_a_view_depends_on_its_image_and_not_on_the_others(out):
    by_image = []
    for count in (4, 8):
        view = tiny_run(out, dataset__images_per_class=count).training.source.banks[0][1]
        make(view)
        by_image.append(dict(zip(view.images.digests, np.load(view.path), strict=True)))
    for digest, tokens in by_image[0].items():
        np.testing.assert_allclose(tokens, by_image[1][digest], rtol=2e-3, atol=1e-4)


def test_banks_and_primitives_with_a_fixed_seed_are_shared_by_seeds_variants_and_splits(out):
    grid = {"ffn": ["standard", "consensus", "consensus-no-scheduler"], "dataset.split_seed": [0, 1]}
    plan = gcdbench.plan(
        tiny_config(ffn="consensus", ffn__init="fitted", seeds=[0, 1], grid=grid) | FIXED_SEEDS, out
    )
    assert [task.kind for task in plan.tasks] == ["bank"] * 4 + ["primitives", "fit", "fit"] + [
        "training"
    ] * 12


def test_live_views_store_only_the_sample_that_primitives_train_on(out):
    config = tiny_config(
        ffn="consensus", ffn__init="beside", training__views="live", ffn__primitives__max_images=10
    )
    assert gcdbench.plan(config, out).cache_bytes == 10 * 17 * 16 * 2
    assert gcdbench.plan(tiny_config(training__views="live"), out).cache_bytes == 0


@pytest.mark.parametrize(("room", "advice"), [(5.5, "to 4 or live"), (2.5, "to live")])
def test_a_bank_that_the_disk_cannot_hold_is_refused_with_a_size_that_fits(room, advice, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room * 80 * 17 * 16 * 2))
    with pytest.raises(InputError, match=rf"need 391.7 kB.*{advice}"):
        gcdbench.run(tiny_config(training__views=8), out)
    assert not out.exists()

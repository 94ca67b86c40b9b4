"""Which published scores a row gets, and what is said beside them."""

import pytest

import gcdbench
from gcdbench.components.backbones.dino import DinoBase
from made_up import CUB, store


def quoted(out, edit, **changes):
    store(out, 60, edit=CUB | edit, **changes)
    return gcdbench.leaderboard(out, published=True).query("origin == 'published'")


@pytest.mark.parametrize(
    ("edit", "filed_under", "differs"),
    [
        ({"backbone.name": "dinov2-vitb14-reg"}, "dinov2-vitb14-reg", False),
        (
            {"backbone.name": "timm", "backbone.model": "vit_base_patch14_reg4_dinov2"},
            "dinov2-vitb14-reg",
            False,
        ),
        ({"backbone.name": "timm", "backbone.model": "vit_base_patch16_224.dino"}, "dino-vitb16", False),
        ({"backbone.name": "dinov2-vitb14"}, "dinov2-vitb14-reg", True),
    ],
)
def test_a_score_is_filed_under_the_network_that_its_authors_used(edit, filed_under, differs, out):
    (row,) = quoted(out, edit, method="hyp-simgcd").itertuples()
    assert (row.backbone, "differs in backbone" in row.note) == (filed_under, differs)


def test_the_corrected_selex_comes_first(out):
    assert quoted(out, {"dataset.name": "cifar100"}, method="selex").published_all.iloc[0] == 81.9


@pytest.mark.parametrize(("digest", "differs"), [("another", True), (DinoBase.published.sha256, False)])
def test_a_users_own_weights_do_not_pass_for_the_published_ones(digest, differs, out):
    fields = {"fingerprints": {"data": "d", "split": "a", "weights": digest}}
    notes = quoted(out, {"backbone.weights": "mine.safetensors"}, fields=fields).note
    assert {"backbone weights" in note for note in notes} == {differs}


@pytest.mark.parametrize("init", ["slice", "beside"])
def test_a_row_that_departs_from_congcds_equations_says_so(init, out):
    (note,) = quoted(out, {}, ffn="consensus", ffn__init=init).note
    assert ("Eq. 10" in note, "ffn.init" in note) == (init == "beside",) * 2

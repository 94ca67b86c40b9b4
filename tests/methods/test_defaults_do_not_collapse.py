"""The default learning rates, on DINOv2's real weights."""

import copy
import itertools

import pytest

import gcdbench
from gcdbench.components.backbones.dinov2 import DinoV2Small
from gcdbench.core import registry
from support import METHODS, VARIANTS

SMALL = {
    "dataset": {"name": "digits", "images_per_class": 13},
    "backbone": {"name": "dinov2-vits14", "image_size": 28, "trained_blocks": 2},
    "method": {"hidden_width": 128, "output_width": 256},
    "ffn": {"primitives": {"epochs": 2}},
    # Within so few steps a classifier fills few clusters, which says nothing about the features.
    "evaluator": {"name": "kmeans", "restarts": 1},
    "training": {"epochs": 2, "batch_size": 32, "lr_scaling": "linear", "views": 2, "keep_weights": False},
}
WRONG_RATES = [
    {"method": ["selex"], "ffn.name": ["consensus"], "training.backbone_lr_scale": [1]},
    {"method": ["selex"], "addons": [[{"name": "eagc", "reference_lr": 0.02, "head_lr_scale": 10}]]},
]
"""The papers' rate for the blocks, and EAGC's rates where they do not follow the blocks'."""


@pytest.fixture
def loaded_once(monkeypatch):
    """Reading the weights would take longer than a run. The frozen blocks need no copy."""
    load, models = DinoV2Small.load, []

    def copy_of_the_first(backbone):
        models[:] = models or [load(backbone)]
        frozen = models[0].blocks[: backbone.cut].parameters()
        return copy.deepcopy(models[0], {id(weight): weight for weight in frozen})

    monkeypatch.setattr(DinoV2Small, "load", copy_of_the_first)


def collapsed(grid, out):
    records = gcdbench.run(SMALL | {"grid": grid}, out, fail_fast=True).records
    assert len(records) == len(grid)
    specs = [record.spec for record in records if "collapsed" in record.warnings]
    return [(spec["method"]["name"], spec["ffn"]["name"], *spec.get("addons", ())) for spec in specs]


@pytest.mark.slow
def test_no_method_collapses_with_any_add_on_or_ffn_at_its_defaults(loaded_once, out):
    """Each method meets each add-on and each FFN, and each add-on meets each FFN."""
    addons = [[], *([name] for name in registry.names("addon"))]
    assert len(addons) <= len(VARIANTS)
    grid = [
        {"method": [method], "ffn.name": [ffn], "addons": [addons[(row + column) % len(addons)]]}
        | ({"training.views": ["live"]} if "pixels" in registry.get("method", method).reads else {})
        for (row, method), (column, ffn) in itertools.product(enumerate(METHODS), enumerate(VARIANTS))
    ]
    assert collapsed(grid, out) == []
    assert len(collapsed(WRONG_RATES, out)) == len(WRONG_RATES)

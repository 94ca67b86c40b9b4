"""Finds a training that has ruined the features, by comparing them with the pretrained ones.

It reads the labelled images alone. Training fits their labels, so it should bring each class closer together.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.spectrum import spectrum_measures
from gcdbench.config.recipes import has_adapters
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.keys import key_of
from gcdbench.core.registry import ComponentSpec
from gcdbench.data.split import Visible
from gcdbench.engine import hardware

Numbers = NDArray[np.int64]

_MOST_IMAGES, _IMAGES_AT_ONCE = 1000, 128
_TOLERATED_LOSS = 0.1
"""The share of the pretrained neighbour precision that a run may lose."""
_NOISE = 40.0
"""Over the root of the number of images, this is about two standard errors of a change in that precision."""
_TOLERATED_NARROWING = math.log(3)
"""Where the precision has fallen at all, the features must keep a third of their effective rank."""
_LEAST_ENTROPY = 0.05
"""Features in one direction have collapsed below this share of the pretrained entropy. That of images which
look alike, such as digits, is low from the start."""
_pretrained: dict[str, dict[str, float]] = {}
"""The measures of each backbone on each split, which the runs of a grid have in common."""


def pretrained_diagnostics(
    spec: RunSpec, backbone: Backbone, data: Visible, centre_crops: Callable[[Numbers], Inputs]
) -> dict[str, float]:
    """Measures the pretrained features of the labelled images, for `check` to compare with.

    Args:
        spec: The run.
        backbone: Its backbone.
        data: Its images and visible labels.
        centre_crops: Reads the network's inputs for some of those images, by their numbers.
    """
    if not spec.trains or not len(rows := _sample(data.labels)):
        return {}
    settings = [registry.identity("backbone", spec.backbone), spec.training.precision, spec.training.views]
    key = key_of([settings, backbone.fingerprint(), data.images.fingerprint, data.fingerprint])
    if key not in _pretrained:
        encoder = Encoder(backbone, ComponentSpec(name="standard"), frozenset(), None)
        encoder.to(hardware.device()).eval()
        with torch.no_grad(), hardware.autocast(spec.training.precision):
            batches = np.split(rows, range(_IMAGES_AT_ONCE, len(rows), _IMAGES_AT_ONCE))
            # A copy, since a view of the class token would keep every patch alive.
            parts = [encoder(centre_crops(each)).features.to("cpu", copy=True) for each in batches]
        _pretrained[key] = _measure(torch.cat(parts), data.labels[rows])
    return {f"pretrained_{name}": _pretrained[key][name] for name in ("neighbour_precision", "entropy")}


def check(
    features: Tensor, labels: Numbers, diagnostics: Mapping[str, float]
) -> tuple[dict[str, float], str]:
    """Compares a run's features `(N, D)` with what `pretrained_diagnostics` put in its training's record.

    Returns:
        The diagnostics to add, and a sentence that says how the features have collapsed, or an empty one.
    """
    if (before := diagnostics.get("pretrained_neighbour_precision")) is None:
        return {}, ""
    rows = _sample(labels)
    trained = _measure(features[rows], labels[rows])
    after, sign = trained["neighbour_precision"], ""
    # A low entropy alone is no collapse: SelEx and Hyp-SimGCD narrow the features while they improve them.
    is_narrow = trained["entropy"] < diagnostics["pretrained_entropy"] - _TOLERATED_NARROWING
    margin = 0 if is_narrow else max(_TOLERATED_LOSS * before, _NOISE / math.sqrt(len(rows)))
    if trained["log_rank"] == 0 and trained["entropy"] < _LEAST_ENTROPY * diagnostics["pretrained_entropy"]:
        sign = "Training has pressed the features into one direction."
    elif after < before - margin:
        sign = (
            f"Training has ruined the features: {after:.0f}% of a labelled image's nearest neighbours are of "
            f"its class, against {before:.0f}% before."
        )
    return {"neighbour_precision": after}, sign


def advice(spec: RunSpec) -> str:
    """Says what to change in a run that has collapsed."""
    if has_adapters(spec.addons):
        return "Try a lower training.adapter_lr_scale, or more epochs."
    return "Try a lower training.backbone_lr_scale or training.lr, or more epochs." if spec.trains else ""


def _sample(labels: Numbers) -> Numbers:
    """Picks labelled images that are not alone in their class. The images' order is already random."""
    rows = np.flatnonzero(labels >= 0)[:_MOST_IMAGES]
    return rows[np.bincount(labels[rows])[labels[rows]] > 1]


def _measure(features: Tensor, labels: Numbers) -> dict[str, float]:
    """The neighbour precision is R-precision: the share of an image's R nearest that are its R classmates.

    The single nearest neighbour is too forgiving, as it survives in features of two or three directions.
    """
    unit = F.normalize(features.double(), dim=1)
    nearest = (unit @ unit.T).fill_diagonal_(-math.inf).argsort(dim=1, descending=True, stable=True)
    classmates = np.bincount(labels)[labels] - 1
    hits = (labels[nearest.numpy()] == labels[:, None]) & (np.arange(len(labels)) < classmates[:, None])
    precision = 100 * float((hits.sum(axis=1) / classmates).mean())
    return {"neighbour_precision": precision} | spectrum_measures(features)
